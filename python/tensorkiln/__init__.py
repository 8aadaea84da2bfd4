"""Compiles trained models into tuned inference engines for NVIDIA GPUs and CPUs.

engine = tensorkiln.build("resnet50.onnx", precision="fp16")
engine.save("resnet50.kiln")
logits = tensorkiln.load("resnet50.kiln").run({"x": images})["logits"]
"""

from . import _native
from ._build import build, load
from ._config import Config, Precision
from ._context import Context
from ._custom_ops import CustomCall, CustomNode, CustomOp
from ._engine import Engine, Layer, LayerEffect, MemoryUse, PrecisionReport, Segment
from ._errors import Error, InvalidError
from ._input import Input
from ._repository import BuildRequest, Published, publish
from ._specs import TensorSpec
from ._state import State

__version__: str = _native.version

__all__ = [
    "BuildRequest",
    "Config",
    "Context",
    "CustomCall",
    "CustomNode",
    "CustomOp",
    "Engine",
    "Error",
    "Input",
    "InvalidError",
    "Layer",
    "LayerEffect",
    "MemoryUse",
    "Precision",
    "PrecisionReport",
    "Published",
    "Segment",
    "State",
    "TensorSpec",
    "build",
    "load",
    "publish",
]
