"""Times ResNet-50 from other formats beside the ONNX one, and compares their layers.

    python bench/formats.py resnet50.onnx --v1 keras_resnet50/ resnet50_v1-symbol.json --v1.5 paddle_resnet50/

Keras and Gluon put a stage's stride on its first 1x1 convolution (v1), torchvision and Paddle on the 3x3 (v1.5), which
is 6% more work. For the former, the ONNX model's strides are moved to match.
"""

import argparse
import statistics
import time
from collections import Counter

import numpy as np
import onnx

import tensorkiln


def with_strides_first(model: onnx.ModelProto) -> onnx.ModelProto:
    previous: onnx.AttributeProto | None = None
    for node in (node for node in model.graph.node if node.op_type == "Conv"):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        strides = attributes["strides"]
        if previous and list(attributes["kernel_shape"].ints) == [3, 3] and list(strides.ints) == [2, 2]:
            previous.ints[:], strides.ints[:] = [2, 2], [1, 1]
        previous = strides
    del model.graph.value_info[:]
    return model


def build(model: object, batch: int, device: str) -> tensorkiln.Engine:
    try:
        return tensorkiln.build(model, device=device, inputs=[tensorkiln.Input(shape=(batch, 3, 224, 224))])
    except ValueError:
        return tensorkiln.build(model, device=device, inputs=[tensorkiln.Input(shape=(batch, 224, 224, 3))])


def compare(engines: dict[str, tensorkiln.Engine], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in engines}
    pixels = np.random.default_rng(0).random
    feeds = {name: [pixels([int(n) for n in engine.inputs[0].shape], np.float32)] for name, engine in engines.items()}
    for _ in range(rounds):
        for name, engine in engines.items():
            start = time.perf_counter()
            engine.run(feeds[name])
            times[name].append(1000 * (time.perf_counter() - start))
    baseline = statistics.median(next(iter(times.values())))
    for name, engine in engines.items():
        median, ops = statistics.median(times[name]), dict(Counter(layer.op for layer in engine.layers))
        print(f"{median:8.2f} ms  {median / baseline:5.3f}x  {ops}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("onnx", help="torchvision's ResNet-50")
    parser.add_argument("--v1", nargs="*", default=[])
    parser.add_argument("--v1.5", nargs="*", default=[], dest="v15")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    for version, paths in ("v1", arguments.v1), ("v1.5", arguments.v15):
        if paths:
            baseline = with_strides_first(onnx.load(arguments.onnx)) if version == "v1" else arguments.onnx
            models = {f"ONNX {version}": baseline} | {path: path for path in paths}
            compare(
                {name: build(model, arguments.batch, arguments.device) for name, model in models.items()},
                arguments.rounds,
            )


if __name__ == "__main__":
    main()
