"""Times one network as read from several formats, in turns: python bench/formats.py MODEL..."""

import argparse
import statistics
import time
from collections import Counter

import numpy as np

import tensorkiln


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="of one 224 x 224 image each; the first is the yardstick")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()

    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    inputs = [tensorkiln.Input(shape=image.shape, format="nchw")]
    engines = [
        tensorkiln.build(path, device=options.device, threads=options.threads, inputs=inputs) for path in options.models
    ]
    times: list[list[float]] = [[] for _ in engines]
    for _ in range(options.rounds):
        for engine, own in zip(engines, times, strict=True):
            start = time.perf_counter()
            engine.run([image])
            own.append(1000 * (time.perf_counter() - start))
    for path, engine, own in zip(options.models, engines, times, strict=True):
        ratio = statistics.median(own) / statistics.median(times[0])
        layers = dict(Counter(layer.op for layer in engine.layers))
        figures = f"median {statistics.median(own):.1f} ms, least {min(own):.1f} ms, {ratio:.3f} of the first"
        print(f"{path}: {figures}; {layers}")


if __name__ == "__main__":
    main()
