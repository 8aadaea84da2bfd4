"""Ops that the user supplies. docs/fallback.md describes them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import numpy_dtype, to_numpy
from ._errors import InvalidError
from ._specs import TensorSpec, specs_of

ResultType = tuple[Any, Sequence[int | str | None]]
NodeFields = tuple[str, str, bytes, str]
Allocate = Callable[[int, Sequence[int]], Any]


@dataclass(frozen=True)
class CustomNode:
    """One use of a custom op.

    In an ONNX model, `onnx` is a whole model that holds this node alone. In a Paddle or MXNet model, `source` is the
    JSON from which the framework can make the node again.
    """

    op: str
    attributes: dict[str, Any]
    onnx: bytes
    source: str = ""


@dataclass(frozen=True)
class CustomCall:
    """One run of a node. `output(index, shape)` gives the array that a result must be written to.

    A CPU kernel sees NumPy arrays. A CUDA kernel sees DLPack tensors, valid only during the call, and must enqueue its
    work on the `cudaStream_t` whose address is `stream`.
    """

    node: CustomNode
    inputs: list[Any]
    output: Allocate
    stream: int


Kernel = Callable[[CustomCall], None]


@dataclass(frozen=True)
class CustomOp:
    """An op for `custom_ops`, named "type" or "domain::type", with a CPU kernel, a CUDA kernel or both.

    `shape_rule(node, inputs)` gives a TensorSpec or a (dtype, shape) pair for each result. A size is a number, an
    input's name for a dynamic size, or None for whatever the kernel gives.
    """

    name: str
    shape_rule: Callable[[CustomNode, list[TensorSpec]], Sequence[TensorSpec | ResultType]]
    cpu: Kernel | None = None
    cuda: Kernel | None = None


def node_of(fields: NodeFields) -> CustomNode:
    return CustomNode(fields[0], json.loads(fields[1]), fields[2], fields[3])


def native_type(result: TensorSpec | ResultType) -> tuple[str, list[int | str]]:
    dtype, shape = (result.dtype, result.shape) if isinstance(result, TensorSpec) else result
    sizes = [size or "" if size is None or isinstance(size, str) else index(size) for size in shape]
    return numpy_dtype(dtype).name, sizes


def run_on_copies(kernel: Kernel, node: CustomNode, inputs: list[Any], allocate: Allocate) -> None:
    """A kernel may keep or change its arrays, so it never sees the engine's own memory."""
    results: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def output(position: int, shape: Sequence[int]) -> NDArray[Any]:
        buffer = to_numpy(allocate(position, shape))
        results.append((buffer, np.zeros_like(buffer)))
        return results[-1][1]

    kernel(CustomCall(node, [to_numpy(array).copy() for array in inputs], output, 0))
    for buffer, result in results:
        buffer[...] = result


def add_custom_op(native: _native.Config, op: CustomOp) -> None:
    if not isinstance(op, CustomOp):
        raise InvalidError(f"custom_ops must be tensorkiln.CustomOp objects, not {op!r}.")

    def shape_rule(fields: NodeFields, rows: list[Any]) -> list[Any]:
        return [native_type(result) for result in op.shape_rule(node_of(fields), specs_of(rows))]

    def on_cpu(kernel: Kernel, node: CustomNode) -> Callable[..., None]:
        return lambda inputs, allocate, _: run_on_copies(kernel, node, inputs, allocate)

    def on_gpu(kernel: Kernel, node: CustomNode) -> Callable[..., None]:
        return lambda inputs, allocate, stream: kernel(CustomCall(node, inputs, allocate, stream))

    cpu, cuda = op.cpu, op.cuda
    native.add_custom_op(
        op.name,
        shape_rule,
        (lambda fields: on_cpu(cpu, node_of(fields))) if cpu else None,
        (lambda fields: on_gpu(cuda, node_of(fields))) if cuda else None,
    )
