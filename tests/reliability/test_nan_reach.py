"""A NaN or an infinity reaches what the model lets it reach, and no more. NumPy's direct sums are the oracle."""

import itertools

import numpy as np
import pytest
from onnx_models import normal, one_node, parse

import tensorkiln


def reach_of_conv(marked, outputs, kernel, stride, group, pad):
    padded = np.pad(marked, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (kernel, kernel), (2, 3))[:, :, ::stride, ::stride]
    by_group = windows.any((4, 5)).reshape(len(marked), group, -1, *windows.shape[2:4]).any(2)
    return by_group.repeat(outputs // group, 1)


def reach_of_transposed_conv(marked, outputs, kernel, stride, group, pad):
    count, _, size, _ = marked.shape
    full = (size - 1) * stride + kernel
    reach = np.zeros((count, group, full, full), bool)
    for y, x in itertools.product(range(kernel), repeat=2):
        last = (size - 1) * stride + 1
        reach[:, :, y : y + last : stride, x : x + last : stride] |= marked.reshape(count, group, -1, size, size).any(2)
    return reach[:, :, pad : full - pad, pad : full - pad].repeat(outputs // group, 1)


CASES = [
    ("Conv", 64, 64, 3, 1, 1),
    ("Conv", 64, 64, 3, 1, 16),
    ("Conv", 32, 32, 3, 2, 32),
    ("Conv", 48, 24, 1, 1, 2),
    ("Conv", 3, 16, 3, 1, 1),
    ("Conv", 3, 32, 7, 2, 1),
    ("Conv", 3, 64, 4, 4, 1),
    ("Conv", 20, 2, 5, 1, 1),
    ("ConvTranspose", 16, 16, 3, 2, 1),
    ("ConvTranspose", 16, 8, 4, 2, 2),
    ("ConvTranspose", 8, 8, 1, 2, 1),
    ("ConvTranspose", 8, 3, 5, 3, 1),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "kernel", "stride", "group"), CASES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_convolutions(device, precision, op, inputs, outputs, kernel, stride, group):
    x, pad = normal(2, inputs, 16, 16), (kernel - 1) // 2
    channels = (outputs, inputs // group) if op == "Conv" else (inputs, outputs // group)
    weights = normal(*channels, kernel, kernel) / 16
    model = one_node(op, x, weights, strides=[stride] * 2, pads=[pad] * 4, group=group)
    # At this level the CPU takes Winograd wherever its cost model favours it.
    engine = tensorkiln.build(model, device=device, precision=precision, optimization_level=1)
    clean = engine.run([x])["y0"]
    for value, place in itertools.product([np.nan, np.inf], [(0, 0, 7, 7), (1, -1, 0, 15), (0, inputs // 2, 15, 2)]):
        spoilt = x.copy()
        spoilt[place] = value
        reach = reach_of_conv if op == "Conv" else reach_of_transposed_conv
        reached = reach(~np.isfinite(spoilt), outputs, kernel, stride, group, pad)
        try:
            y = engine.run([spoilt])["y0"]
        except ValueError as error:
            assert device == "cuda" and "would spread" in str(error)
            continue
        np.testing.assert_array_equal(~np.isfinite(y), reached)
        np.testing.assert_array_equal(np.isnan(y), reached & np.isnan(value))
        np.testing.assert_allclose(y[~reached], clean[~reached], atol=1e-4)


INT8_MODELS = {
    "an input": "h = MatMul(x, matrix)",
    "a float layer": "a = Conv(x, stem)  b = Relu(a)  h = Conv(b, filters)",
    "a norm": "a = LayerNormalization(x, ones)  h = MatMul(a, matrix)",
    "the model's own": "a = MatMul(x, matrix)  b = Add(a, far)  c = Sqrt(b)  h = MatMul(c, matrix)",
}


@pytest.mark.parametrize("name", INT8_MODELS)
def test_int8_refuses_a_nan_rather_than_make_it_a_number(device, name):
    weights = {"matrix": normal(19, 19) / 4, "stem": normal(21, 3, 1, 1), "filters": normal(8, 21, 1, 1)}
    weights |= {"ones": np.ones(19, np.float32), "far": np.float32(9)}
    model = parse(f"g (float[N, 3, 5, 19] x) => (float[] y) {{ {INT8_MODELS[name]}  y = Neg(h) }}", **weights)
    x = normal(16, 3, 5, 19)
    engine = tensorkiln.build(model, device=device, precision="int8", calibration=[x], optimization_level=0)
    clean = engine.run([x])["y"]
    for place in [(0, 0, 0, 0), (15, 2, 4, 18), (7, 1, 2, 9)]:
        spoilt = x.copy()
        if name == "the model's own":
            spoilt[place[:3]] = -9 * np.sign(weights["matrix"][:, 0])
        else:
            spoilt[place] = np.nan
        with pytest.raises(ValueError, match="a NaN is rounded to INT8"):
            engine.run([spoilt])
    np.testing.assert_array_equal(engine.run([x])["y"], clean)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("fill", [-np.inf, -1e9, -1e4])
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (6, 6), (256, 512)])
def test_attention_never_sees_a_score_that_a_where_replaced(device, precision, fill, queries, keys):
    model = parse(
        f"""g (float[1, 2, {queries}, 64] q, float[1, 2, 64, {keys}] k, float[1, 2, {keys}, 64] v,
               bool[{queries}, {keys}] seen) => (float[] y) {{
            raw = MatMul(q, k)  scores = Where(seen, raw, fill)  weights = Softmax(scores)  y = MatMul(weights, v)
        }}""",
        fill=np.float32(fill),
    )
    q, k, v = normal(1, 2, queries, 64) / 8, normal(1, 2, 64, keys, seed=1), normal(1, 2, keys, 64, seed=2)
    seen = np.arange(keys) % 3 != 1
    weights = np.exp(q @ k[..., seen])
    expected = weights / weights.sum(-1, keepdims=True) @ v[:, :, seen]
    k[..., 1], k[..., 4] = np.nan, np.inf
    engine = tensorkiln.build(model, device=device, precision=precision, optimization_level=0)
    assert device == "reference" or "Attention" in [layer.op for layer in engine.layers]
    np.testing.assert_allclose(engine.run([q, k, v, np.tile(seen, (queries, 1))])["y"], expected, atol=5e-3)
