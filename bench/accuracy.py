"""Whether saved engines give ONNX Runtime's answers on pretrained models. Prints docs/performance.md's table.

python bench/accuracy.py --photos FOLDER    # JPEG photos; without any, random images stand in
"""

import argparse
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from models import Feeds, model_path, relative_l2, sample_inputs
from numpy.typing import NDArray
from PIL import Image

import tensorkiln

LIMITS = {"fp32": 1e-4, "fp16": 1e-2}
TEXT_SHAPES = [(1, 1), (1, 7), (2, 33), (1, 256), (32, 1), (5, 128), (17, 61), (32, 256)]
PLAIN_CASES = {"resnet50": 1, "minilm": 3}  # The reference back end is slow, and takes only the first few.
BUILD = "import pickle, sys, tensorkiln; m, c, e = pickle.load(sys.stdin.buffer); tensorkiln.build(m, c).save(e)"


def photo(path: Path) -> NDArray[np.float32]:
    image = Image.open(path).convert("RGB")
    side = min(image.size) * 224 / 256
    left, top = (image.width - side) / 2, (image.height - side) / 2
    pixels = np.asarray(image.resize((224, 224), box=(left, top, left + side, top + side))) / 255
    return np.asarray(((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1), np.float32)


def image_cases(folder: Path) -> list[Feeds]:
    if not (paths := sorted(folder.glob("*.jpg"))):
        print(f"There are no photos in {folder}; using random images.", file=sys.stderr)
        return [sample_inputs("resnet50", batch) for batch in (1, 8)]
    return [{"x": batch} for batch in np.split(np.stack([photo(path) for path in paths]), range(2, len(paths), 8))]


def text_cases() -> list[Feeds]:
    """Random tokens, with every row but the first padded from a random place on."""
    cases = [sample_inputs("minilm", batch, length) for batch, length in TEXT_SHAPES]
    random = np.random.default_rng(0)
    for feeds in cases:
        for mask in feeds["attention_mask"][1:]:
            mask[random.integers(1, len(mask) + 1) :] = 0
    return cases


def built_elsewhere(model: Path, config: tensorkiln.Config) -> tensorkiln.Engine:
    """Another process builds and saves the engine; this one only loads it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "engine.kiln"
        subprocess.run([sys.executable, "-c", BUILD], input=pickle.dumps((model, config, path)), check=True)
        return tensorkiln.load(path)


def measure(name: str, cases: list[Feeds], config: tensorkiln.Config, devices: list[str]) -> bool:
    """Prints a row for each device and precision, and tells whether all are within their limits."""
    session = onnxruntime.InferenceSession(model_path(name), providers=["CPUExecutionProvider"])
    expected, passed = [session.run(None, feeds)[0] for feeds in cases], True
    for device in devices:
        for precision, limit in LIMITS.items():
            engine = built_elsewhere(model_path(name), config.replace(device=device, precision=precision))
            errors: list[float] = []
            for feeds, rows in zip(
                cases[: PLAIN_CASES[name.removesuffix("_random")] if device == "reference" else None],
                expected,
                strict=False,
            ):
                pairs = zip(next(iter(engine.run(feeds).values())), rows, strict=True)
                errors += [relative_l2(actual, row) for actual, row in pairs]
            worst = np.max(errors)
            passed &= bool(worst < limit)
            print(
                f"| {name} | {device} | {precision} | {len(errors)} | {np.median(errors):.1e} | {worst:.1e} |",
                flush=True,
            )
    return passed


def main() -> None:
    corpus = Path(os.environ.get("KILN_CORPUS") or Path(__file__).parents[2] / "shared" / "corpus")
    gpus = ["cuda"] if Path("/dev/nvidiactl").exists() else []
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photos", type=Path, default=corpus / "imagenet_samples")
    parser.add_argument("--devices", nargs="+", default=[*gpus, "cpu", "reference"])
    parser.add_argument("--random-weights", action="store_true", help="the same architectures, with no download")
    options = parser.parse_args()
    resnet, minilm = ("resnet50_random", "minilm_random") if options.random_weights else ("resnet50", "minilm")

    tokens = [tensorkiln.Input(name, min=(1, 1), opt=(8, 128), max=(32, 256)) for name in sample_inputs("minilm")]
    print("| Model | Device | Precision | Items | Median error | Largest error |\n|---|---|---|--:|--:|--:|")
    passed = measure(resnet, image_cases(options.photos), tensorkiln.Config(max_batch_size=8), options.devices)
    passed &= measure(minilm, text_cases(), tensorkiln.Config(inputs=tokens), options.devices)
    sys.exit(0 if passed else f"An error is over its limit: {LIMITS}")


if __name__ == "__main__":
    main()
