"""With no `tolerance`, an INT8 build still answers for its error and its data."""

import numpy as np
import pytest
from onnx_models import normal
from small_nets import Net, build, error, images, int8_nodes, residual_cnn

_, CNN = residual_cnn()


def int8(model, **settings):
    return build(model, precision="int8", **settings)


def cancelling():
    """One layer's result is a small difference of large numbers, which 8 bits cannot hold."""
    net = Net()
    x = net.Tanh(net.dense(net.input("x", ["n", 32]), 32, 32, name="before"))
    weights = net.normal(32, 32, scale=0.2)
    common = net.Mul(net.ReduceMax(net.Sin(net.Mul(x, 9.0)), axes=[1]), 500.0)
    x = net.MatMul(net.Add(x, common), weights - weights.mean(0), name="fragile")
    return net.model(net.dense(net.Tanh(x), 32, 8, name="after"))


def test_layers_are_widened_to_the_usual_limit(caplog):
    model = cancelling()
    engine = int8(model, calibration=[normal(64, 32)])
    assert error(engine, model, normal(64, 32, seed=2)) < 0.12
    assert "after" in int8_nodes(engine)
    assert "usual limit" in caplog.text
    assert "fragile" in caplog.text


def test_a_build_that_cannot_meet_the_limit_fails():
    settings = {"calibration": [normal(64, 32)], "layer_precisions": {"fragile": "int8"}}
    with pytest.raises(ValueError, match=r"usual limit.*cannot be met"):
        int8(cancelling(), **settings)
    assert "fragile" in int8_nodes(int8(cancelling(), tolerance=10, **settings))


@pytest.mark.parametrize("value", [1e4, -3e38, np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 17, 63])
def test_one_corrupt_row_does_not_ruin_the_ranges(value, row):
    data = images(64)
    data[row] = value
    engine = int8(CNN, calibration=[data])
    assert len(int8_nodes(engine)) >= 8
    assert error(engine, CNN, images(9, seed=2)) < 0.03


@pytest.mark.parametrize("warm_up", [np.zeros((4, 3, 12, 12), np.float32), images(4) * 0 + 0.01, images(4) / 100])
def test_live_calibration_outlasts_warm_up_calls(warm_up):
    engine = int8(CNN, calibration="live", calibration_iters=8)
    for _ in range(20):
        engine.run([warm_up])
    assert engine.calibrating
    for seed in range(8):
        engine.run([images(8, seed + 10)])
    assert not engine.calibrating
    assert error(engine, CNN, images(9, seed=2)) < 0.03


def test_a_folder_is_read_to_any_depth(tmp_path):
    (deep := tmp_path / "a/b/c/d/e").mkdir(parents=True)
    (deep / "loop").symlink_to(tmp_path)
    np.save(tmp_path / "first.npy", images(4) / 50)
    np.save(deep / "rest.npy", images(64))
    assert error(int8(CNN, calibration=tmp_path), CNN, images(9, seed=2)) < 0.03


def test_a_cache_knows_its_weights(tmp_path):
    cache, (_, retrained) = tmp_path / "cache", residual_cnn(seed=5)
    int8(CNN, calibration=[images(32)], calibration_cache=cache)
    int8(CNN, calibration_cache=cache)
    with pytest.raises(ValueError, match=r"other weights.*`calibration`"):
        int8(retrained, calibration_cache=cache)
    int8(retrained, calibration=[images(32)], calibration_cache=cache)
    assert error(int8(retrained, calibration_cache=cache), retrained, images(9, seed=2)) < 0.03
