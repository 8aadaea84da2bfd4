"""How the engines in this folder were made. Every release must open them as they are, so never run this on them.

`recorded.npz` has the input, new weights, and ONNX Runtime's answers before and after a refit.
"""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx_models import normal, oracle, parse

import tensorkiln

HEAD = "g (float[N, 8, 4, 4] x) => (float[N, 8] y)"
CALIBRATED = "{ a = Conv(x, filters)  b = Relu(a)  c = Flatten(b)  y = MatMul(c, dense) }"
QUANTISED = """{ a = Flatten(x)  q = QuantizeLinear(a, step, zero)  b = DequantizeLinear(q, step, zero)
    p = QuantizeLinear(dense, step, zero)  w = DequantizeLinear(p, step, zero)  y = MatMul(b, w) }"""


def record(folder):
    arrays = {"x": normal(8, 8, 4, 4), "dense": normal(128, 8, seed=1) / 8}
    grid = {"step": np.float32(1 / 64), "zero": np.zeros((), ml_dtypes.float8_e4m3fn)}
    calibration = {"precision": "fp8", "calibration": [normal(64, 8, 4, 4, seed=1)]}
    for name, body, weights, settings in [
        ("calibrated", CALIBRATED, {"filters": normal(8, 8, 1, 1) / 3}, calibration),
        ("quantised", QUANTISED, grid, {}),
    ]:
        old, new = (parse(HEAD + body, 21, dense=each, **weights) for each in (normal(128, 8) / 8, arrays["dense"]))
        tensorkiln.build(old, device="cpu", **settings).save(folder / f"{name}.kiln")
        for key, model in ((name, old), (f"{name}/refitted", new)):
            arrays[key] = oracle(model).run(None, {"x": arrays["x"]})[0]
    np.savez(folder / "recorded.npz", **arrays)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
