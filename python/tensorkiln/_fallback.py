"""A model's own framework as the `fallback`: it runs each node that is left to it as a model of its own."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from . import _native
from ._arrays import to_numpy
from ._custom_ops import CustomNode, NodeFields, ResultType, native_type, node_of
from ._errors import Error, InvalidError
from ._fallback_mxnet import MxnetNode
from ._fallback_onnxruntime import OnnxRuntimeNode
from ._fallback_paddle import PaddleNode
from ._specs import TensorSpec, specs_of


class FrameworkNode(Protocol):
    def result_types(self, specs: list[TensorSpec]) -> list[ResultType]: ...
    def run(self, arrays: list[Any]) -> list[Any]: ...


# Each one's nodes, and its package on PyPI.
FRAMEWORKS: dict[str, tuple[Callable[[CustomNode], FrameworkNode], str]] = {
    "ONNX Runtime": (OnnxRuntimeNode, "onnxruntime"),
    "MXNet": (MxnetNode, "mxnet"),
    "Paddle": (PaddleNode, "paddlepaddle"),
}


class LeftNode:
    def __init__(self, fields: NodeFields) -> None:
        node = node_of(fields)
        self.op = node.op
        self.framework = json.loads(node.source)["framework"] if node.source else "ONNX Runtime"
        make, package = FRAMEWORKS[self.framework]
        with self.reporting("cannot run {!r} either"):
            try:
                self.node = make(node)
            except ImportError as error:
                raise Error(f"The fallback needs {self.framework} ({error}): pip install {package}") from None

    @contextmanager
    def reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:
            raise InvalidError(f"{self.framework} {what.format(self.op)}: {str(error)!r}") from None

    def __call__(self, inputs: list[Any], allocate: Any, _stream: int) -> None:
        with self.reporting("failed in {!r}"):
            for position, result in enumerate(self.node.run([to_numpy(array) for array in inputs])):
                np.copyto(to_numpy(allocate(position, result.shape)), result, casting="no")


def shape_rule(fields: NodeFields, rows: list[Any]) -> list[Any]:
    left = LeftNode(fields)
    with left.reporting("cannot run {!r} either"):
        return [native_type(result) for result in left.node.result_types(specs_of(rows))]


def offer_frameworks(native: _native.Config) -> None:
    """The library takes the offer only where `fallback` asks for it, which a load learns from the file."""
    native.add_custom_op("*", shape_rule, LeftNode, None)
