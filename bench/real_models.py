"""Runs real models, from both of PyTorch's exporters, against ONNX Runtime, and prints a table.

python bench/real_models.py                          # all of them; exports are kept in the folder KILN_MODELS
python bench/real_models.py gpt2 --exporter dynamo
python bench/real_models.py --device cuda --random-weights --jobs 16
"""

import argparse
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from models import Feeds, cache_folder
from numpy.typing import NDArray

EXPORTERS = ("torchscript", "dynamo")
LARGEST_ERROR = 1e-4
LARGEST_REFERENCE_SHARE = 0.05

Sizes = dict[str, int]


@dataclass(frozen=True)
class RealModel:
    kind: str  # A class of transformers, or without `hub` a model of torchvision, with random weights.
    hub: str
    inputs: Mapping[str, tuple[int | str, ...]]
    outputs: tuple[str, ...]
    sizes: tuple[Sizes, ...]  # The model is exported at the first, checked at all, and timed at the last.


def images(key: str, side: int | None = None) -> dict[str, tuple[int | str, ...]]:
    return {key: ("batch", 3, side or "height", side or "width")}


HIDDEN, LOGITS = ("last_hidden_state",), ("logits",)
BATCHES = ({"batch": 2}, {"batch": 1})
PICTURES = ({"batch": 2, "height": 168, "width": 196}, {"batch": 1, "height": 224, "width": 224})
SENTENCES = ({"batch": 2, "length": 9}, {"batch": 1, "length": 1}, {"batch": 1, "length": 128})
TOKENS = {"input_ids": ("batch", "length"), "attention_mask": ("batch", "length")}
CACHE = [f"{layer}.{part}" for layer in range(12) for part in ("key", "value")]

MODELS = {
    "efficientnet": RealModel("efficientnet_b0", "", images("x"), LOGITS, PICTURES),
    "whisper": RealModel(
        "WhisperModel", "openai/whisper-tiny", {"input_features": ("batch", 80, 3000)}, HIDDEN, BATCHES
    ),
    "ssdlite": RealModel(
        "ssdlite320_mobilenet_v3_large",
        "",
        {"image": (3, "height", "width")},
        ("boxes", "scores", "labels"),
        ({"height": 300, "width": 400}, {"height": 320, "width": 320}),
    ),
    "dinov2": RealModel("Dinov2Model", "facebook/dinov2-small", images("pixel_values"), HIDDEN, PICTURES),
    "t5": RealModel("T5EncoderModel", "google-t5/t5-small", TOKENS, HIDDEN, SENTENCES),
    "deeplabv3": RealModel("deeplabv3_mobilenet_v3_large", "", images("x"), ("out",), PICTURES),
    "convnext": RealModel("convnext_tiny", "", images("x"), LOGITS, PICTURES),
    "swin": RealModel("swin_t", "", images("x", 224), LOGITS, BATCHES),
    "distilbert": RealModel("DistilBertModel", "distilbert/distilbert-base-uncased", TOKENS, HIDDEN, SENTENCES),
    "detr": RealModel(
        "DetrForObjectDetection", "facebook/detr-resnet-50", images("pixel_values"), ("logits", "pred_boxes"), PICTURES
    ),
    "gpt2": RealModel(
        "GPT2LMHeadModel",
        "openai-community/gpt2",
        {"input_ids": ("batch", "length"), "attention_mask": ("batch", "total"), "position_ids": ("batch", "length")}
        | {f"past.{part}": ("batch", 12, "past", 64) for part in CACHE},
        ("logits", *(f"present.{part}" for part in CACHE)),
        (
            {"batch": 2, "length": 3, "past": 5, "total": 8},
            {"batch": 1, "length": 7, "past": 0, "total": 7},
            {"batch": 1, "length": 1, "past": 64, "total": 65},
        ),
    ),
    "wav2vec2": RealModel(
        "Wav2Vec2ForCTC",
        "facebook/wav2vec2-base-960h",
        {"input_values": ("batch", "samples")},
        LOGITS,
        ({"batch": 2, "samples": 4000}, {"batch": 1, "samples": 32000}),
    ),
    "vit": RealModel(
        "ViTForImageClassification", "google/vit-base-patch16-224", images("pixel_values", 224), LOGITS, BATCHES
    ),
    "bert": RealModel(
        "BertModel",
        "google-bert/bert-base-uncased",
        TOKENS | {"token_type_ids": ("batch", "length")},
        HIDDEN,
        SENTENCES,
    ),
}


def sample_inputs(name: str, sizes: Sizes) -> Feeds:
    random = np.random.default_rng(0)
    feeds: Feeds = {}
    for key, axes in MODELS[name].inputs.items():
        shape = [sizes[size] if isinstance(size, str) else size for size in axes]
        if key == "attention_mask":
            feeds[key] = np.ones(shape, np.int64)
            feeds[key][1:, -2:] = 0
        elif key == "position_ids":
            feeds[key] = np.tile(np.arange(sizes["past"], sizes["total"]), (shape[0], 1))
        elif key.endswith("_ids"):
            feeds[key] = random.integers(0, 30000 if key == "input_ids" else 2, shape)
        else:
            feeds[key] = (
                random.random(shape, np.float32) if key == "image" else random.standard_normal(shape, np.float32)
            )
    return feeds


def model_file(name: str, exporter: str, pretrained: bool) -> Path:
    weights = "" if pretrained or not MODELS[name].hub else ".random"
    return cache_folder() / "real" / f"{name}{weights}.{exporter}.onnx"


def exported(name: str, exporter: str, pretrained: bool) -> Path | None:
    """Exports in a process of its own, so that PyTorch's threads and memory do not disturb the timing."""
    path = model_file(name, exporter, pretrained)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        command = [sys.executable, str(Path(__file__).with_name("real_networks.py")), name, str(partial)]
        command += ["--dynamo"] * (exporter == "dynamo") + ["--pretrained"] * pretrained
        if subprocess.run(command, check=False, stdout=sys.stderr).returncode == 0:
            partial.rename(path)
    return path if path.exists() else None


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    error = np.linalg.norm(actual.astype(np.float64) - expected) / max(float(np.linalg.norm(expected)), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf))


def in_fixed_order(results: list[NDArray[Any]]) -> list[NDArray[Any]]:
    """Detections come by falling score, and two whose scores differ by a rounding error may change places."""
    boxes, _, labels = results
    order = np.lexsort((boxes.sum(1), labels))
    return [each[order] for each in results]


def largest_error(name: str, ours: list[NDArray[Any]], theirs: list[NDArray[Any]]) -> float:
    if "boxes" in MODELS[name].outputs:
        ours, theirs = in_fixed_order(ours), in_fixed_order(theirs)
    return max(relative_error(*pair) for pair in zip(ours, theirs, strict=True))


def measure(name: str, path: Path, device: str, threads: int) -> tuple[float, float]:
    """The largest error, and the share of the time in reference kernels."""
    import onnxruntime

    import tensorkiln

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(path, options)
    engine = tensorkiln.build(path, device=device, threads=threads, optimization_level=0)
    errors: list[float] = []
    for sizes in MODELS[name].sizes:
        feeds = sample_inputs(name, sizes)
        errors.append(largest_error(name, list(engine.run(feeds).values()), session.run(None, feeds)))

    context = engine.context()
    for key, value in feeds.items():
        context.bind(key, value)
    times = np.min([context.profile() for _ in range(2)], axis=0)
    in_reference = sum(ms for ms, layer in zip(times, engine.layers, strict=True) if "reference" in layer.kernel)
    return max(errors), float(in_reference / times.sum())


def main() -> None:
    import tensorkiln

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--exporter", choices=EXPORTERS, help="default: both")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--random-weights", action="store_true", help="the same architectures, with no download")
    parser.add_argument("--jobs", type=int, default=1, help="how many models to export at once")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")

    exporters = [arguments.exporter] if arguments.exporter else EXPORTERS
    rows = [(name, exporter) for name in arguments.names or MODELS for exporter in exporters]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        paths = list(pool.map(lambda row: exported(row[0], row[1], not arguments.random_weights), rows))

    print("| Model | Exporter | Error | In reference kernels |\n|---|---|---|---|")
    failed = False
    for (name, exporter), path in zip(rows, paths, strict=True):
        try:
            if path is None:
                raise tensorkiln.Error("PyTorch could not export it")
            error, share = measure(name, path, arguments.device, arguments.threads)
        except tensorkiln.Error as problem:
            print(f"| {name} | {exporter} | failed: {problem} | |", flush=True)
            failed = True
            continue
        print(f"| {name} | {exporter} | {error:.1e} | {share:.1%} |", flush=True)
        failed |= error > LARGEST_ERROR or share > LARGEST_REFERENCE_SHARE
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
