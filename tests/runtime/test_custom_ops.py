import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx_models import normal, parse

import tensorkiln

EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_op" / "clamp.py"
X = normal(5, 4)
EXPECTED = np.clip(X @ normal(4, 4), -0.5, 0.5) @ normal(4, 4)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    text = (
        "g (float[N, 4] x) => (float[?, 4] y) { a = MatMul(x, w)  b = example.Clamp<limit = 0.5>(a)  y = MatMul(b, w) }"
    )
    proto = parse(text, w=normal(4, 4))
    proto.opset_import.append(helper.make_opsetid("example", 1))
    path = tmp_path_factory.mktemp("custom") / "model.onnx"
    path.write_bytes(proto.SerializeToString())
    return path


def with_kernel(model, kernel, rule=lambda node, inputs: inputs):
    return tensorkiln.build(model, device="cpu", custom_ops=[tensorkiln.CustomOp("Clamp", rule, cpu=kernel)])


def test_the_python_example(model, device, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["clamp.py", str(model)])
    clamp = runpy.run_path(str(EXAMPLE), run_name="__main__")["CLAMP"]
    assert "example::Clamp" in capsys.readouterr().out
    engine = tensorkiln.build(model, device=device, custom_ops=[clamp])
    assert engine.outputs[0].shape == ("N", 4)
    assert {layer.device for layer in engine.layers} == {engine.device}
    with pytest.raises(ValueError, match="needs the custom op 'example::Clamp'"):
        tensorkiln.load(engine.serialize())
    for each in (engine, tensorkiln.load(engine.serialize(), custom_ops=[clamp])):
        np.testing.assert_allclose(each.run([X])["y"], EXPECTED, atol=1e-5)


def test_the_plugin_example_loads_only_when_named(model, device, kiln, tmp_path):
    plugin = Path(kiln.path).parents[1] / "lib" / "libclamp.so"
    kiln("build", model, "--plugin", plugin, "--device", device, "-o", tmp_path / "engine")
    assert "needs the custom op" in kiln("inspect", tmp_path / "engine", status=1).stderr
    engine = tensorkiln.load(tmp_path / "engine", plugins=[plugin])
    np.testing.assert_allclose(engine.run([X])["y"], EXPECTED, atol=1e-5)
    with pytest.raises(ValueError, match="cannot load the plugin"):
        tensorkiln.build(model, plugins=[model])


def test_a_kernel_may_decide_a_size(model):
    def positive_rows(call):
        rows = call.inputs[0][call.inputs[0][:, 0] > 0]
        call.output(0, rows.shape)[:] = rows

    engine = with_kernel(model, positive_rows, lambda node, inputs: [(np.float32, (None, 4))])
    product = X @ normal(4, 4)
    np.testing.assert_allclose(engine.run([X])["y"], product[product[:, 0] > 0] @ normal(4, 4), atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda call: None, ValueError, "did not give result 0"),
        (lambda call: call.output(0, (2, 2)), ValueError, r"shape \[2, 2\], which is not \[N, 4\]"),
        (lambda call: call.output(1, (5, 4)), ValueError, "result 1"),
        (lambda call: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_faulty_kernel_is_an_error(model, kernel, error, message):
    with pytest.raises(error, match=message):
        with_kernel(model, kernel).run([X])


def test_a_call_that_a_kernel_kept_gives_no_more_results(model):
    calls = []

    def kernel(call):
        calls.append(call)
        call.output(0, call.inputs[0].shape)

    with_kernel(model, kernel).run([X])
    with pytest.raises(ValueError, match="only while it runs"):
        calls[0].output(0, X.shape)
