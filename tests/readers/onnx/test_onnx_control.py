"""Subgraphs, functions and sequences."""

import numpy as np
import onnx
from onnx_models import assert_matches, normal, parse

import tensorkiln


def test_branches_capture_values_and_differ_in_size():
    model = parse(
        """g (float[n,3] x, bool c) => (float[?,3] y) {
          r = Relu(x)
          y = If(c) <then_branch = t () => (float[?,3] a) { a = MatMul(r, w) },
                     else_branch = e () => (float[?,3] b) { b = Concat<axis=0>(x, r, w) }>
        }""",
        w=normal(3, 3),
    )
    assert_matches(model, *({"x": normal(n, 3), "c": np.array(c)} for n in (2, 5) for c in (True, False)))


def test_a_loop_grows_its_state_until_a_condition_fails():
    model = parse(
        """g (float[n] x, int64 limit) => (float[?] grown, float[?] sums) {
          grown, sums = Loop(limit, yes, x) <body = b (int64 i, bool c, float[?] v) => (bool go, float[?] u, float s) {
            u = Concat<axis=0>(v, x)
            s = ReduceSum<keepdims=0>(u)
            go = Less(s, most)
          }>
        }""",
        yes=True,
        most=np.float32(20),
    )
    assert_matches(model, *({"x": np.ones(n, np.float32), "limit": np.array(k)} for n, k in ((3, 100), (2, 1), (1, 4))))


def test_nested_loops_see_the_outermost_values():
    model = parse(
        """g (float[n,2] x) => (float[n,2] y) {
          y = Loop(three, "", x) <body = outer (int64 i, bool c, float[n,2] v) => (bool d, float[n,2] u) {
            d = Identity(c)
            u = Loop(i, "", v) <body = inner (int64 j, bool e, float[n,2] p) => (bool f, float[n,2] q) {
              f = Identity(e)
              m = MatMul(p, w)
              q = Add(m, x)
            }>
          }>
        }""",
        three=3,
        w=normal(2, 2),
    )
    assert_matches(model, {"x": normal(1, 2)}, {"x": normal(4, 2)})


def test_scan_over_other_axes_and_backwards():
    model = parse(
        """g (float[2,n] x) => (float[2] last, float[2,n] all) {
          last, all = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
              scan_output_axes=[-1], scan_output_directions=[1],
              body = b (float[2] s, float[2] v) => (float[2] t, float[2] o) { t = Add(s, v)  o = Neg(t) }>
        }""",
        start=normal(2),
    )
    assert_matches(model, {"x": normal(2, 1)}, {"x": normal(2, 5)})


def test_a_sequence_built_in_a_loop():
    model = parse(
        """g (float[3,n] x) => (float[n,3] y) {
          rows = SplitToSequence<keepdims=0>(x)
          count = SequenceLength(rows)
          none = SequenceEmpty()
          all = Loop(count, "", none) <body = b (int64 i, bool c, seq(float) s) => (bool d, seq(float) t) {
            d = Identity(c)
            row = SequenceAt(rows, i)
            t = SequenceInsert(s, row, front)
          }>
          y = ConcatFromSequence<axis=1, new_axis=1>(all)
        }""",
        front=0,
    )
    assert_matches(model, {"x": normal(3, 4)})


def test_a_custom_op_in_a_function_gets_the_callers_attribute():
    model = parse(
        """g (float[n] x) => (float[n] y) { y = local.F<factor=3.0>(x) }
        <domain: "local", opset_import: ["": 18, "com.microsoft": 1]>
        F <factor> (x) => (y) { y = com.microsoft.BiasDropout<ratio: float = @factor>(x, "", x) }"""
    )
    seen = []

    def shape_rule(node, inputs):
        seen.append(node)
        return inputs[:1]

    op = tensorkiln.CustomOp("com.microsoft::BiasDropout", shape_rule, cpu=lambda call: None)
    tensorkiln.build(model, device="reference", custom_ops=[op])
    (lone,) = onnx.load_from_string(seen[0].onnx).graph.node
    assert seen[0].attributes == {"ratio": 3}
    assert [(each.name, each.f) for each in lone.attribute] == [("ratio", 3)]
    assert [bool(name) for name in lone.input] == [True, False, True]


def test_the_fallback_takes_a_known_op_in_a_form_that_is_refused():
    model = parse("g (float[2,3] x, int64[1] axes) => (float[?,?] y) { y = ReduceSum(x, axes) }")
    engine = tensorkiln.build(model, device="cpu", fallback="onnxruntime")
    for axis in (0, 1):
        y = engine.run([normal(2, 3), [axis]])["y"]
        np.testing.assert_allclose(y, normal(2, 3).sum(axis, keepdims=True), atol=1e-6)


def test_functions_nest_and_pass_attributes_on():
    model = parse(
        """g (float[n] x) => (float[n] y) { a = local.Twice<slope=0.5>(x)  y = local.Leak(a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        Twice <slope> (x) => (y) { a = local.Leak<alpha: float = @slope>(x)  y = Add(a, a) }
        <domain: "local", opset_import: ["": 18]>
        Leak <alpha: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }"""
    )
    np.testing.assert_array_equal(tensorkiln.build(model, device="reference").run([[-8, 3]])["y"], [-2, 6])
