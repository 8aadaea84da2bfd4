"""Ops whose frameworks give no meaning to an index outside 0 to n - 1, where ONNX's count from the end."""

import pytest
from recorded_exports import exports, recorded

import tensorkiln

# Which inputs of each framework's graph are indices, and their bad values. Each axis has three rows.
CASES = [
    *(("tensorflow", "model", place, (-1, 3)) for place in (1, 2, 3)),
    ("tensorflow", "model", 4, (3,)),
    ("mxnet", "", 1, (-1, 3)),
    *((kind, "", place, (-1, 3)) for kind in ("paddle", "paddle2") for place in (0, 1)),
]


@pytest.mark.parametrize(("kind", "model", "place", "bad_values"), CASES)
def test_an_index_outside_its_axis_is_an_error(device, kind, model, place, bad_values):
    folder = exports(kind) / "ops/lookups"
    inputs, _ = recorded(folder)
    shapes = [tensorkiln.Input(name, shape=x.shape) for name, x in inputs.items()]
    engine = tensorkiln.build(folder / model, device=device, inputs=shapes, optimization_level=0)
    indices = inputs[sorted(inputs)[place]]
    for value in bad_values:
        indices[0] = value
        with pytest.raises(ValueError, match="out of range"):
            engine.run(inputs)


def test_a_negative_index_stays_an_error_when_the_engine_is_saved_or_exported(tmp_path):
    folder = exports("tensorflow") / "ops/lookups"
    inputs, _ = recorded(folder)
    engine = tensorkiln.build(folder / "model", device="cpu", optimization_level=0)
    engine.export_onnx(tmp_path / "exported.onnx")
    inputs[sorted(inputs)[1]][0] = -1
    for again in (tensorkiln.load(engine.serialize()), tensorkiln.build(tmp_path / "exported.onnx", device="cpu")):
        with pytest.raises(ValueError, match="out of range"):
            again.run(inputs)
