from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _native
from ._arrays import gpu_capsule, host_array, is_torch, on_gpu
from ._errors import InvalidError


class Context:
    """One thread's way to run an engine on buffers that the caller owns. Made by `Engine.context`."""

    def __init__(self, native: _native.Context, stream: int | None, inputs: list[str], outputs: list[str]) -> None:
        self._native, self._stream, self._inputs, self._outputs = native, stream, inputs, outputs
        self._bound: dict[str, object] = {}

    def bind(self, name: str, tensor: Any) -> None:
        """Names the row-major buffer, in the tensor's own type, of an input or output, and keeps it alive.

        An output's buffer may be larger than its result. An output that is not bound is not delivered.
        """
        if name not in self._inputs and name not in self._outputs and f"{name}:0" in self._inputs + self._outputs:
            name += ":0"
        shared = tensor
        if isinstance(tensor, np.ndarray):
            shared = host_array(tensor, name)
            if tensor.size and not np.may_share_memory(tensor, shared[0] if type(shared) is tuple else shared):
                raise InvalidError(f"The buffer for {name!r} must be aligned, and in this machine's byte order.")
            if name in self._outputs and not tensor.flags.writeable:
                raise InvalidError(f"The buffer for output {name!r} is read-only.")
        elif is_torch(tensor):
            shared = tensor.detach()
        elif on_gpu(tensor):
            shared = gpu_capsule(tensor, self._stream)
        elif not hasattr(tensor, "__dlpack__"):
            raise InvalidError(f"The buffer for {name!r} must be an array, not a {type(tensor).__name__}.")
        self._bound[name] = self._native.bind(name, shared)

    def enqueue(self) -> None:
        """Runs on the bound buffers; asynchronous on a GPU. Allocates nothing at shapes that have repeated."""
        self._native.enqueue()

    def synchronize(self) -> None:
        """Waits for every enqueued run."""
        self._native.synchronize()

    def warmup(self, shapes: Mapping[str, Sequence[int]] | Sequence[Sequence[int]]) -> None:
        """Prepares for these input shapes, so that the first `enqueue` with them is as quick as any other."""
        if not isinstance(shapes, Mapping):
            if len(shapes) != len(self._inputs):
                raise InvalidError(f"Expected a shape for each of {self._inputs}, but got {len(shapes)}.")
            shapes = dict(zip(self._inputs, shapes, strict=True))
        self._native.warmup(dict(shapes))

    def output_shape(self, name: str) -> tuple[int, ...]:
        """For the inputs now bound. A size that depends on the data is known after `enqueue`."""
        return self._native.output_shape(name)

    def timed_run(self) -> float:
        """Runs once and waits. Returns the milliseconds by the device's clock."""
        return self._native.timed_run()

    def profile(self) -> list[float]:
        """Runs once, a layer at a time. Returns the milliseconds of each of `Engine.layers`."""
        return self._native.profile()
