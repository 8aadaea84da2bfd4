"""Times a refit of ResNet-50 beside a fresh build, and compares their answers, which differ only under INT8.

python bench/refit.py [--device cuda] [--precision fp16]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from models import model_path, sample_inputs
from onnx import numpy_helper

import tensorkiln


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def write_perturbed(source: Path, path: Path) -> None:
    """Changes the weights so little that the INT8 ranges still fit them."""
    model, random = onnx.load(source), np.random.default_rng(0)
    for weight in model.graph.initializer:
        array = numpy_helper.to_array(weight)
        if array.dtype == np.float32:
            changed = array * random.uniform(0.99, 1.01, array.shape).astype(np.float32)
            weight.CopyFrom(numpy_helper.from_array(changed, weight.name))
    onnx.save(model, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    config = tensorkiln.Config(**vars(parser.parse_args()))
    feeds = sample_inputs("resnet50")
    if config.precision == "int8":
        config = config.replace(calibration=[sample_inputs("resnet50", 4)], calibrator="minmax")
    with tempfile.TemporaryDirectory() as folder:
        retrained = Path(folder) / "retrained.onnx"
        write_perturbed(model_path("resnet50"), retrained)
        engine = tensorkiln.build(model_path("resnet50"), config)
        refit = median_seconds(lambda: engine.refit(retrained))
        start = time.perf_counter()
        rebuilt = tensorkiln.build(retrained, config)
        build = time.perf_counter() - start
    (fresh,) = rebuilt.run(feeds).values()
    (refitted,) = engine.run(feeds).values()
    difference = np.abs(fresh - refitted).max()
    print(f"refit {refit:.2f} s, build with a warm cache {build:.2f} s, largest difference {difference:g}")


if __name__ == "__main__":
    main()
