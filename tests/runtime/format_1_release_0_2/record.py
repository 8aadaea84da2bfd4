"""How the engines in this folder were made. Every release must open them as they are, so never run this on them.

They hold the ops and settings that release 0.2 added to format 1. `recorded.npz` has each one's inputs and ONNX
Runtime's answers, as "<engine>/<in, out, weight or refitted>/<name>".
"""

import sys
from pathlib import Path

import numpy as np
from onnx import helper
from onnx_models import normal, oracle, parse

import tensorkiln

QUANTISED = """g (int64[N] ids) => (float[N, 16] y) {
    rows = com.microsoft.GatherBlockQuantized<block_size = 32, bits = 4>(table, ids, table_scales)
    wide = com.microsoft.MatMulNBits<K = 64, N = 32, block_size = 32>(rows, codes, scales, zeros)
    dense = DequantizeLinear<axis = 1>(bytes, byte_scales)
    y = MatMul(wide, dense)
}"""
DENSE = "g (float[N, 64] x) => (float[N, 32] y) { y = MatMul(x, dense) }"
RECURRENT = """g (float[T, N, 4] x, float[1, N, 8] hidden) => (float[T, 1, N, 8] y, float[1, N, 8] next) {
    first, next = GRU<hidden_size = 8>(x, gru_in, gru_back, "", "", hidden)
    flat = Squeeze(first, one)
    y = LSTM<hidden_size = 8>(flat, lstm_in, lstm_back)
}"""
ATTENTION = """g (float[N, T, 32] x, float[N, 1, P, 8] past_key, float[N, 1, P, 8] past_value)
        => (float[N, T, 16] y, float[N, 1, L, 8] present_key, float[N, 1, L, 8] present_value) {
    q, k, v = Split<axis = 2>(x, widths)
    y, present_key, present_value = Attention<q_num_heads = 2, kv_num_heads = 1, is_causal = 1, softcap = 1.5>(
        q, k, v, "", past_key, past_value)
}"""
# No two runtimes draw the same numbers, so they are compared by their moments.
PADDED = """g (float[3, 12, 16] x, bool[3, 12] mask) => (float[3, 12, 16] y) {
    h = MatMul(x, first)
    keys = Unsqueeze(mask, middle)
    visible = Expand(keys, like)
    attended = Attention<q_num_heads = 2, kv_num_heads = 2>(h, h, h, visible)
    column = Unsqueeze(mask, last)
    shares = Cast<to = 1>(column)
    y = Mul(attended, shares)
}"""
RANDOM = """g (int64[1] count) => (float[2] y) {
    like = ConstantOfShape(count)
    bell = RandomNormalLike<mean = 1.0, scale = 2.0>(like)
    flat = RandomUniformLike<low = 1.0, high = 4.0>(like)
    bell_square = Mul(bell, bell)  bell_moment = ReduceMean(bell_square)
    flat_square = Mul(flat, flat)  flat_moment = ReduceMean(flat_square)
    y = Concat<axis = 0>(bell_moment, flat_moment)
}"""
BOXES = "g (float[1, 30, 4] boxes, float[1, 30, 1] scores) => (float[1, 5] y) {{ {} }}"
PLUGIN = """count, corners, y, labels = EfficientNMS_TRT<
    iou_threshold = 0.3, score_threshold = 0.1, max_output_boxes = 5>(boxes, scores)"""
STANDARD = """by_class = Transpose<perm = [0, 2, 1]>(scores)
    picks = NonMaxSuppression(boxes, by_class, limit, overlap, least)
    best = GatherND(by_class, picks)  y = Unsqueeze(best, zero)"""


def random_bytes(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape, np.uint8)


def record(folder):
    arrays = {}

    def note(engine, kind, named):
        arrays.update({f"{engine}/{kind}/{name}": value for name, value in named.items()})

    def answers(model, feed):
        return {"y": oracle(model).run(["y"], feed)[0]}

    def add(name, text, feed, weights, new_weights=None, twin=None, opset=21, **settings):
        model = parse(text, opset, **weights)
        helper.set_model_props(model, {"name": name})
        tensorkiln.build(model, device="cpu", **settings).save(folder / f"{name}.kiln")
        note(name, "in", feed)
        note(name, "out", answers(twin or model, feed))
        if new_weights:
            note(name, "weight", new_weights)
            note(name, "refitted", answers(parse(text, opset, **weights | new_weights), feed))

    weights = {"table": random_bytes(10, 32), "table_scales": normal(10, 2) / 8, "zeros": random_bytes(32, 1)}
    weights |= {"codes": random_bytes(32, 2, 16), "scales": normal(64) / 64}
    weights |= {"bytes": random_bytes(32, 16).view(np.int8), "byte_scales": np.abs(normal(16)) / 256}
    new = {"codes": random_bytes(32, 2, 16, seed=1), "bytes": random_bytes(32, 16, seed=1).view(np.int8)}
    add("quantised", QUANTISED, {"ids": np.int64([9, 0, 4])}, weights, new)

    for precision in ("int4", "int8"):
        # Each block holds all sixteen levels, so that four bits lose nothing.
        levels = np.tile(np.arange(-8, 8, dtype=np.float32)[:, None] / 8, (1, 32))
        old, new = ({"dense": np.tile(np.random.default_rng(seed).permuted(levels, axis=0), (4, 1))} for seed in (0, 1))
        add(f"weights_{precision}", DENSE, {"x": normal(3, 64)}, old, new, weight_precision=precision)

    weights = {"gru_in": normal(1, 24, 4), "gru_back": normal(1, 24, 8) / 2, "one": [1]}
    weights |= {"lstm_in": normal(1, 32, 8), "lstm_back": normal(1, 32, 8, seed=1) / 2}
    feed, new = (
        {"x": normal(5, 2, 4), "hidden": np.zeros((1, 2, 8), np.float32)},
        {"gru_back": normal(1, 24, 8, seed=1)},
    )
    add("recurrent", RECURRENT, feed, weights, new, state={"hidden": "next"})

    empty = np.zeros((2, 1, 0, 8), np.float32)
    feed = {"x": normal(2, 6, 32) * 2, "past_key": empty, "past_value": empty}
    add("attention", ATTENTION, feed, {"widths": [16, 8, 8]}, opset=23)

    feed = {"x": normal(3, 12, 16), "mask": np.arange(12) < np.array([[12], [1], [3]])}
    weights = {"first": normal(16, 16) / 4, "middle": [1, 2], "last": [2], "like": [3, 1, 12, 12]}
    add("padded", PADDED, feed, weights, opset=23, padding_mask="mask")

    add("random", RANDOM, {"count": np.int64([400_000])}, {}, seed=7)

    corners = np.abs(normal(1, 30, 2)) / 2
    feed = {"boxes": np.concatenate([corners, corners + 0.5], 2), "scores": np.abs(normal(1, 30, 1))}
    limits = {"limit": [5], "overlap": np.float32([0.3]), "least": np.float32([0.1]), "zero": [0]}
    add("boxes", BOXES.format(PLUGIN), feed, {}, twin=parse(BOXES.format(STANDARD), 21, **limits))
    np.savez(folder / "recorded.npz", **arrays)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
