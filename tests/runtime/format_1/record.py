"""How the engines in this folder were made. Every release must open them as they are, so never run this on them."""

import sys
from pathlib import Path

import numpy as np
from onnx_models import normal, oracle, parse

import tensorkiln

TEXT = """g (float[N, 8, H, 6] x) => (float[N, T, 16] y, float[N, 16] total) {
    conv = Conv<pads = [1, 1, 1, 1]>(x, filters)
    normed = BatchNormalization(conv, gamma, beta, mean, variance)
    relu = Relu(normed)
    pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(relu)
    flat = Reshape(pool, tokens_last)
    tokens = Transpose<perm = [0, 2, 1]>(flat)
    product = MatMul(tokens, dense)
    gelu = Gelu(product)
    y = LayerNormalization(gelu, gamma, beta)
    first = ReduceMean<keepdims = 0>(tokens, token_axis)
    total = Loop(trips, "", first) <body = body (int64 i, bool go, float[N, 16] sum) => (bool on, float[N, 16] next) {
        on = Identity(go)
        next = Add(sum, first)
    }>
}"""
FILTERS = normal(16, 8, 3, 3) / 8


def model(mean):
    return parse(
        TEXT,
        opset=20,
        filters=FILTERS,
        gamma=1 + normal(16, seed=1) / 4,
        beta=normal(16, seed=2) / 4,
        mean=mean,
        variance=1 + normal(16, seed=3) ** 2,
        dense=normal(16, 16) / 4,
        tokens_last=[0, 16, -1],
        token_axis=[1],
        trips=np.int64(70),
    )


def record(folder):
    old, new, x = normal(16, seed=4) / 4, normal(16, seed=5) / 4, normal(3, 8, 6, 6)
    arrays = {"x": x, "new_mean": new, "filters": FILTERS}
    for prefix, mean in (("", old), ("refitted_", new)):
        arrays[prefix + "y"], arrays[prefix + "total"] = oracle(model(mean)).run(None, {"x": x})
    np.savez(folder / "recorded.npz", **arrays)
    for precision in tensorkiln.Precision:
        data = [[normal(4, 8, 6, 6, seed=seed)] for seed in range(8)] if precision == "int8" else None
        engine = tensorkiln.build(model(old), device="cpu", precision=precision, calibration=data, max_batch_size=4)
        engine.save(folder / f"{precision}.kiln")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
