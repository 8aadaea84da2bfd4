"""Shapes, ranges, types and pinned values of inputs."""

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln
from tensorkiln import Input


def build(model, **settings):
    return tensorkiln.build(model, device="cpu", optimization_level=0, **settings)


def adder(x="float[N, 4]", y="float[N, 4]"):
    return parse(f"g ({x} x, {y} y) => (float[?, ?] z) {{ z = Add(x, y) }}")


def convolver(shape="N, 3, H, W"):
    return parse(f"g (float[{shape}] x) => (float[?, ?, ?, ?] y) {{ y = Conv(x, w) }}", w=normal(5, 3, 3, 3))


def test_only_min_and_max_reject_a_shape():
    engine = build(convolver(), inputs=[Input("x", min=(1, 3, 4, 4), max=(9, 3, 8, 16))])
    (spec,) = engine.inputs
    assert (spec.shape, spec.min, spec.opt, spec.max) == (
        ("N", 3, "H", "W"),
        (1, 3, 4, 4),
        (5, 3, 6, 10),
        (9, 3, 8, 16),
    )
    for shape in (spec.min, spec.max, (2, 3, 7, 5)):
        x = normal(*shape)
        np.testing.assert_allclose(engine.run([x])["y"], oracle(convolver()).run(None, {"x": x})[0], atol=1e-5)
    with pytest.raises(ValueError, match=r"'x' has the shape \[10, 3, 4, 4\].*N from 1 to 9"):
        engine.run([normal(10, 3, 4, 4)])


def test_samples_steer_tuning_and_reject_nothing():
    engine = build(convolver(), inputs=[Input(samples=[normal(n, 3, 8, 8) for n in (4, 1, 2)])])
    assert engine.inputs[0].opt == (2, 3, 8, 8)
    assert engine.run([normal(7, 3, 5, 5)])["y"].shape == (7, 5, 3, 3)


def test_an_input_with_no_range_takes_any_size_that_the_model_does():
    engine = build(convolver())
    assert engine.inputs[0].opt == (1, 3, 224, 224)
    assert engine.run([normal(0, 3, 5, 5)])["y"].shape == (0, 5, 3, 3)
    with pytest.raises(ValueError, match="cannot run with H = 1"):
        engine.run([normal(1, 3, 1, 5)])
    assert engine.run([normal(1, 3, 3, 3)])["y"].shape == (1, 5, 1, 1)


def test_inputs_must_agree_on_a_shared_dimension():
    engine = build(adder(), dims={"N": (1, 2, 6)})
    assert engine.inputs[1].opt == (2, 4)
    with pytest.raises(ValueError, match=r"'y' has the shape .* N is 2 in 'x'"):
        engine.run([normal(2, 4), normal(3, 4)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inputs": [Input("xx")]}, "no input 'xx'|'xx'"),
        ({"inputs": [Input(), Input(), Input()]}, "3 are given, but the model has 2"),
        ({"inputs": [Input("x", shape=(2, 5))]}, "fixes its dimension 1 at 4"),
        ({"inputs": [Input("x", shape=(2,))]}, "it has 2 dimensions"),
        ({"inputs": [Input("x", max=(2, 4)), Input("y", min=(3, 4))]}, "at least 3 and at most 2"),
        ({"inputs": [Input("x", opt=(9, 4), max=(2, 4))]}, "outside its range"),
        ({"dims": {"M": (1, 2, 3)}}, "no input has a dimension 'M'"),
        ({"constants": {"y": [1.0, 2.0]}}, "'y' has the shape"),
    ],
)
def test_settings_that_do_not_fit_the_model(settings, message):
    with pytest.raises(ValueError, match=message):
        build(adder(), **settings)


def test_the_engine_converts_the_callers_type_and_layout():
    engine = build(convolver(), inputs=[Input(dtype=np.uint8, format="nhwc", shape=(2, 6, 7, 3))])
    frames = np.random.default_rng(0).integers(0, 256, (2, 6, 7, 3), np.uint8)
    (expected,) = oracle(convolver()).run(None, {"x": frames.transpose(0, 3, 1, 2).astype(np.float32)})
    assert (engine.inputs[0].dtype, engine.inputs[0].format) == (np.uint8, "nhwc")
    np.testing.assert_allclose(engine.run([frames])["y"], expected, atol=2e-3)


def test_a_pinned_input_is_not_asked_for():
    engine = build(adder(), constants={"y": 2})
    assert [spec.name for spec in engine.inputs] == ["x"]
    np.testing.assert_array_equal(engine.run([normal(3, 4)])["z"], normal(3, 4) + 2)


@pytest.mark.parametrize("values", [np.array([2**40]), np.array([1.5]), np.array([2**32 - 1], np.uint32)])
def test_a_conversion_never_changes_an_integer(values):
    engine = build(parse("g (int32[1] x) => (int32[1] y) { y = Neg(x) }"))
    assert engine.run([np.array([7.0])])["y"].tolist() == [-7]
    with pytest.raises(ValueError, match="would change its values"):
        engine.run([values])


@pytest.mark.parametrize("shapes", [("float[N, 4]", "float[2, 4]"), ("float[1, 4]", "float[2, 4]")])
def test_leading_dimensions_must_be_consistent(shapes, tmp_path):
    (tmp_path / "model").write_bytes(adder(*shapes).SerializeToString())
    with pytest.raises(ValueError, match=r"^Inconsistent batch size specification\.$"):
        build(tmp_path / "model", max_batch_size=7)


@pytest.mark.parametrize("settings", [{"max_batch_size": 5}, {"inputs": [Input(shape=(5, 3, 4, 4))]}])
def test_a_fixed_batch_opens_where_samples_are_independent(settings):
    model = parse(
        """g (float[1, 3, 4, 4] x) => (float[1, 20] y) {
            c = Conv(x, w)
            flat = Reshape(c, shape)
            y = Softmax<axis = 1>(flat)
        }""",
        w=normal(5, 3, 3, 3),
        shape=[1, -1],
    )
    x = normal(5, 3, 4, 4)
    expected = [oracle(model).run(None, {"x": sample[None]})[0][0] for sample in x]
    np.testing.assert_allclose(build(model, **settings).run([x])["y"], expected, atol=1e-6)


@pytest.mark.parametrize(
    "node",
    [
        "y = Softmax<axis = 0>(x)",
        "y = ReduceSum(x, first)",
        "y = Reshape(x, mixed)",
        "y = Add(x, rows)",
        "y = Concat<axis = 0>(x, x)",
        "y = Gather(x, first)",
        "y = Slice(x, first, one)",
        "y = Gemm<transA = 1>(x, x)",
    ],
)
def test_a_fixed_batch_stays_where_a_node_mixes_samples(node):
    model = parse(
        f"g (float[2, 4] x) => (float[?, ?] y) {{ {node} }}", first=[0], one=[1], mixed=[4, -1], rows=normal(2, 4)
    )
    model.graph.node[0].name = "mixer"
    with pytest.raises(ValueError, match="node 'mixer'"):
        build(model, max_batch_size=4)


def test_an_opt_shape_is_tuned_as_far_as_a_gpu_takes_it(caplog):
    def is_tuned(rows):
        caplog.clear()
        with caplog.at_level("INFO", "tensorkiln"):
            model = parse("g (float[n, 1048576] x) => (float[] y) { y = Relu(x) }")
            tensorkiln.build(model, device="cpu", dims={"n": (1, rows, rows)})
        return "without timing" not in caplog.text

    assert is_tuned(2000) and not is_tuned(2100)


def test_a_list_of_integers_beyond_int64_stays_exact():
    engine, numbers = build(parse("g (uint64[n] x) => (uint64[n] y) { y = Identity(x) }")), [2**64 - 3, 2**53 + 1, 1]
    assert engine.run({"x": numbers})["y"].tolist() == numbers
