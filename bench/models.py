"""The benchmark networks as ONNX files, fetched or exported on first use into the folder named by KILN_MODELS.

python bench/models.py resnet50 minilm    # prints each file's path; with no names, lists the models
"""

import argparse
import fcntl
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feeds = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Model:
    """Every model has a dynamic batch. Image models take `x`; text models take tokens, of dynamic length."""

    kind: str  # "image" (float32 NCHW), "frames" (uint8 NHWC) or "text"
    size: int  # The side of an image, or the usual number of tokens.
    hub: str = ""  # Where pretrained weights come from. Without one they are random, and no network is needed.


MODELS = {
    "resnet50": Model("image", 224, "timm/resnet50.a1_in1k"),
    "resnet18": Model("image", 224, "timm/resnet18.a1_in1k"),
    "minilm": Model("text", 128, "Xenova/all-MiniLM-L6-v2"),
    "resnet50_random": Model("image", 224),
    "minilm_random": Model("text", 128),
    "mobilenet_v2": Model("image", 224),
    "efficientnet_b0": Model("image", 224),
    "convnext_tiny": Model("image", 224),
    "resnext50": Model("image", 224),
    "densenet121": Model("image", 224),
    "vit_b16": Model("image", 224),
    "bert_base": Model("text", 128),
    "bert_large_random": Model("text", 384),
    "unet": Model("image", 256),
    "detector": Model("frames", 640),
}


def cache_folder() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("KILN_MODELS") or cache / "tensorkiln" / "models")


def sample_inputs(name: str, batch: int = 1, length: int | None = None, seed: int = 0) -> Feeds:
    """Random inputs for a model, in its order."""
    model, random = MODELS[name], np.random.default_rng(seed)
    if model.kind == "image":
        return {"x": random.standard_normal((batch, 3, model.size, model.size), np.float32)}
    if model.kind == "frames":
        return {"x": random.integers(0, 256, (batch, model.size, model.size, 3), np.uint8)}
    tokens = random.integers(1000, 30000, (batch, length or model.size), np.int64)
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def relative_l2(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def model_path(name: str, dynamo: bool = False) -> Path:
    """The ONNX file of a model. `dynamo` picks PyTorch's newer exporter, which is several times slower."""
    model = MODELS[name]
    path = cache_folder() / f"{name}{'.dynamo' if dynamo else ''}.onnx"
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_name(f".{path.stem}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            if model.hub and model.kind == "text":
                from huggingface_hub import hf_hub_download

                shutil.copyfile(hf_hub_download(model.hub, "onnx/model.onnx"), partial)
            else:  # In a process of its own, so that PyTorch's threads and memory do not disturb a timing.
                command = [sys.executable, str(Path(__file__).with_name("networks.py")), name, str(partial)]
                subprocess.run(command + ["--dynamo"] * dynamo, check=True, stdout=sys.stderr)
            partial.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
    for name in arguments.names:
        print(model_path(name, arguments.dynamo), flush=True)
    if not arguments.names:
        print("\n".join(f"{name:18}{model.hub or 'random weights'}" for name, model in MODELS.items()))


if __name__ == "__main__":
    main()
