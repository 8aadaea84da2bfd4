"""Ranks that follow from sizes, and axes that share a name."""

import numpy as np
import pytest
from onnx_models import assert_matches_on, normal, oracle, parse

import tensorkiln
from tensorkiln import Input


def squeeze(x, y, axis):
    """What PyTorch writes for x.squeeze(axis)."""
    return f"""
      {y}_axis = Constant<value_ints=[{axis}]>()  {y}_one = Constant<value_ints=[1]>()
      {y}_shape = Shape({x})  {y}_size = Gather({y}_shape, {y}_axis)  {y}_is = Equal({y}_size, {y}_one)
      {y} = If({y}_is) <then_branch = t () => (float[] {y}_a) {{ {y}_a = Squeeze({x}, {y}_axis) }},
                        else_branch = e () => (float[] {y}_b) {{ {y}_b = Identity({x}) }}>"""


def ops_of(engine):
    return [layer.op for layer in engine.layers]


def test_a_known_condition_leaves_one_branch():
    engine = tensorkiln.build(parse(f"g (float[1,3] x) => (float[] y) {{ {squeeze('x', 'y', 0)} }}"))
    assert engine.outputs[0].shape == (3,)
    assert "If" not in ops_of(engine)


@pytest.mark.parametrize("spelling", [squeeze("r", "y", 0), "y = Squeeze(r)"], ids=["If", "Squeeze"])
def test_an_output_has_the_rank_of_its_run(device, spelling):
    model = parse(f"g (float[n,3] x) => (float[] y) {{ r = Relu(x) {spelling} }}")
    engine = assert_matches_on(device, model, [normal(1, 3)], [normal(4, 3)], [normal(0, 3)], [normal(1, 3)])
    assert engine.outputs[0].shape == ("n", 3)


def test_a_context_knows_that_rank_before_it_runs():
    context = tensorkiln.build(parse("g (float[n,3] x) => (float[] y) { y = Squeeze(x) }"), device="cpu").context()
    for rows, shape in (1, (3,)), (2, (2, 3)):
        context.bind("x", normal(rows, 3))
        assert context.output_shape("y") == shape


def test_several_axes_may_go(device):
    model = parse(
        f"""g (float[a,b,1,c] x) => (float[] y, float[] z) {{ s = Squeeze(x)  y = Tanh(s) {squeeze("x", "z", 1)} }}"""
    )
    assert_matches_on(device, model, *([normal(a, b, 1, c)] for a in (1, 2) for b in (1, 3) for c in (1, 4)))


@pytest.mark.parametrize(("rest", "good", "bad"), [("Gemm(s, w)", 1, 2), ("Transpose<perm=[0,2,1]>(s)", 2, 1)])
def test_only_the_branch_that_later_nodes_take_is_kept(device, rest, good, bad):
    model = parse(f"g (float[n,3,t] x) => (float[] y) {{ {squeeze('x', 's', -1)} y = {rest} }}", w=normal(3, 2))
    engine = assert_matches_on(device, model, [normal(1, 3, good)], [normal(4, 3, good)])
    assert len(engine.segments) == 1
    with pytest.raises(ValueError, match=rf"t = {bad}.*node 'y' \({rest[:4]}"):
        engine.run([normal(1, 3, bad)])


def test_both_branches_stay_until_the_ranks_agree(device):
    model = parse(
        f"""g (float[n,3] x) => (float[n,2] y) {{ {squeeze("x", "s", 0)}
          shape = Shape(s)  rank = Size(shape)  factor = Cast<to=1>(rank)  scaled = Mul(s, factor)
          m = MatMul(scaled, w)  rows = Reshape(m, open)  y = MatMul(rows, v) }}""",
        w=normal(3, 4),
        v=normal(4, 2),
        open=[-1, 4],
    )
    engine = assert_matches_on(device, model, [normal(1, 3)], [normal(5, 3)], max_batch_size=8)
    assert (ops_of(engine).count("If"), ops_of(engine)[-1], engine.outputs[0].shape) == (1, "MatMul", ("n", 2))
    engine.refit({"w": np.zeros((3, 4), np.float32)})
    assert not any(engine.run([normal(n, 3)])["y"].any() for n in (1, 5))


def test_a_rank_leaves_a_function_and_a_loop(device):
    model = parse(
        f"""g (float[n,3] x) => (float[] y, float[] z) {{
          s = local.F(x)  y = Neg(s)
          z = Loop(two, "") <body = b (int64 i, bool c) => (bool d, float[] u) {{ d = Identity(c)  u = Squeeze(x) }}>
        }}
        <domain: "local", opset_import: ["": 18]> F (p) => (q) {{ {squeeze("p", "q", 0)} }}""",
        two=2,
    )
    assert_matches_on(device, model, [normal(1, 3)], [normal(2, 3)])


def test_a_size_that_data_decides(device):
    model = parse(
        """g (float[n] x) => (float[] y) { m = Less(zero, x)  i = NonZero(m)  s = Squeeze(i)  y = Gather(x, s) }""",
        zero=np.float32(0),
    )
    assert_matches_on(device, model, *([np.float32(x)] for x in ([1, -1], [1, -1, 2], [-1])))


BY_FLAG = """g (float[n,3] x, bool c) => (float[] y) {{
  s = If(c) <then_branch = t () => (float[] a) {{ a = ReduceSum<keepdims=0>(x, first) }},
             else_branch = e () => (float[] b) {{ b = Relu(x) }}>
  y = {}
}}"""


@pytest.mark.parametrize("rest", ["Neg(s)", "Add(s, x)"])
def test_a_flag_chooses_between_ranks(device, rest):
    model = parse(BY_FLAG.format(rest), first=[0])
    assert_matches_on(device, model, *([normal(n, 3), c] for n in (1, 4) for c in (True, False)))


def test_a_flag_that_asks_for_an_impossible_branch_is_an_error(device):
    engine = assert_matches_on(
        device, parse(BY_FLAG.format("Transpose<perm=[1,0]>(s)"), first=[0]), [normal(2, 3), False]
    )
    with pytest.raises(ValueError, match=r"node 'y' \(Transpose"):
        engine.run([normal(2, 3), True])


CROSS_ATTENTION = parse(
    """g (float[b,s,8] target, float[b,s,8] source, float[b,s] mask) => (float[] y) {
      shape = Shape<end=1>(target)  heads = Concat<axis=0>(shape, rest)
      q = Reshape(target, heads)  k = Reshape(source, heads)
      qt = Transpose<perm=[0,2,1,3]>(q)  kt = Transpose<perm=[0,2,3,1]>(k)  vt = Transpose<perm=[0,2,1,3]>(k)
      scores = MatMul(qt, kt)  bias = Unsqueeze(mask, middle)  biased = Add(scores, bias)
      p = Softmax(biased)  y = MatMul(p, vt)
    }""",
    rest=[-1, 2, 4],
    middle=[1, 2],
)


def test_axes_of_one_name_differ_unless_a_node_needs_them_equal(device):
    feeds = ([normal(b, t, 8), normal(b, s, 8), normal(b, s)] for b, t, s in ((1, 4, 4), (2, 2, 9), (3, 5, 1)))
    engine = assert_matches_on(device, CROSS_ATTENTION, *feeds)
    assert [spec.shape[:2] for spec in engine.inputs] == [("b", "s"), ("b", "source.dim1"), ("b", "source.dim1")]


def test_a_range_serves_every_axis_of_its_name_that_has_none():
    def limits(**settings):
        return [spec.max[1] for spec in tensorkiln.build(CROSS_ATTENTION, optimization_level=0, **settings).inputs]

    assert limits(dims={"s": (1, 4, 9), "b": (1, 1, 2)}) == [9, 9, 9]
    assert limits(inputs=[Input("source", max=(2, 9, 8))]) == [9, 9, 9]
    assert limits(inputs=[Input("target", max=(2, 4, 8)), Input("source", max=(2, 9, 8))]) == [4, 9, 9]


def test_axes_that_meet_through_a_third_size_keep_their_name():
    model = parse(
        """g (float[past] a, float[past] b, float[new] x, float[total] mask) => (float[] y, float[] z) {
          p = Concat<axis=0>(a, x)  y = Add(mask, p)  q = Concat<axis=0>(b, x)  z = Add(mask, q) }"""
    )
    assert [spec.shape[0] for spec in tensorkiln.build(model).inputs] == ["past", "past", "new", "total"]


def test_one_input_may_repeat_a_name(device):
    assert_matches_on(device, parse("g (float[n,n] x) => (float[] y) { y = Relu(x) }"), [normal(2, 5)])


def test_more_open_ranks_than_are_kept_warn_once(caplog):
    model = parse("g (float[a, b, c, d, e, f, g] x) => (float[] y) { less = Squeeze(x)  y = Exp(less) }")
    engine, x = tensorkiln.build(model, device="reference"), normal(2, 1, 1, 3, 1, 1, 2)
    np.testing.assert_allclose(engine.run([x])["y"], oracle(model).run(None, {"x": x})[0], rtol=1e-5, strict=True)
    assert caplog.text.count("more than 6 ranks") == 1
    with pytest.raises(ValueError, match="sizes above 1"):
        engine.run([x[..., :1]])
