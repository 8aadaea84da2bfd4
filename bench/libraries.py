"""Libraries that make ONNX Runtime sessions of their own, each used as its documentation shows.

Each function loads one, and returns a function that does its usual job and gives results that can be compared.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from models import cache_folder

# Otherwise Ultralytics sends usage reports, and installs packages as it sees fit.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}

Job = Callable[[], Any]
LINES = ["Invoice 20871", "Twelve crates of green apples", "Total due: 1,450.00", "Thank you for your order"]
SPEECH = "The quick brown fox jumps over the lazy dog, and then it takes a long nap in the sun."


def rapidocr() -> Job:
    """Detection, orientation and recognition of a page of four lines."""
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (800, 400), "white")
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(LINES), "black", ImageFont.load_default(40), spacing=40)
    reader = RapidOCR(params={"Global.log_level": "error"})
    return lambda: list(reader(np.asarray(page)).txts)


def yolo_model(photo: Path) -> Path:
    """YOLO11n with seeded random weights, its batch norms fitted to the photo so that its results depend on it."""
    path = cache_folder() / "yolo11n_random.onnx"
    if not path.exists():
        import torch
        from PIL import Image
        from ultralytics import YOLO

        torch.manual_seed(0)
        model = YOLO("yolo11n.yaml")
        pixels = torch.tensor(np.array(Image.open(photo).resize((640, 640)))).permute(2, 0, 1)[None] / 255
        with torch.no_grad():
            for module in model.model.train().modules():
                module.momentum = 1.0
            model.model(pixels)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.model.eval()
        model.model.pt_path = str(path.with_suffix(".pt"))
        model.export(format="onnx", simplify=False)
    return path


def ultralytics() -> Job:
    """The twenty best boxes in a photo."""
    from ultralytics import ASSETS, YOLO

    model = YOLO(yolo_model(ASSETS / "bus.jpg"), task="detect")

    return lambda: model(ASSETS / "bus.jpg", conf=0.001, max_det=20, device="cpu", verbose=False)[0].boxes.data.numpy()


def piper() -> Job:
    """A sentence of speech, with the voice's noise turned off."""
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    steady = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SPEECH, steady)])


def fastembed() -> Job:
    """MiniLM's embeddings of sixteen sentences."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    name = "Xenova/all-MiniLM-L6-v2"
    if name not in {model["model"] for model in TextEmbedding.list_supported_models()}:
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
    model = TextEmbedding(name, cache_dir=str(cache_folder() / "fastembed"))
    return lambda: np.array(list(model.embed([f"{line}. {SPEECH}" for line in LINES * 4])))


LIBRARIES = {load.__name__: load for load in (rapidocr, ultralytics, piper, fastembed)}
