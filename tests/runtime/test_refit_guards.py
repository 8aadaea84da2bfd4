"""A refit takes only the same model, and only weights that an INT8 engine's ranges can hold."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx_models import normal, oracle, parse

import tensorkiln

FORMAT_1 = Path(__file__).parent / "format_1"
TEXT = """g (float[N, 8, 6, 6] x) => (float[N, ?, ?, ?] y) {
    conv = Conv<pads = [1, 1, 1, 1], strides = [1, 1]>(x, filters)
    relu = LeakyRelu<alpha = 0.1>(conv)
    scales = Constant<value = float[4] {1, 1, 2, 2}>()
    large = Resize<mode = "nearest">(relu, "", scales)
    half = Constant<value = float {0.5}>()
    scaled = Mul(large, half)
    mixed = Conv(scaled, mix)
    sum = Sub(mixed, large)
    y = Softmax<axis = 1>(sum)
}"""
X = normal(3, 8, 6, 6, seed=99)
DATA = [[normal(8, 8, 6, 6, seed=seed)] for seed in range(8)]


def weights(seed=0, gain=1):
    return {"filters": gain * normal(16, 8, 3, 3, seed=seed) / 8, "mix": normal(16, 16, 1, 1, seed=seed) / 4 / gain}


@pytest.fixture
def saved(tmp_path):
    def save(model):
        (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())
        return path

    return save


def reloaded(model, **settings):
    return tensorkiln.load(tensorkiln.build(model, device="cpu", optimization_level=0, **settings).serialize())


def error_of(engine, model):
    (expected,) = oracle(model).run(None, {"x": X})
    return np.linalg.norm(engine.run([X])["y"] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("strides = [1, 1]", "strides = [2, 2]", "Conv"),
        ("LeakyRelu<alpha = 0.1>", "Relu", "Relu"),
        ("alpha = 0.1", "alpha = 0.2", "LeakyRelu"),
        ('"nearest"', '"linear"', "Resize"),
        ("{0.5}", "{0.25}", "Mul|half"),
        ("Sub(mixed, large)", "Sub(large, mixed)", "Sub"),
        ("Sub(mixed, large)", "Sub(mixed, scaled)", "Sub"),
        ("axis = 1", "axis = 2", "Softmax"),
        ("sum = Sub(mixed, large)", "less = Sub(mixed, large)  sum = Tanh(less)", "Tanh"),
    ],
)
@pytest.mark.parametrize("settings", [{}, {"precision": "int8", "calibration": DATA}], ids=["fp32", "int8"])
def test_another_model_is_refused_by_its_first_difference(saved, settings, old, new, named):
    model = parse(TEXT, **weights())
    engine = reloaded(model, **settings)
    before = engine.run([X])["y"]
    with pytest.raises(ValueError, match=named):
        engine.refit(saved(parse(TEXT.replace(old, new), **weights())))
    np.testing.assert_array_equal(engine.run([X])["y"], before)


def test_inner_names_do_not_matter(saved):
    engine, renamed = (
        reloaded(parse(TEXT, **weights())),
        parse(TEXT.replace("large", "big").replace("N", "batch"), **weights(1)),
    )
    engine.refit(saved(renamed))
    assert error_of(engine, renamed) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16", "int8"])
def test_engines_of_format_1_tell_their_model_from_others(saved, precision):
    record, recorded = runpy.run_path(FORMAT_1 / "record.py"), np.load(FORMAT_1 / "recorded.npz")
    engine = tensorkiln.load(FORMAT_1 / f"{precision}.kiln", device="cpu")
    for op, change in [("Relu", "Abs"), ("MaxPool", "AveragePool"), ("Gelu", "Tanh"), ("Add", "Sub")]:
        other = record["model"](recorded["new_mean"])
        nodes = [*other.graph.node, *other.graph.node[-1].attribute[0].g.node]
        next(node for node in nodes if node.op_type == op).op_type = change
        with pytest.raises(ValueError, match="another model"):
            engine.refit(saved(other))
    engine.refit(saved(record["model"](recorded["new_mean"])))
    np.testing.assert_allclose(engine.run([recorded["x"]])["y"], recorded["refitted_y"], atol=0.3)


@pytest.mark.parametrize("gain", [8, 1 / 40])
@pytest.mark.parametrize("form", ["model", "arrays"])
def test_int8_ranges_that_no_longer_fit_need_data(saved, gain, form):
    engine = reloaded(parse(TEXT, **weights()), precision="int8", calibration=DATA)
    model = parse(TEXT, **weights(1, gain))
    given = saved(model) if form == "model" else weights(1, gain)
    with pytest.raises(ValueError, match=r"ranges do not fit.*`calibration`"):
        engine.refit(given)
    engine.refit(given, calibration=DATA)
    assert any(layer.precision == "int8" for layer in engine.layers)
    assert error_of(tensorkiln.load(engine.serialize()), model) < 0.1


def test_small_refits_cannot_add_up_to_ranges_that_do_not_fit():
    engine, accepted = reloaded(parse(TEXT, **weights()), precision="int8", calibration=DATA), []
    with pytest.raises(ValueError, match="ranges do not fit"):
        for gain in 1.08 ** np.arange(1, 20):
            engine.refit(weights(0, np.float32(gain)))
            engine = tensorkiln.load(engine.serialize())
            accepted.append(np.float32(gain))
    assert error_of(engine, parse(TEXT, **weights(0, accepted[-1]))) < 0.1
    engine.refit(weights(0, 8), calibration=DATA)
    engine.refit(weights(0, 8.1))


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_tolerance_is_met_again_or_the_refit_is_refused(precision):
    data = {"calibration" if precision == "int8" else "validation": DATA}
    engine = reloaded(parse(TEXT, **weights()), precision=precision, tolerance=0.008, **data)
    with pytest.raises(ValueError, match=r"`tolerance`.*`calibration`"):
        engine.refit(weights(1))
    engine.refit(weights(1), calibration=DATA)
    assert error_of(engine, parse(TEXT, **weights(1))) < 0.008


def test_no_sample_is_stored_in_an_engine():
    file = tensorkiln.build(parse(TEXT, **weights()), device="cpu", precision="int8", calibration=DATA, tolerance=0.05)
    assert not any(row.tobytes()[:16] in file.serialize() for (batch,) in DATA for row in batch)


def test_the_command_takes_calibration(kiln, saved, tmp_path):
    reloaded(parse(TEXT, **weights()), precision="int8", calibration=DATA).save(engine := tmp_path / "old.kiln")
    np.save(samples := tmp_path / "samples.npy", np.concatenate([batch for (batch,) in DATA]))
    model = parse(TEXT, **weights(1, 8))
    assert "calibration" in kiln("refit", engine, saved(model), "-o", engine, status=1).stderr
    kiln("refit", engine, saved(model), "-o", engine, "--calibration", samples)
    assert error_of(tensorkiln.load(engine), model) < 0.1
