"""With no `tolerance`, an INT8 build still answers for its error and its data."""

import numpy as np
import pytest
from onnx_models import normal
from small_nets import Net, answer, build, distance, error, images, int8_nodes, residual_cnn, right_answer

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


def mlp(batch="n", activation="Relu"):
    net = Net()
    x = getattr(net, activation)(net.dense(net.input("x", [batch, 32]), 32, 32), name="activation")
    return net.model(net.dense(net.Relu(net.dense(x, 32, 32)), 32, 10))


def test_a_cache_knows_its_activations(tmp_path):
    int8(mlp(activation="Sigmoid"), calibration=[normal(64, 32)], calibration_cache=tmp_path / "cache")
    assert int8_nodes(int8(mlp(8, "Sigmoid"), calibration_cache=tmp_path / "cache"))
    with pytest.raises(ValueError, match=r"another model.*Softplus.*`calibration`"):
        int8(mlp(activation="Softplus"), calibration_cache=tmp_path / "cache")


@pytest.mark.parametrize(
    "data",
    [[normal(rows, 32)] for rows in (1, 2, 3)] + [[normal(1, 32)] * 50, [np.full((8, 32), 0.01, np.float32)] * 20],
    ids=["one", "two", "three", "repeated", "constant"],
)
def test_layers_stay_wide_where_the_data_shows_no_range(data, caplog):
    assert error(int8(mlp(), calibration=data), mlp(), normal(64, 32, seed=2)) < 0.01
    assert "too few samples" in caplog.text


@pytest.mark.parametrize(
    ("model", "data", "fresh"),
    [(mlp(), normal(6, 32), normal(64, 32)), (CNN, images(2), images(9))],
    ids=["mlp", "cnn"],
)
def test_a_few_samples_still_give_int8(model, data, fresh):
    engine = int8(model, calibration=[data])
    assert len(int8_nodes(engine)) >= 3
    assert error(engine, model, fresh) < 0.1


@pytest.mark.parametrize("setting", ["calibration", "validation"])
def test_repeats_cannot_show_that_a_tolerance_holds(setting):
    with pytest.raises(ValueError, match="too few"):
        int8(mlp(), tolerance=0.02, **{"calibration": [normal(64, 32)], setting: [normal(1, 32)] * 50})


@pytest.mark.parametrize(("batch", "batches"), [(8, 1), (8, 2), (8, 3), ("n", 1), ("n", 2)])
def test_a_corrupt_row_among_few(batch, batches):
    data = [normal(8, 32, seed=seed) for seed in range(batches)]
    data[-1][3] = 9999
    engine = int8(mlp(batch), calibration=data)
    assert int8_nodes(engine)
    assert error(engine, mlp(batch), normal(8, 32, seed=9)) < 0.1


@pytest.mark.parametrize("channels_last", [False, True])
def test_live_calibration_passes_over_solid_colours_and_counters(channels_last):
    net = Net()
    x = net.input("x", ["n", 6, 6, 3] if channels_last else ["n", 3, 6, 6])
    x = net.conv(net.Transpose(x, perm=[0, 3, 1, 2]) if channels_last else x, 3, 8)
    model = net.model(net.conv(net.Relu(net.Add(x, net.input("step", ["n", 1, 1, 1]))), 8, 8))
    engine, noise = int8(model, calibration="live", calibration_iters=3), normal(1, 3, 6, 6) / 100
    for step in normal(8, 1, 1, 1, 1):
        for image in (noise, np.ones_like(noise) * normal(3, 1, 1) * step):
            engine.run([image.transpose(0, 2, 3, 1) if channels_last else image, step])
    assert engine.calibrating
    with pytest.raises(ValueError, match="warm-up"):
        engine.finish_calibration()


def test_a_mask_in_an_output_hides_no_error():
    net = Net()
    x = net.Relu(net.dense(net.input("x", ["n", 32]), 32, 32))
    model = net.model(net.Add(net.dense(x, 32, 10), np.float32([0] * 9 + [-1e4])))
    engine, fresh = int8(model, calibration=[normal(128, 32)], tolerance=0.005), normal(64, 32, seed=2)
    assert distance(answer(engine, fresh)[:, :9], right_answer(model, fresh)[:, :9]) < 0.005
