"""How the engine in this folder, which counts skipped rows, was made. Every release must open it as it is."""

import sys
from pathlib import Path

import numpy as np
from onnx_models import oracle
from padded_encoder import encoder, feed_of, masks

import tensorkiln

if __name__ == "__main__":
    folder, model, feed = Path(sys.argv[1]), encoder(), feed_of(masks(30)[0])
    tensorkiln.build(model, device="cpu", padding_mask="mask").save(folder / "encoder.kiln")
    np.savez_compressed(folder / "recorded.npz", **feed, pooled=oracle(model).run(["pooled"], feed)[0])
