"""Models that bring their own scales become the same INT8 layers."""

import numpy as np
import pytest
from onnx_models import normal
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from small_nets import Net, build, error, images, residual_cnn


def quantized(folder, model, data, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"x": data}])

        def get_next(self):
            return next(self.batches, None)

    (folder / "float.onnx").write_bytes(model)
    quantization.quantize_static(folder / "float.onnx", folder / "int8.onnx", Reader(), **options)
    return (folder / "int8.onnx").read_bytes()


def product_precisions(engine):
    return {layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")}


@pytest.mark.parametrize(
    "options",
    [
        {"per_channel": True},
        {"activation_type": QuantType.QUInt8},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
        {"per_channel": True, "extra_options": {"ActivationSymmetric": True, "AddQDQPairToWeight": True}},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8, "quant_format": QuantFormat.QOperator},
    ],
)
def test_onnx_runtimes_quantiser(device, tmp_path, options):
    model = quantized(tmp_path, residual_cnn()[1], images(16), **options)
    engine = build(model, device)
    assert product_precisions(engine) == {"int8"}
    assert error(engine, model, images(8, seed=2)) < 0.01


@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8])
def test_products_of_two_activations(device, tmp_path, activations):
    net = Net()
    x = net.input("x", ["n", 6, 16])
    scores = net.MatMul(net.dense(x, 16, 16), net.Transpose(net.dense(x, 16, 16), perm=[0, 2, 1]))
    model = net.model(net.MatMul(net.Softmax(scores), net.dense(x, 16, 16)))
    model = quantized(tmp_path, model, normal(16, 6, 16), activation_type=activations)
    engine = build(model, device)
    assert product_precisions(engine) == {"int8"}
    assert error(engine, model, normal(8, 6, 16, seed=2)) < 0.01


def test_fake_quantisation_with_batch_norm_is_one_layer(device):
    def rounded(x, scale, zero, **axis):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero, **axis), scale, zero, **axis)

    net = Net()
    x = rounded(net.input("x", ["n", 8, 5, 5]), 0.03, np.uint8(117))
    weights = rounded(net.normal(8, 8, 3, 3), np.linspace(0.02, 0.04, 8), np.zeros(8, np.int8), axis=0)
    x = net.Conv(x, weights, pads=[1] * 4, name="conv")
    x = net.BatchNormalization(x, net.normal(8), net.normal(8), net.normal(8), np.linspace(1, 2, 8), name="norm")
    model = net.model(net.Relu(x, name="relu"))
    engine = build(model, device)
    assert product_precisions(engine) == {"int8"}
    assert any({"conv", "norm", "relu"} <= set(layer.source_nodes) for layer in engine.layers)
    assert error(engine, model, normal(3, 8, 5, 5)) < 1e-5
