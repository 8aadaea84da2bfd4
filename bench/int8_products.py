"""What INT8 gains on products other than an activation times a matrix of weights.

python bench/int8_products.py --device cuda

Each product lies between layers with weights, as in a network. The block is timed in FP16, in INT8 but for that
product, and all in INT8, in turns. The error is that of the last from ONNX Runtime in FP32.
"""

import argparse
import statistics
from typing import Any

import numpy as np
import onnx
import onnxruntime
from models import relative_l2
from numpy.typing import NDArray

import tensorkiln

ROUNDS = 40
MATRICES, IMAGES = (512, 512), (64, 64, 64)
# The body of each block, and the shape of one sample.
BLOCKS = {
    "A x B^T": ("a = MatMul(x, u) b = MatMul(x, v) t = Transpose<perm=[0, 2, 1]>(b) p = MatMul(a, t)", MATRICES),
    "A x B": ("a = MatMul(x, u) b = MatMul(x, v) p = MatMul(a, b)", MATRICES),
    "Weights x B": ("b = MatMul(x, v) p = MatMul(u, b)", MATRICES),
    "A x a batch of weights": ("a = MatMul(x, u) p = MatMul(a, each)", MATRICES),
    "Conv with computed filters": ("a = Conv(x, u) f = Tanh(filters) p = Conv<pads=[1, 1, 1, 1]>(a, f)", IMAGES),
}


def normal(*shape: int, scale: float = 1, seed: int = 0) -> NDArray[np.float32]:
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def make_model(name: str, batch: int) -> tuple[bytes, dict[str, NDArray[np.float32]]]:
    body, sample = BLOCKS[name]
    feeds, width = {"x": normal(batch, *sample)}, sample[0]
    last, shape = ("MatMul", sample) if sample == MATRICES else ("Conv", (width, width, 1, 1))
    shapes = {"u": shape, "v": shape, "w": shape, "each": (batch, *shape)}
    if sample == IMAGES:
        feeds["filters"] = normal(width, width, 3, 3)
    inputs = ", ".join(f"float{list(array.shape)} {key}" for key, array in feeds.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> block ({inputs}) => (float{[batch, *sample]} y)'
        f"{{ {body} r = Relu(p) y = {last}(r, w) }}"
    )
    for node in model.graph.node:
        node.name = node.output[0]
    for seed, (key, size) in enumerate(shapes.items(), 1):
        if any(key in node.input for node in model.graph.node):
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(normal(*size, scale=width**-0.5, seed=seed), key)
            )
    return model.SerializeToString(), feeds


def on_device(array: NDArray[np.float32], device: str) -> Any:
    if device != "cuda":
        return array
    import torch

    return torch.from_numpy(array).cuda()


def measure(name: str, batch: int, device: str) -> str:
    model, feeds = make_model(name, batch)
    int8: dict[str, Any] = {"precision": "int8", "calibration": [feeds], "calibrator": "minmax"}
    contexts = []
    for settings in ({"precision": "fp16"}, int8 | {"layer_precisions": {"p": "fp16"}}, int8):
        engine = tensorkiln.build(model, device=device, **settings)
        contexts.append(engine.context())
        for key, array in (feeds | {"y": np.empty_like(feeds["x"])}).items():
            contexts[-1].bind(key, on_device(array, device))
    rounds = [[context.timed_run() for context in contexts] for _ in range(ROUNDS)]
    times = " | ".join(f"{statistics.median(column):.3g}" for column in zip(*rounds, strict=True))
    expected = onnxruntime.InferenceSession(model).run(None, feeds)[0]
    error = relative_l2(engine.run(feeds)["y"], expected)
    kernel = next(
        layer.kernel for layer in engine.layers if "p" in layer.source_nodes and layer.op in ("Conv", "MatMul")
    )
    return f"| {name} | {times} | {error:.3f} | {kernel} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=32)
    arguments = parser.parse_args()
    print("| Product | FP16, ms | INT8 but for it, ms | All INT8, ms | Error | Kernel |\n|---|--:|--:|--:|--:|---|")
    for name in BLOCKS:
        print(measure(name, arguments.batch, arguments.device), flush=True)


if __name__ == "__main__":
    main()
