"""Weights that stay 4, 8 or 16 bits wide: from a quantised file, and by `weight_precision`."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import assert_matches_on, normal, one_node, oracle, parse, reloaded_and_exported

import tensorkiln

VOCABULARY, WIDTH = 200, 96
DECODER = """g (int64[N, T] ids) => (float[N, T, 200] logits) {
    x = Gather(table, ids)
    normed = LayerNormalization(x, gain)
    [up] wide = MatMul(normed, first)
    active = Tanh(wide)
    [down] narrow = MatMul(active, second)
    y = Add(x, narrow)
    head = Transpose(table)
    [head] logits = MatMul(y, head)
}"""


def random_bytes(*shape, below=256):
    return np.random.default_rng(shape).integers(0, below, shape, np.uint8)


def ids(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, shape)


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def answer(engine, x):
    (y,) = engine.run([x]).values()
    return y


def decoder_weights(seed=0):
    return {
        "table": normal(VOCABULARY, WIDTH, seed=seed),
        "gain": 1 + normal(WIDTH, seed=seed) / 8,
        "first": normal(WIDTH, 256, seed=seed) / 10,
        "second": normal(256, WIDTH, seed=seed) / 16,
    }


def decoder(seed=0):
    return parse(DECODER, **decoder_weights(seed))


def logits(runner, feed):
    if isinstance(runner, tensorkiln.Engine):
        return runner.run([feed])["logits"]
    return runner.run(None, {"ids": feed})[0]


def n_bits(depth, width, bits=4, block=32, zeros=None, dtype=np.float32, **options):
    blocks = -(-depth // block)
    zero_points = {
        None: None,
        "packed": random_bytes(width, -(-blocks * bits // 8)),
        "float": (np.abs(normal(width, blocks)) * 4).astype(dtype),
    }[zeros]
    scales = (normal(width * blocks) / 2**bits / 8).astype(dtype)
    weights = (random_bytes(width, blocks, block * bits // 8), scales, zero_points, None, normal(width).astype(dtype))
    x = np.zeros((1, 1, depth), dtype)
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": block, **options}
    return one_node("com.microsoft.MatMulNBits", x, *weights, dynamic=(1,), **attributes)


@pytest.mark.parametrize(
    ("depth", "bits", "block", "zeros"),
    [(160, 4, 32, None), (160, 4, 32, "packed"), (200, 4, 128, "float"), (160, 8, 16, "packed"), (160, 2, 32, None)],
)
def test_matmul_n_bits_matches_onnx_runtime(depth, bits, block, zeros, device):
    feeds = [[normal(1, rows, depth)] for rows in (1, 5, 40)]
    assert_matches_on(device, n_bits(depth, 120, bits, block, zeros), *feeds, optimization_level=0)


@pytest.mark.parametrize("level", [0, 1, 4])
def test_only_accuracy_level_4_lets_the_cpu_round_activations(level):
    engine = tensorkiln.build(n_bits(256, 64, accuracy_level=level), device="cpu")
    x = normal(1, 30, 256)
    found = error(answer(engine, x), oracle(n_bits(256, 64)).run(None, {"x": x})[0])
    assert 1e-4 < found < 1e-2 if level == 4 else found < 1e-6


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_rounding_activations_hides_no_nan_or_infinity(poison):
    x = normal(1, 3, 256)
    x[0, 1, 70], x[0, 2] = poison, 0
    y = answer(tensorkiln.build(n_bits(256, 64, accuracy_level=4), device="cpu"), x)
    assert np.isfinite(y).all(axis=2).tolist() == [[True, False, True]]
    assert not np.isfinite(y[0, 1]).any()


def with_integers(model, **tensors):
    for name, (kind, values) in tensors.items():
        model.graph.initializer.append(helper.make_tensor(name, kind, values.shape, values.ravel().tolist()))
    return model


def integers(kind, *shape):
    bits = 4 if kind in (TensorProto.INT4, TensorProto.UINT4) else 8
    offset = 2 ** (bits - 1) if kind in (TensorProto.INT4, TensorProto.INT8) else 0
    return kind, random_bytes(*shape, below=2**bits).astype(int) - offset


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4, TensorProto.INT8, TensorProto.UINT8])
@pytest.mark.parametrize("zeros", ["", ", zeros"])
def test_a_blocked_dequantize_linear_stays_packed(kind, zeros, device):
    text = f"""g (float[N, 240] x) => (float[N, 400] y) {{
        weights = DequantizeLinear<axis = 0, block_size = 32>(codes, scales{zeros})
        y = MatMul(x, weights)
    }}"""
    model = with_integers(parse(text, 21, scales=normal(8, 400) / 999), codes=integers(kind, 240, 400))
    if zeros:
        with_integers(model, zeros=integers(kind, 8, 400))
    engine = assert_matches_on(device, model, [normal(1, 240)], [normal(20, 240)], optimization_level=0)
    if device != "cuda":  # That engine holds code too.
        assert len(engine.serialize()) < 1.2 * 240 * 400 * (0.75 if kind > TensorProto.INT8 else 1.2)


@pytest.mark.parametrize(("axis", "block", "scales"), [(1, 32, (64, 3)), (1, 0, (96,)), (0, 0, (64,)), (0, 8, (8, 96))])
def test_other_layouts_of_4_bit_weights_are_right(axis, block, scales, device):
    text = f"""g (float[N, 64] x) => (float[N, 96] y) {{
        weights = DequantizeLinear<axis = {axis}, block_size = {block}>(codes, scales)
        y = MatMul(x, weights)
    }}"""
    model = with_integers(parse(text, 21, scales=normal(*scales) / 9), codes=integers(TensorProto.INT4, 64, 96))
    assert_matches_on(device, model, [normal(3, 64)], optimization_level=0)


@pytest.mark.parametrize("zeros", ["", ", zeros"])
@pytest.mark.parametrize(
    ("kind", "bits"), [(TensorProto.INT4, 4), (TensorProto.UINT4, 4), (TensorProto.UINT8, 4), (TensorProto.UINT8, 8)]
)
def test_gather_block_quantized_matches_onnx_runtime(kind, bits, zeros, device):
    text = f"""g (int64[N] ids) => (float[N, 96] y) {{
        y = com.microsoft.GatherBlockQuantized<block_size = 32, bits = {bits}>(table, ids, scales{zeros})
    }}"""
    in_pairs = kind == TensorProto.UINT8 and bits == 4
    model = with_integers(parse(text, 21, scales=normal(50, 3)), table=integers(kind, 50, 48 if in_pairs else 96))
    if zeros:
        with_integers(model, zeros=integers(kind, 50, 2 if in_pairs else 3))
    engine = assert_matches_on(device, model, [np.int64([49, 0, -3, 7])], optimization_level=0)
    with pytest.raises(tensorkiln.Error, match="out of range"):
        engine.run([np.int64([50])])


def test_packed_projections_of_one_input_are_merged():
    product = "com.microsoft.MatMulNBits<K = 64, N = 32, block_size = 32>"
    lines = [f"{n} = {product}(x, {n}_codes, {n}_scales)\n {n}_heads = Reshape({n}, heads)" for n in "qkv"]
    lines.append("y = Concat<axis = 1>(q_heads, k_heads, v_heads)")
    text = f"g (float[N, 64] x) => (float[N, 6, 16] y) {{ {' '.join(lines)} }}"
    weights = {f"{n}_codes": random_bytes(32, 2, 16) ^ np.uint8(ord(n)) for n in "qkv"}
    weights |= {f"{n}_scales": normal(64, seed=ord(n)) / 9 for n in "qkv"}
    engine = assert_matches_on("cpu", parse(text, heads=[0, 2, 16], **weights), [normal(3, 64)])
    assert sum(layer.kernel.startswith("matmul") for layer in engine.layers) == 1


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize(("weights", "limit"), [("int8", 0.02), ("int4", 0.15)])
def test_weight_precision_stays_close_and_exports_what_it_runs(weights, limit, precision, device):
    engine = tensorkiln.build(
        decoder(), device=device, precision=precision, weight_precision=weights, optimization_level=0
    )
    assert engine.config.weight_precision == weights
    for feed in (ids(1, 1), ids(2, 20)):
        assert limit / 20 < error(logits(engine, feed), logits(oracle(decoder()), feed)) < limit
    if precision == "fp32":
        loaded, exported = reloaded_and_exported(engine)
        np.testing.assert_array_equal(logits(loaded, feed), logits(engine, feed))
        assert error(logits(engine, feed), logits(exported, feed)) < (0.012 if device == "cpu" else 1e-5)


@pytest.mark.parametrize(
    ("settings", "bits"),
    [({"weight_precision": "int4"}, 4.75), ({"weight_precision": "INT8"}, 8.5), ({"precision": "fp16"}, 16)],
)
def test_a_tied_table_is_stored_once(settings, bits):
    engine = tensorkiln.build(decoder(), device="cpu", **settings)
    expected = sum(weight.size for weight in decoder_weights().values()) * bits / 8
    assert expected < len(engine.serialize()) < expected + 6000
    assert 0.98 * expected < engine.memory_use.weights < 1.1 * expected


def test_a_refit_packs_the_new_weights(device):
    settings = {"device": device, "weight_precision": "int4", "optimization_level": 0}
    engine = tensorkiln.load(tensorkiln.build(decoder(), **settings).serialize())
    engine.refit(decoder_weights(seed=1))
    feed = ids(2, 5)
    np.testing.assert_array_equal(logits(engine, feed), logits(tensorkiln.build(decoder(seed=1), **settings), feed))
    with pytest.raises(tensorkiln.Error, match="infinite or NaN"):
        engine.refit({"first": np.full((WIDTH, 256), np.nan, np.float32)})


QUANTISED = {
    "per_column": (TensorProto.INT8, "DequantizeLinear<axis = 1>", (250,), "MatMul(x, w)"),
    "per_tensor": (TensorProto.UINT8, "DequantizeLinear", (), "MatMul(x, w)"),
    "per_row": (TensorProto.UINT8, "DequantizeLinear<axis = 0>", (250,), "Gemm<transB = 1>(x, w)"),
    "table": (TensorProto.INT8, "DequantizeLinear<axis = 0>", (250,), "Gather(w, rows)"),
    "nibbles": (TensorProto.UINT4, "DequantizeLinear", (), "MatMul(x, w)"),
    "blocks": (TensorProto.INT4, "DequantizeLinear<axis = 0, block_size = 64>", (4, 250), "MatMul(x, w)"),
}


def quantised(layout, seed):
    kind, dequantize, shape, layer = QUANTISED[layout]
    text = f"""g (float[N, 250] x, int64[N] rows) => (float[N, 250] y) {{
        w = {dequantize}(codes, scales, zeros)  y = {layer}
    }}"""
    codes, zeros = (np.roll(integers(kind, *each)[1], seed) for each in ((250, 250), shape))
    model = parse(text, 21, scales=np.abs(normal(*shape, seed=seed if shape else 0)) / 999)
    return with_integers(
        model, codes=(kind, codes), zeros=(kind, zeros if shape else np.array(7 if kind == TensorProto.UINT4 else 120))
    )


@pytest.mark.parametrize("layout", QUANTISED)
def test_dequantized_weights_stay_packed_and_take_a_refit(layout, device, tmp_path):
    old, new, feed = quantised(layout, 0), quantised(layout, 1), {"x": normal(3, 250), "rows": np.int64([249, 0, 7])}
    engine = assert_matches_on(device, old, list(feed.values()), optimization_level=0)
    if device != "cuda":  # That engine holds code too.
        assert len(engine.serialize()) < 250 * 250 * (0.6 if layout in ("blocks", "nibbles") else 1.1) + 8000
    onnx.save(new, tmp_path / "new.onnx")
    engine.refit(tmp_path / "new.onnx")
    np.testing.assert_allclose(engine.run(feed)["y"], oracle(new).run(None, feed)[0], rtol=1e-4, atol=1e-4)
    arrays = {each.name: onnx.numpy_helper.to_array(each) for each in old.graph.initializer}
    engine.refit(
        {spec.name: arrays[spec.name].astype(spec.dtype) for spec in engine.weights} | {"scales": arrays["scales"]}
    )
    np.testing.assert_allclose(engine.run(feed)["y"], oracle(old).run(None, feed)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_refit_changes_the_codes_scales_and_zero_points_of_matmul_n_bits(by_name, device, tmp_path):
    model = n_bits(64, 40, zeros="packed")
    engine = tensorkiln.build(model, device=device)
    arrays = {each.name: np.roll(onnx.numpy_helper.to_array(each), 1) for each in model.graph.initializer}
    for each in model.graph.initializer:
        each.CopyFrom(onnx.numpy_helper.from_array(arrays[each.name], each.name))
    onnx.save(model, path := tmp_path / "new.onnx")
    engine.refit(arrays if by_name else path)
    x = normal(1, 2, 64)
    np.testing.assert_allclose(answer(engine, x), oracle(model).run(None, {"x": x})[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("tolerance", "limit"), [(None, 0.1), (0.03, 0.03), (1e-4, 1e-4)])
def test_data_holds_packed_weights_to_the_error_limit(tolerance, limit):
    data = [[ids(4, 8, seed=seed)] for seed in range(24)]
    settings = {"device": "cpu", "weight_precision": "int4"}
    feed = ids(8, 8, seed=99)
    expected = logits(oracle(decoder()), feed)
    assert error(logits(tensorkiln.build(decoder(), **settings), feed), expected) > limit
    engine = tensorkiln.build(decoder(), validation=data, tolerance=tolerance, **settings)
    assert error(logits(engine, feed), expected) < limit
    assert any("int" in layer.precision for layer in engine.layers) == (limit > 1e-3)


def test_layer_precisions_keeps_a_layers_weights_floats():
    engine = tensorkiln.build(decoder(), device="cpu", weight_precision="int4", layer_precisions={"down": "fp32"})
    products = [layer.precision for layer in engine.layers if layer.kernel.startswith("matmul")]
    assert products == ["int8 (int4 weights)", "fp32", "int8 (int4 weights)"]


def test_a_table_of_rotary_angles_stays_exact(caplog):
    text = "g (int64[N] at, float[N, 64] x) => (float[N, 64] y) { rows = Gather(cosines, at)\n y = Mul(x, rows) }"
    model = parse(text, cosines=np.cos(normal(64, 64)))
    assert_matches_on("cpu", model, [np.int64([3, 60]), normal(2, 64)], weight_precision="int4")
    assert "`weight_precision` has no effect" in caplog.text


@pytest.mark.parametrize("size", [0, 1e-30, 1e-9, 1e9, 1e30])
def test_weights_of_any_size_are_packed(size):
    weights = normal(64, 32) * np.float32(size)
    engine = tensorkiln.build(one_node("MatMul", normal(2, 64), weights), device="cpu", weight_precision="int4")
    expected = normal(2, 64).astype(float) @ weights
    assert np.linalg.norm(answer(engine, normal(2, 64)) - expected) <= 0.15 * np.linalg.norm(expected)


def test_an_unknown_weight_precision_is_refused():
    with pytest.raises(tensorkiln.Error, match=r"weight_precision.*'int3' is none of int8, int4"):
        tensorkiln.Config(weight_precision="int3")


PEAK = """
import sys, tensorkiln
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024
before = peak()
engine = tensorkiln.load(sys.argv[1])
engine.run([__import__("numpy").int64([[5]])])
print(peak() - before)
"""


def test_a_load_holds_packed_weights_about_once(tmp_path):
    rows, depth = 40000, 2048
    text = f"""g (int64[N, T] ids) => (float[N, T, {rows}] logits) {{
        table = Reshape(codes, flat)
        x = com.microsoft.GatherBlockQuantized<block_size = 32, bits = 4>(table, ids, scales)
        logits = com.microsoft.MatMulNBits<K = {depth}, N = {rows}, block_size = 32>(x, codes, scales)
    }}"""
    model = parse(text, codes=random_bytes(rows, 64, 16), scales=normal(rows, 64), flat=[rows, -1])
    tensorkiln.build(model, device="cpu").save(path := tmp_path / "engine")
    assert path.stat().st_size < 1.01 * model.ByteSize()
    result = subprocess.run([sys.executable, "-c", PEAK, path], capture_output=True, text=True, check=True)
    assert int(result.stdout) < 1.2 * model.ByteSize()
