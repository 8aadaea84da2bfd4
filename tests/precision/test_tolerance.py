"""`tolerance` keeps the fewest layers wide, or fails."""

import numpy as np
import pytest
from onnx_models import normal
from small_nets import Net, build, error, images, int8_nodes, precision_of, residual_cnn

import tensorkiln


def one_fragile_layer(offset):
    """The signal that `fragile` reads rides on an offset, which takes up the whole range."""
    net = Net()
    x = net.dense(net.Tanh(net.dense(net.input("x", ["n", 32]), 32, 32, "first")), 32, 32, "second")
    weights = net.normal(32, 32, scale=0.2)
    x = net.MatMul(net.Abs(net.Add(x, float(offset))), weights - weights.mean(0), name="fragile")
    return net.model(net.dense(net.Tanh(x), 32, 32, "last"))


def test_only_the_fragile_layer_stays_wide(device, tmp_path, caplog):
    model, data, unseen = one_fragile_layer(40), normal(256, 32), normal(64, 32, seed=2)
    assert error(build(model, device, precision="int8", calibration=[data]), model, unseen) > 0.06
    engine = build(model, device, precision="int8", calibration=[data], tolerance=0.05)
    assert int8_nodes(engine) & {"first", "second", "fragile", "last"} == {"first", "second", "last"}
    assert error(engine, model, unseen) < 0.05
    assert "fragile" in caplog.text
    engine.save(tmp_path / "engine")
    report = tensorkiln.load(tmp_path / "engine").precision_report
    assert report.held_out
    assert report.samples == 64
    assert 0.005 < max(report.errors.values()) <= 0.05
    assert [layer.precision for layer in report.layers] == ["fp16", "int8", "int8", "int8"]
    assert report.layers[0].name == "fragile"


def test_fp16_layers_are_widened_too(device):
    model, data = one_fragile_layer(3000), normal(64, 32)
    engine = build(model, device, precision="fp16", strict_types=True, validation=[data], tolerance=0.01)
    assert precision_of(engine, "fragile") == "fp32"
    assert "fp16" in precision_of(engine, "first")
    assert error(engine, model, normal(64, 32, seed=2)) < 0.01


def test_a_layer_that_needs_fp32_leaves_the_others_in_int8():
    model = one_fragile_layer(3000)
    engine = build(model, precision="int8", strict_types=True, calibration=[normal(256, 32)], tolerance=0.05)
    assert precision_of(engine, "fragile") == "fp32"
    assert int8_nodes(engine) >= {"first", "second", "last"}
    reported = {layer.name: layer.precision for layer in engine.precision_report.layers}
    assert reported == {"first": "int8", "second": "int8", "fragile": "fp32", "last": "int8"}
    assert error(engine, model, normal(64, 32, seed=2)) < 0.05


def test_a_tolerance_out_of_reach_says_what_was_reached():
    settings = {"precision": "int8", "calibration": [normal(64, 32)], "layer_precisions": {"fragile": "int8"}}
    with pytest.raises(tensorkiln.InvalidError, match=r"cannot be met.* 0\.\d+ \(tolerance 0\.001\)"):
        build(one_fragile_layer(40), tolerance=1e-3, **settings)


@pytest.mark.parametrize("metric", ["cosine", "top1", lambda expected, actual: np.abs(expected - actual).max() / 10])
def test_other_metrics(metric):
    _, model = residual_cnn()
    engine = build(model, precision="int8", calibration=[images(128)], tolerance=0.3, metric=metric)
    assert engine.precision_report.metric == (metric if isinstance(metric, str) else "custom")
    assert all(layer.precision == "int8" for layer in engine.precision_report.layers)


def test_boxes_do_not_hide_the_error_of_scores():
    net = Net()
    x = net.input("x", ["n", 32])
    weights = net.normal(32, 8, scale=0.2)
    scores = net.Sigmoid(net.MatMul(net.Abs(net.Add(x, 100.0)), weights - weights.mean(0), name="scores"))
    model = net.model(net.Concat(net.Mul(net.Sigmoid(net.dense(x, 32, 4, "boxes")), 640.0), scores, axis=1))
    nodes = int8_nodes(build(model, precision="int8", calibration=[normal(128, 32)], tolerance=0.02))
    assert "boxes" in nodes
    assert "scores" not in nodes


def test_a_tolerance_needs_data_and_a_known_output():
    model = one_fragile_layer(1)
    with pytest.raises(tensorkiln.InvalidError, match="needs data"):
        build(model, precision="fp16", tolerance=0.1)
    with pytest.raises(tensorkiln.InvalidError, match="no output 'nope'"):
        build(model, precision="fp16", tolerance={"nope": 0.1}, validation=[normal(4, 32)])


def test_a_tolerance_is_not_met_by_outputs_that_are_all_nan():
    net = Net()
    model = net.model(net.Sqrt(net.Sub(net.Tanh(net.dense(net.input("x", ["n", 64]), 64, 64)), 2.0)))
    with pytest.raises(ValueError, match="NaN or infinite on all of the data"):
        build(model, precision="fp16", validation=[normal(64, 64)], tolerance=0.05)


@pytest.mark.parametrize(("rows", "settings"), [(6, {"tolerance": 0.05}), (64, {"tolerance": 0.01, "metric": "top1"})])
def test_too_few_samples_are_refused(rows, settings):
    with pytest.raises(ValueError, match="too few to tell"):
        build(residual_cnn()[1], precision="int8", calibration=[images(rows)], **settings)
