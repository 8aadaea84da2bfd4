"""How the engine in this folder, which holds `faint_limits`, was made. Every release must open it as it is."""

import sys
from pathlib import Path

import numpy as np
from onnx_models import parse

import tensorkiln

if __name__ == "__main__":
    model = parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=np.full((8, 8), 0.5, np.float32))
    tensorkiln.build(model, device="cpu", precision="fp16", strict_types=True).save(Path(sys.argv[1]) / "unbiased.kiln")
