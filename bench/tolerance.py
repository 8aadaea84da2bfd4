"""How often fresh data exceeds a `tolerance`.

python bench/tolerance.py CORPUS         # every model
python bench/tolerance.py CORPUS lenet   # some of them

Each split calibrates on 50 random samples, and measures the error on all the others against ONNX Runtime.
"""

import argparse
import logging
import statistics
from pathlib import Path

import numpy as np
from cpu import kiln_run, onnxruntime_run, print_header, print_row
from int8 import classifier, sentence_batches
from models import Feeds, model_path, relative_l2

import tensorkiln

LENET = Path(__file__).resolve().parents[1] / "examples" / "fashion_mnist"
SAMPLES = 50
# Each lies between the model's errors in FP16 and in INT8, so that the build has layers to choose.
TOLERANCES = {"lenet": 0.01, "squeezenet": 0.05, "minilm": 0.05}


def samples_of(name: str, corpus: Path) -> tuple[Path, list[Feeds]]:
    if name == "lenet":
        images = np.load(LENET / "test_images.npz")["images"].astype(np.float32)
        return LENET / "lenet5.onnx", [{"images": image[None]} for image in images]
    if name == "squeezenet":
        path, seen, unseen, _ = classifier(name, corpus)
        return path, seen + unseen
    return model_path(name), [
        {key: array[row : row + 1, :length] for key, array in batch.items()}
        for batch in sentence_batches(32)
        for row, length in enumerate(batch["attention_mask"].sum(1))
    ]


def measure(name: str, options: argparse.Namespace) -> None:
    path, samples = samples_of(name, options.corpus)
    expected = list(map(onnxruntime_run(path, options.threads), samples))
    tolerance, errors, narrow = options.tolerance or TOLERANCES[name], [], []
    for split in range(options.splits):
        seen, fresh = np.split(np.random.default_rng(split).permutation(len(samples)), [SAMPLES])
        engine = tensorkiln.build(
            path,
            device="cpu",
            precision="int8",
            calibration=[samples[index] for index in seen],
            tolerance=tolerance,
            strict_types=True,
            optimization_level=0,
            threads=options.threads,
        )
        run = kiln_run(engine)
        actual = np.concatenate([run(samples[index]).ravel() for index in fresh])
        errors.append(relative_l2(actual, np.concatenate([expected[index].ravel() for index in fresh])))
        products = [layer.precision for layer in engine.layers if layer.op in ("Conv", "MatMul")]
        narrow.append(products.count("int8") / len(products))
    print_row(
        name,
        f"{tolerance:g}",
        f"{sum(error > tolerance for error in errors)} of {len(errors)}",
        f"{statistics.median(errors):.4f}",
        f"{max(errors):.4f}",
        f"{statistics.mean(narrow):.0%}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(TOLERANCES))
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--tolerance", type=float)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.models) - set(TOLERANCES):
        parser.error(f"unknown model {min(unknown)}")
    logging.getLogger("tensorkiln").setLevel(logging.ERROR)
    print_header("Model", "Tolerance", "Exceeded", "Median error", "Largest error", "Products in INT8")
    for name in options.models or TOLERANCES:
        measure(name, options)


if __name__ == "__main__":
    main()
