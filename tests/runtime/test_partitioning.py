import re
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

X = normal(3, 8)


def two_branches():
    """Each branch has a Softmax in its middle, and a value skips over both."""
    model = parse(
        """g (float[N, 8] x) => (float[N, 8] y, float[N, 8] a2) {
            a0 = MatMul(x, w)   a1 = Tanh(a0)     a2 = Softmax(a1)   a3 = MatMul(a2, w)
            b0 = MatMul(x, v)   b1 = Sigmoid(b0)  b2 = Softmax(b1)   b3 = MatMul(b2, v)
            sum = Add(a3, b3)   y = Mul(sum, a1)
        }""",
        w=normal(8, 8),
        v=normal(8, 8, seed=1),
    )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def assert_right(engine, model, x=X):
    for actual, expected in zip(engine.run([x]).values(), oracle(model).run(None, {"x": x}), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


def test_excluded_nodes_share_one_fallback_segment(device, caplog):
    engine = tensorkiln.build(two_branches(), device=device, exclude=["Softmax"])
    fallback = "reference" if device == "cpu" else "cpu"
    assert [segment.device for segment in engine.segments] == [engine.device, fallback, engine.device]
    assert {name for layer in engine.layers if layer.device == fallback for name in layer.source_nodes} == {"a2", "b2"}
    for report in (caplog.text, engine.summary()):
        assert "`exclude` names node 'a2' (Softmax)" in report
        assert "20.0%" in report
    assert_right(engine, two_branches())
    assert tensorkiln.load(engine.serialize()).segments == engine.segments


def test_small_segments_go_to_the_fallback_too(device):
    engine = tensorkiln.build(two_branches(), device=device, exclude=["?2"], min_segment_size=5)
    assert [segment.device == engine.device for segment in engine.segments] == [False]
    assert_right(engine, two_branches())


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"exclude": ["a2"], "fallback": "none"}, "`fallback` is none.*'a2'"), ({"exclude": ["Conv"]}, "matches no node")],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        tensorkiln.build(two_branches(), device="cpu", **settings)


def test_onnxruntime_runs_excluded_nodes(device):
    engine = tensorkiln.build(two_branches(), device=device, exclude=["Softmax"], fallback="onnxruntime")
    assert [layer.source_nodes for layer in engine.layers if layer.device == "onnxruntime"] == [("a2",), ("b2",)]
    assert_right(engine, two_branches())


def test_the_command_describes_an_engine_that_needs_onnxruntime(kiln, tmp_path):
    path = tmp_path / "model.kiln"
    tensorkiln.build(two_branches(), device="cpu", exclude=["Softmax"], fallback="onnxruntime").save(path)
    assert "onnxruntime" in {layer["device"] for layer in kiln.json("inspect", path)["layers"]}
    assert "Python package" in kiln("inspect", path, "--html", tmp_path / "page.html", status=1).stderr
    assert "Python package" in kiln("bench", path, status=1).stderr


def test_onnxruntime_runs_ops_that_we_do_not_know(device, caplog):
    model = parse("g (float[N, 3, 3] x) => (float[N, 3, 3] y) { i = com.microsoft.Inverse(x)\n y = Relu(i) }")
    with pytest.raises(ValueError, match="unsupported"):
        tensorkiln.build(model, device=device)
    engine = tensorkiln.build(model, device=device, fallback="onnxruntime")
    assert "onnxruntime" in caplog.text
    for batch in (1, 4):
        assert_right(tensorkiln.load(engine.serialize()), model, normal(batch, 3, 3) + 4 * np.eye(3, dtype=np.float32))


def test_sizes_that_data_decides_start_a_segment(device):
    model = parse("g (float[N, 8] x) => (int64[2, K] y) { r = Relu(x)\n at = NonZero(r)\n y = Add(at, at) }")
    engine = tensorkiln.build(model, device=device)
    assert len(engine.segments) == 3
    assert "depends on data" in engine.segments[1].reason
    for x in (X, -np.abs(X), normal(40, 8), X):
        assert_right(engine, model, x)


def test_excluding_a_node_that_decides_sizes_is_pointed_out(caplog):
    model = parse("g (float[N, 8] x) => (int64[2, K] y) { r = Relu(x)\n y = NonZero(r) }")
    assert_right(tensorkiln.build(model, device="cpu", exclude=["NonZero"]), model)
    assert "'NonZero' cannot move" in caplog.text


def test_the_support_table_has_every_core_op_for_each_device(kiln):
    listed = (Path(__file__).parents[2] / "src" / "ir" / "ops.hpp").read_text().partition("define KILN_FOR_EACH_OP")[2]
    devices = kiln.json("ops")["devices"]
    assert set(devices) == set(re.findall(r"X\((\w+)\)", listed)) - {"Input", "Constant"}
    assert devices["Conv"] == devices["Attention"] == {"cpu": "kernel", "cuda": "kernel"}
