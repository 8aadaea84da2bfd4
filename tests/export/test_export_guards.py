"""An exported file refuses the sizes that its engine refuses."""

import numpy as np
import pytest
from onnx_models import normal, oracle, parse
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import tensorkiln

SPLIT_ROWS = "g (float[n, 3] x) => (float[?, 9] y) { rows = Reshape(x, nines)  y = Relu(rows) }"
LAST_ROWS = "g (float[n, 3] x) => (float[?, 3] y) { first = Slice(x, zero, eight)  y = Relu(first) }"


@pytest.mark.parametrize(
    ("text", "settings", "rows"),
    [(SPLIT_ROWS, {}, 4), (LAST_ROWS, {"max_batch_size": 4}, 12)],
    ids=["reshape", "range"],
)
def test_a_size_that_the_engine_refuses(tmp_path, text, settings, rows):
    model = parse(text, zero=[0], nines=[-1, 9], eight=[8])
    engine = tensorkiln.build(model, device="cpu", **settings)
    engine.export_onnx(path := tmp_path / "exported.onnx")
    exported, again = oracle(path.read_bytes()), tensorkiln.build(path, device="cpu")
    (expected,) = oracle(model).run(None, {"x": normal(3, 3)})
    for actual in (exported.run(None, {"x": normal(3, 3)})[0], again.run([normal(3, 3)])["y"]):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    for refuser in (engine, again):
        with pytest.raises(ValueError):
            refuser.run([normal(rows, 3)])
    with pytest.raises((Fail, InvalidArgument), match=r"guard|rows/Reshape"):  # Either may run first.
        exported.run(None, {"x": normal(rows, 3)})
