"""Calibration of the products that are not an activation times a matrix of weights."""

import numpy as np
import onnx
import pytest
from onnx_models import normal
from small_nets import Net, answer, build, distance, error, int8_nodes, right_answer

import tensorkiln

UNEVEN = np.geomspace(1e-3, 1, 48, dtype=np.float32)
PRODUCTS = {
    "two activations": lambda net, x: (net.dense(x, 64, 64), net.Transpose(x, perm=[0, 2, 1])),
    "two unsigned": lambda net, x: (net.Relu(net.dense(x, 64, 48)), net.Relu(x)),
    "off centre": lambda net, x: (net.Add(net.dense(x, 64, 48), 2.0), net.Add(x, 2.0)),
    "with itself": lambda net, x: (x, net.Transpose(x, perm=[0, 2, 1])),
    "weights on the left": lambda net, x: (net.normal(48, 48) * UNEVEN[:, None], x),
    "a batch of weights": lambda net, x: (net.Unsqueeze(x, np.int64([1])), net.normal(3, 64, 48) * UNEVEN),
}


def int8(model, device="cpu", **settings):
    return build(model, device, precision="int8", **settings)


def product_net(name):
    net = Net()
    return net, net.MatMul(*PRODUCTS[name](net, net.input("x", ["n", 48, 64])), name="product")


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_matmul_is_int8(device, name):
    net, y = product_net(name)
    model, x = net.model(y), normal(3, 48, 64, seed=2)
    engine = int8(model, device, calibration=[normal(32, 48, 64)], calibrator="minmax")
    assert "product" in int8_nodes(engine)
    actual, expected = answer(engine, x), right_answer(model, x)
    # Rows and columns are judged apart, since weights have a scale for each.
    for axis in (-2, -1):
        assert max(distance(actual.take(i, axis), expected.take(i, axis)) for i in range(48)) < 0.03


@pytest.mark.parametrize("name", ["weights on the left", "a batch of weights"])
def test_refit_gives_any_matrix_new_scales(device, name):
    (net, y), x = product_net(name), normal(8, 48, 64)
    engine = int8(net.model(y), device, calibration=[x], calibrator="minmax")
    matrix = next(name for name, array in net.weights.items() if array.ndim > 1)
    net.weights[matrix] = net.normal(*net.weights[matrix].shape, scale=5)
    engine.refit({matrix: net.weights[matrix]})
    assert error(engine, net.model(y), x) < 0.02


def assert_exports_as_q_dq(engine, folder, *inputs):
    engine.export_onnx(folder / "out.onnx")
    model = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {"MatMulInteger", "ConvInteger"}.isdisjoint(node.op_type for node in model.graph.node)
    assert error(engine, model, *inputs) < 1e-3


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_matmul_exports_as_q_dq(tmp_path, name):
    (net, y), x = product_net(name), normal(8, 48, 64)
    assert_exports_as_q_dq(int8(net.model(y), "reference", calibration=[x]), tmp_path, x)


@pytest.mark.parametrize("activation", ["Relu", "Tanh"])
def test_a_convolution_with_computed_weights_is_int8(device, tmp_path, activation):
    net = Net()
    x, template = net.input("x", ["n", 16, 8, 8]), net.input("template", [8, 16, 3, 3])
    activated = getattr(net, activation)
    model = net.model(net.Conv(activated(x), activated(template), pads=[1] * 4, name="match"))
    data = [(normal(4, 16, 8, 8, seed=seed), normal(8, 16, 3, 3, seed=seed + 9)) for seed in range(5)]
    engine = int8(model, device, calibration=data[1:], calibrator="minmax")
    assert "match" in int8_nodes(engine)
    assert error(engine, model, *data[0]) < 0.02
    assert_exports_as_q_dq(engine, tmp_path, *data[0])


def test_a_sum_that_could_overflow_stays_wide(caplog):
    net = Net()
    x = net.input("x", ["n", 4, "length"])
    model = net.model(net.MatMul(net.Relu(x), net.Transpose(net.Relu(x), perm=[0, 2, 1]), name="gram"))
    data = [normal(4, 4, 100)]
    bounded = [tensorkiln.Input("x", min=(1, 4, 1), opt=(1, 4, 100), max=(4, 4, 30_000))]
    assert "gram" in int8_nodes(int8(model, calibration=data, inputs=bounded))
    assert "could overflow" not in caplog.text
    assert error(int8(model, calibration=data), model, np.ones((1, 4, 40_000), np.float32)) < 1e-3
    assert "could overflow" in caplog.text


def test_a_product_of_positions_stays_exact():
    net = Net()
    positions = net.Cast(net.input("positions", ["n", 1, 64], np.int64), to=1)
    model = net.model(net.Sin(net.MatMul(UNEVEN[:, None], positions)))
    data = np.arange(8 * 64).reshape(8, 1, 64)
    assert error(int8(model, calibration=[data]), model, data) < 1e-3


def test_attention_is_int8_only_if_it_is_not_fused(caplog):
    net = Net()
    x = net.input("x", ["n", 2, 12, 16])
    scores = net.MatMul(net.dense(x, 16, 16), net.Transpose(net.dense(x, 16, 16), perm=[0, 1, 3, 2]), name="scores")
    model = net.model(net.MatMul(net.Softmax(net.Mul(scores, 0.25)), net.dense(x, 16, 16), name="mix"))
    settings = {"calibration": [normal(32, 2, 12, 16)], "layer_precisions": {"MatMul": "int8"}}
    engine = int8(model, disable_passes=["attention_recognition"], **settings)
    assert int8_nodes(engine) >= {"scores", "mix"}
    assert error(engine, model, normal(4, 2, 12, 16, seed=2)) < 0.04
    assert "no such form" not in caplog.text
    assert not int8_nodes(int8(model, **settings)) & {"scores", "mix"}
    assert "no such form" in caplog.text
