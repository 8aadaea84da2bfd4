"""FP8 products, calibrated or from Q/DQ nodes. The oracles are ml_dtypes' rounding and ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_models import normal, parse
from small_nets import Net, answer, build, distance, error, fp8_nodes, images, residual_cnn, right_answer
from test_int8_products import PRODUCTS, product_net

import tensorkiln

E4M3 = ml_dtypes.float8_e4m3fn
ZERO = np.zeros((), E4M3)


def fp8(model, device="cpu", **settings):
    return build(model, device, precision="fp8", **settings)


def rounded(x):
    return np.clip(x, -448, 448).astype(E4M3).astype(np.float32)


def two_layers(seed=0):
    net = Net(seed)
    hidden = net.Relu(net.dense(net.input("x", ["n", 64]), 64, 96, name="first"))
    return net, net.model(net.dense(hidden, 96, 32, name="second"))


def test_rounding_saturates_and_takes_ties_to_even(device):
    codes = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    marks = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2, np.float32([464, 480, 1e30, 1e-30])])
    x = np.concatenate([marks, np.nextafter(marks, -np.inf), np.nextafter(marks, np.inf), np.float32([np.inf, np.nan])])
    x = np.concatenate([x, -x])[:, None]
    text = """g (float[N, 1] x) => (float[N, 1] y) {
        q = QuantizeLinear(x, one, zero)  real = DequantizeLinear(q, one, zero)
        w = DequantizeLinear(stored, one, zero)  y = MatMul(real, w) }"""
    engine = build(parse(text, 21, one=np.float32(1), zero=ZERO, stored=np.ones((1, 1), E4M3)), device)
    assert fp8_nodes(engine)
    np.testing.assert_array_equal(answer(engine, x), rounded(x))


def test_a_calibrated_layer_is_its_formula(device, tmp_path):
    net, x = Net(), normal(40, 64)
    weights = net.normal(64, 48) * np.geomspace(1e-3, 1, 48, dtype=np.float32)
    model = net.model(net.MatMul(net.input("x", ["n", 64]), weights, name="layer"))
    # A range of 127/32 is a step of 1/32 in TensorRT's cache, and is mapped to half of 448.
    (tmp_path / "cache").write_text("TRT-8600-MinMaxCalibration\nx: 3d000000\n")
    engine = fp8(model, device, calibration_cache=tmp_path / "cache")
    step, steps = 127 / 32 / 224, np.abs(weights).max(0) / 448
    expected = rounded(x / step) @ rounded(weights / steps) * step * steps
    actual = answer(engine, x)
    assert max(distance(actual[:, i], expected[:, i]) for i in range(48)) < 1e-3


def test_a_network_is_fp8_but_for_its_stem(device):
    _, model = residual_cnn()
    engine = fp8(model, device, calibration=[images(64)])
    assert fp8_nodes(engine) >= {"a", "b", "c", "shortcut", "d", "e", "f", "head"}
    assert "stem" not in fp8_nodes(engine)
    assert 0.002 < error(engine, model, images(16, seed=2)) < 0.06
    loaded = tensorkiln.load(engine.serialize())
    assert loaded.config.precision == "fp8"
    np.testing.assert_array_equal(answer(loaded, images(2)), answer(engine, images(2)))


def test_a_grouped_convolution_is_fp8_only_on_request():
    net = Net()
    x = net.conv(net.conv(net.input("x", ["n", 16, 6, 6]), 16, 16, name="full"), 16, 16, group=16, name="grouped")
    model, data = net.model(x), [normal(32, 16, 6, 6)]
    assert "grouped" not in fp8_nodes(fp8(model, calibration=data))
    engine = fp8(model, calibration=data, layer_precisions={"grouped": "fp8"})
    assert fp8_nodes(engine) >= {"full", "grouped"}
    assert error(engine, model, *data) < 0.08


def exported(engine, folder):
    engine.export_onnx(folder / "out.onnx")
    model = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(model, full_check=True)
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    pairs = [node for node in model.graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    assert {types[node.input[2]] for node in pairs} == {onnx.TensorProto.FLOAT8E4M3FN}
    return model


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_matmul_is_fp8_and_exports_so(device, tmp_path, name):
    (net, y), x = product_net(name), normal(8, 48, 64)
    engine = fp8(net.model(y), device, calibration=[x])
    assert "product" in fp8_nodes(engine)
    assert error(engine, net.model(y), x) < 0.07
    # A value on a tie may round the other way, and that moves it by an eighth.
    assert error(engine, exported(engine, tmp_path), x) < 3e-3


def test_an_exported_network_is_read_back_as_fp8(tmp_path):
    engine = fp8(residual_cnn()[1], calibration=[images(64)])
    model, x = exported(engine, tmp_path), images(8, seed=2)
    again = build(model)
    assert sum("fp8" in layer.precision and layer.op in ("Conv", "MatMul") for layer in again.layers) == 8
    assert distance(answer(again, x), answer(engine, x)) < 0.01
    assert error(engine, model, x) < 0.01


def q_dq_model(dtype):
    """A convolution, a pool, a layer with float weights behind a pair, and a product of two activations."""
    net = Net()

    def pair(x, step):
        scale = np.asarray(step, dtype)
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, ZERO), scale, ZERO)

    stored, steps = (
        rounded(net.normal(32, 16, 3, 3, scale=100)).astype(E4M3),
        np.geomspace(4e-4, 1e-3, 32).astype(dtype),
    )
    filters = net.DequantizeLinear(stored, steps, np.zeros(32, E4M3), axis=0)
    x = pair(net.input("x", ["n", 16, 8, 8], dtype), 2**-6)
    x = pair(net.Relu(net.Conv(x, filters, net.normal(32).astype(dtype), pads=[1] * 4, name="conv")), 2**-5)
    x = net.Reshape(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), np.int64([-1, 32, 16]))
    x = pair(net.MatMul(x, pair(net.normal(16, 32, scale=0.25).astype(dtype), 2**-8), name="dense"), 2**-4)
    return net.model(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]), name="product"), opset=21)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_q_dq_nodes_make_fp8_layers(device, dtype, monkeypatch):
    x = normal(4, 16, 8, 8).astype(np.float16)
    expected = right_answer(q_dq_model(np.float32), x.astype(np.float32))

    def measured_error():
        engine = build(q_dq_model(dtype), device)
        assert fp8_nodes(engine) >= {"conv", "dense", "product"}
        return distance(answer(engine, x.astype(dtype)), expected)

    if device == "cuda" and dtype == np.float32:
        # Hopper's sums have 13 bits of fraction, which moves one value in 2**10 by a step of 2**-3 when it is rounded.
        assert measured_error() < 2**-8
        monkeypatch.setenv("KILN_CUDA_KERNELS", "portable")
    assert measured_error() < (1e-3 if dtype == np.float32 else 0.01)


def test_a_layer_of_a_q_dq_model_may_be_kept_wide():
    model, x = q_dq_model(np.float32), normal(4, 16, 8, 8)
    engine = build(model, layer_precisions={"dense": "fp32"})
    assert "conv" in fp8_nodes(engine) and "dense" not in fp8_nodes(engine)
    assert error(engine, model, x) < 1e-3


def test_tensorrts_own_pair_is_fp8():
    text = """g (float[N, 32] x) => (float[N, 16] y) <uint8[N, 32] q> {
        q = trt.TRT_FP8QuantizeLinear(x, step)  real = trt.TRT_FP8DequantizeLinear(q, step)
        p = trt.TRT_FP8QuantizeLinear(w, step)  weights = trt.TRT_FP8DequantizeLinear(p, step)
        y = MatMul(real, weights) }"""
    x, w = normal(5, 32), normal(32, 16)
    engine = build(parse(text, 17, step=np.float32(1 / 64), w=w))
    assert fp8_nodes(engine)
    assert distance(answer(engine, x), rounded(x * 64) @ rounded(w * 64) / 4096) < 1e-6


def test_a_nan_reaches_its_own_row_alone(device):
    x = normal(64, 64)
    engine = fp8(two_layers()[1], device, calibration=[x])
    x[3, 5] = np.nan
    np.testing.assert_array_equal(np.isnan(answer(engine, x)), np.tile(np.arange(64)[:, None] == 3, 32))


def test_a_tolerance_widens_layers():
    model, data = two_layers()[1], [normal(64, 64, seed=seed) for seed in range(8)]
    engine = fp8(model, calibration=data, tolerance=0.04)
    assert sorted(layer.precision for layer in engine.precision_report.layers) == ["fp16", "fp8"]
    assert error(engine, model, normal(256, 64)) < 0.04


def test_one_cache_serves_int8_and_fp8(tmp_path):
    model, x = two_layers()[1], normal(64, 64)
    for first, second in (("int8", "fp8"), ("fp8", "int8")):
        build(model, precision=first, calibration=[x], calibration_cache=tmp_path / first)
        engine = build(model, precision=second, calibration_cache=tmp_path / first)
        assert sum(second in layer.precision for layer in engine.layers if layer.op == "MatMul") == 2
        assert error(engine, model, x) < 0.07


def test_live_calibration_switches_to_fp8():
    engine = fp8(two_layers()[1], calibration="live", calibration_iters=2)
    for seed in range(2):
        assert not fp8_nodes(engine)
        answer(engine, normal(32, 64, seed=seed))
    assert fp8_nodes(engine) >= {"first", "second"}


def test_refit_keeps_ranges_that_fit_and_measures_others_again(device):
    (net, model), x = two_layers(), normal(64, 64)
    engine = fp8(model, device, calibration=[x])
    other, other_model = two_layers(seed=1)
    engine.refit(other.weights)
    assert error(engine, other_model, x) < 0.07

    net.weights["w0"] *= 30
    with pytest.raises(ValueError, match="FP8 ranges do not fit"):
        engine.refit(net.weights)
    engine.refit(net.weights, calibration=[x])
    assert fp8_nodes(engine) >= {"first", "second"}
    assert error(engine, net.model(net.nodes[-1].output[0]), x) < 0.07


def test_settings_that_cannot_work_are_refused():
    model = two_layers()[1]
    with pytest.raises(ValueError, match="FP8 needs the range"):
        fp8(model)
    with pytest.raises(ValueError, match="either int8 or fp8"):
        fp8(model, calibration=[normal(64, 64)], layer_precisions={"first": "int8"})


def test_the_command_builds_and_checks_fp8(kiln, tmp_path):
    model, data, cache, path = (tmp_path / name for name in ("model.onnx", "x.npy", "cache", "engine.kiln"))
    model.write_bytes(two_layers()[1])
    np.save(data, normal(64, 64))
    kiln(
        "build",
        model,
        "-o",
        path,
        "--device=cpu",
        "--precision=fp8",
        "--calibration",
        data,
        "--calibration-cache",
        cache,
    )
    assert "fp8" in kiln("inspect", path).stdout
    flags = ["trtexec", f"--onnx={model}", "--fp8", "--fp16", "--device=cpu", "--skipInference", f"--saveEngine={path}"]
    assert "no FP8 scales" in kiln(*flags, status=1).stderr
    kiln(*flags, f"--calib={cache}")
    assert fp8_nodes(tensorkiln.load(path)) >= {"first", "second"}
