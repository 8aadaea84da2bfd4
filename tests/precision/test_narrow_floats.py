"""FP16 and BF16 must not overflow, lose indices or lose masks."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import normal, parse
from small_nets import Net, answer, build, error, half, images, precision_of, residual_cnn, right_answer

import tensorkiln


@pytest.mark.parametrize(("precision", "low", "high"), [("fp16", 1e-5, 2e-3), ("bf16", 3e-4, 2e-2)])
def test_strict_types_round_on_every_device(device, precision, low, high):
    _, model = residual_cnn()
    assert low < error(half(model, device, precision), model, images(3)) < high


def test_a_cpu_stores_weights_narrow_and_says_so():
    net = Net()
    model = net.model(net.dense(net.input("x", ["n", 256]), 256, 256))
    narrow = build(model, precision="fp16")
    assert "fp16 weights" in narrow.summary()
    assert len(narrow.serialize()) < 0.55 * len(build(model).serialize())


@pytest.mark.parametrize("disabled", [[], ["norm_recognition"], ["norm_recognition", "elementwise_fusion"]])
def test_spelled_out_statistics_stay_wide(device, disabled):
    net = Net()
    x = net.Mul(net.dense(net.input("x", ["n", 64]), 64, 64), 1000.0)
    mean_square = net.ReduceMean(net.Pow(x, 2.0), axes=[-1])
    model = net.model(net.dense(net.Div(x, net.Sqrt(net.Add(mean_square, 1e-6))), 64, 8))
    assert error(half(model, device, disable_passes=disabled), model, normal(4, 64)) < 3e-3


def test_a_spelled_out_softmax_and_l2_norm_stay_wide(device):
    net = Net()
    x = net.input("x", ["n", 64])
    powers = net.Exp(net.Add(net.dense(x, 64, 64), 12.0))
    shares = net.Div(powers, net.ReduceSum(powers, np.array([-1])))
    large = net.Mul(net.dense(shares, 64, 64), 3000.0)
    model = net.model(net.Div(large, net.ReduceL2(large, axes=[-1])))
    assert error(half(model, device), model, normal(4, 64)) < 1e-2


@pytest.mark.parametrize("fill", [-1e9, -np.inf, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("disabled", [[], ["attention_recognition"]])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_mask_keeps_its_effect(device, fill, disabled, precision):
    net = Net()
    x, keep = net.input("x", [2, 6, 16]), net.input("keep", [2, 1, 6])
    bias = net.Where(net.Greater(keep, 0.5), 0.0, fill) if np.isinf(fill) else net.Mul(net.Sub(1.0, keep), fill)
    scores = net.MatMul(net.dense(x, 16, 16), net.Transpose(net.dense(x, 16, 16), perm=[0, 2, 1]))
    model = net.model(net.MatMul(net.Softmax(net.Add(net.Mul(scores, 0.25), bias)), net.dense(x, 16, 16)))
    mask = np.array([[[1, 1, 1, 0, 0, 0]], [[1, 0, 0, 0, 0, 0]]], np.float32)
    engine = half(model, device, precision, disable_passes=disabled)
    assert error(engine, model, normal(2, 6, 16), mask) < (3e-3 if precision == "fp16" else 2e-2)


def test_arithmetic_on_indices_stays_exact(device):
    net = Net()
    positions = net.Mul(net.Cast(net.input("i", ["n"], np.int64), to=TensorProto.FLOAT), 3.0)
    positions = net.Concat(positions, net.Add(positions, 1.0), axis=0)
    model = net.model(net.Gather(np.arange(30000), net.Cast(positions, to=TensorProto.INT64)))
    indices = np.array([4097, 9001, 7])
    np.testing.assert_array_equal(answer(half(model, device), indices), right_answer(model, indices))


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("spelling", ["Mul", "MatMul", "scaled"])
def test_what_becomes_an_angle_stays_wide(device, precision, limit, spelling):
    net, frequencies = Net(), 10000 ** -(np.arange(32) / 32)
    step = net.input("t", ["n", 1])
    if spelling == "scaled":
        step = net.Concat(net.Relu(step), net.Neg(step), axis=0)
    angles = net.MatMul(step, frequencies[None]) if spelling == "MatMul" else net.Mul(step, frequencies)
    model = net.model(net.dense(net.Concat(net.Cos(angles), net.Sin(angles), axis=1), 64, 16, name="embed"))
    engine = half(model, device, precision)
    assert error(engine, model, np.float32([[998.39], [741.27], [612.8]])) < limit
    assert precision_of(engine, "embed") == precision


ANGLES = {
    "into an If": """a = MatMul(t, f)  s = If(go) <then_branch = g1 () => (float[2, 32] p) { p = Sin(a) },
        else_branch = g2 () => (float[2, 32] q) { q = Cos(a) }>""",
    "out of an If": """a = If(go) <then_branch = g1 () => (float[2, 32] p) { p = MatMul(t, f) },
        else_branch = g2 () => (float[2, 32] q) { q = Mul(t, f) }>  s = Sin(a)""",
    "carried": """a = MatMul(t, f)  last, s = Loop(three, go, a) <body = g (int64 i, bool on, float[2, 32] p)
        => (bool still, float[2, 32] q, float[2, 32] r) { still = Identity(on)  r = Sin(p)  q = MatMul(p, w) }>""",
    "three products": "a = MatMul(t, f)  b = Relu(a)  c = MatMul(b, w)  d = Relu(c)  e = MatMul(d, w)  s = Sin(e)",
}


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 3e-3), ("bf16", 2e-2)])
@pytest.mark.parametrize("body", ANGLES.values(), ids=ANGLES)
def test_an_angle_stays_wide_on_any_route(device, precision, limit, body):
    weights = {"f": np.float32(10000 ** -(np.arange(32) / 32))[None], "w": normal(32, 32) / 6, "three": np.int64(3)}
    model = parse(
        f"g (float[2, 1] t, bool go) => (float[?, 32] y) {{ {body}  z = Flatten<axis = -1>(s)  y = MatMul(z, w) }}",
        **weights,
    )
    assert error(half(model, device, precision), model, np.float32([[999.3], [501.7]]), np.array(True)) < limit


@pytest.mark.parametrize(
    ("mix", "gap", "precision"), [("MatMul", 20, "fp16"), ("Mul", 95, "fp32"), ("Div", 95, "fp32")]
)
def test_the_log_of_a_weighted_softmax_keeps_its_small_values(device, mix, gap, precision):
    net, x = Net(), np.float32([[0, gap, 3]])
    shares, exact = net.Softmax(net.input("x", [1, 3])), np.exp(np.float64(x)) / np.exp(np.float64(x)).sum()
    model = net.model(net.Log(getattr(net, mix)(shares, np.eye(3) / 2 if mix == "MatMul" else 0.5)))
    expected = np.log(exact * (2 if mix == "Div" else 0.5))
    np.testing.assert_allclose(answer(half(model, device, precision), x), expected, rtol=2e-3)


NORMS = {
    "one op": lambda net, x: net.LpNormalization(x),
    "clamped": lambda net, x: net.Div(x, net.Clip(net.ReduceL2(x, axes=[-1]), 1e-12)),
    "expanded": lambda net, x: net.Div(x, net.Expand(net.Max(net.ReduceL2(x, axes=[-1]), 1e-12), net.Shape(x))),
    "reciprocal": lambda net, x: net.Mul(
        x, net.Reciprocal(net.Sqrt(net.Add(net.ReduceSumSquare(x, axes=[-1]), 1e-12)))
    ),
    "read twice": lambda net, x: net.Add(net.Div(x, norm := net.ReduceL2(x, axes=[-1])), net.Div(net.Abs(x), norm)),
}


@pytest.mark.parametrize("spelling", NORMS)
def test_a_norm_stays_wide_until_it_is_scaled_back(device, spelling):
    net = Net()
    model = net.model(NORMS[spelling](net, net.MatMul(net.input("x", ["n", 64]), net.normal(64, 256, scale=25))))
    engine = half(model, device)
    for scale in (1e-3, 1, 30):  # In the last, every element fits FP16 and the norm does not.
        assert error(engine, model, scale * normal(3, 64)) < 3e-3


def test_a_log_mel_spectrum_stays_wide(device):
    net, time, bins = Net(), np.arange(128), np.arange(65)[:, None]
    x = net.input("x", [1, 1, "samples"])
    bases = [(np.hanning(128) * wave(2 * np.pi * bins * time / 128))[:, None] for wave in (np.cos, np.sin)]
    power = net.Add(*[net.Pow(net.Conv(x, basis, strides=[64]), 2.0) for basis in bases])
    bank = np.maximum(0, 1 - abs(bins.T - np.linspace(3, 61, 16)[:, None]) / 4)
    model = net.model(net.Log(net.Clip(net.MatMul(bank, power), 1e-10)))
    engine = half(model, device)
    for scale in (1e-4, 0.1, 10000):
        assert error(engine, model, scale * normal(1, 1, 1024)) < 5e-3


def test_linear_attention_stays_wide_until_it_is_divided(device):
    net = Net()
    x = net.input("x", [1, "tokens", 16])
    q, k, v = (net.Add(net.Relu(net.dense(x, 16, 16, name=name)), 1.0) for name in "qkv")
    keys = net.Transpose(k, perm=[0, 2, 1])
    total = net.MatMul(q, net.ReduceSum(keys, np.array([-1])))
    model = net.model(net.dense(net.Div(net.MatMul(q, net.MatMul(keys, v)), total), 16, 16, name="out"))
    engine = half(model, device)
    assert error(engine, model, 8 * normal(1, 4096, 16)) < 5e-3
    assert precision_of(engine, "out") == "fp16"


def overflowing():
    net = Net()
    large = net.MatMul(net.input("x", ["n", 32]), net.normal(32, 32, scale=1000), name="grow")
    return net.model(net.MatMul(net.Relu(large, name="hot"), net.normal(32, 8, scale=1e-3), name="shrink"))


@pytest.mark.parametrize("names", [["grow", "shrink"], ["MatMul"], ["gr*", "shrin?"]])
def test_layer_precisions_go_by_name_type_or_pattern(device, names):
    model = overflowing()
    engine = half(model, device, layer_precisions=dict.fromkeys(names, "fp32"))
    assert precision_of(engine, "grow") == precision_of(engine, "shrink") == "fp32"
    assert error(engine, model, 30 * normal(8, 32)) < 1e-5


def test_a_layer_precision_that_matches_nothing_is_refused():
    with pytest.raises(tensorkiln.InvalidError, match=r"'grov' matches no node.*grow"):
        half(overflowing(), layer_precisions={"grov": "fp32"})
