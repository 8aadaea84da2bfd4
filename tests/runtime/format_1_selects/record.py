"""Wrote attention.kiln, whose attention has `selects` and whose limit on faint inputs has `by_vector`."""

from pathlib import Path

import numpy as np
from onnx_models import normal, oracle, parse

import tensorkiln

MODEL = parse(
    """g (float[1, 4, 16] x, bool[4] seen) => (float[1, 4, 16] y) {
        h = MatMul(x, w)  n = LayerNormalization<epsilon = 1e-20>(h, gain)  keys = Transpose<perm = [0, 2, 1]>(n)
        raw = MatMul(n, keys)  scores = Where(seen, raw, lowest)  weights = Softmax(scores)  y = MatMul(weights, n)
    }""",
    w=normal(16, 16) / 4,
    gain=np.full(16, 0.5, np.float32),
    lowest=np.float32(-1e9),
)

if __name__ == "__main__":
    folder, feed = Path(__file__).parent, {"x": normal(1, 4, 16), "seen": np.arange(4) != 2}
    tensorkiln.build(MODEL, device="cpu", precision="fp16", strict_types=True).save(folder / "attention.kiln")
    np.savez(folder / "recorded.npz", **feed, y=oracle(MODEL).run(None, feed)[0])
