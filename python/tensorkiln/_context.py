import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from . import _native
from ._arrays import current_stream, gpu_capsule, host_array, is_torch, on_gpu
from ._errors import InvalidError

Result = TypeVar("Result")


def placement(tensor: Any) -> object:
    """Changes when a tensor's elements move, or are read in another way. None if that cannot be told."""
    if isinstance(tensor, np.ndarray):
        return tensor.__array_interface__
    if not is_torch(tensor):
        return None
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes()


def torch_buffer(tensor: Any, name: str) -> Any:
    if tensor.is_neg():
        raise InvalidError(f"The buffer for {name!r} is a negated view; bind its resolve_neg().")
    if tensor.is_contiguous() and tensor.numel():
        end = (tensor.storage_offset() + tensor.numel()) * tensor.element_size()
        if end > tensor.untyped_storage().nbytes():
            raise InvalidError(f"The storage of the buffer for {name!r} has been freed or shrunk.")
    return sys.modules["torch"].utils.dlpack.to_dlpack(tensor.detach())


class Context:
    """One thread's way to run an engine on buffers that the caller owns. Made by `Engine.context`."""

    def __init__(
        self,
        engine: _native.Engine,
        stream: int | None,
        state: _native.State | None,
        inputs: list[str],
        outputs: list[str],
    ) -> None:
        self._engine, self._native, self._stream = engine, engine.context(stream, state), stream
        self._inputs, self._names, self._outputs = inputs, {*inputs, *outputs}, set(outputs) - set(inputs)
        self._bound: dict[str, object] = {}
        # The bound tensors, each with its last placement if that can be told.
        self._watched: dict[str, tuple[Any, object]] = {}

    def bind(self, name: str, tensor: Any) -> None:
        """Names the row-major buffer, in the tensor's own type, of an input or output, and keeps it alive.

        An output's buffer may be larger than its result. An output that is not bound is not delivered. A tensor
        whose storage moves is followed.
        """
        if name not in self._names and f"{name}:0" in self._names:
            name += ":0"
        shared = tensor
        if isinstance(tensor, np.ndarray):
            shared = host_array(tensor, name)
            if tensor.size and not np.may_share_memory(tensor, shared[0] if type(shared) is tuple else shared):
                raise InvalidError(f"The buffer for {name!r} must be aligned, and in this machine's byte order.")
            if name in self._outputs and not tensor.flags.writeable:
                raise InvalidError(f"The buffer for output {name!r} is read-only.")
        elif is_torch(tensor):
            shared = torch_buffer(tensor, name)
        elif on_gpu(tensor):
            shared = gpu_capsule(tensor, self._stream)
        elif not hasattr(tensor, "__dlpack__"):
            raise InvalidError(f"The buffer for {name!r} must be an array, not a {type(tensor).__name__}.")
        self._bound[name] = self._native.bind(name, shared, name in self._outputs)
        self._watched[name] = tensor, placement(tensor)

    def _follow_buffers(self) -> None:
        for name, (tensor, place) in list(self._watched.items()):
            if place is None or placement(tensor) != place:
                self.bind(name, tensor)

    def _run(self, work: Callable[[], Result]) -> Result:
        """Behind whatever PyTorch has enqueued in its current stream, if it owns a buffer on the GPU."""
        self._follow_buffers()
        tensor = next((t for t, _ in self._watched.values() if is_torch(t) and t.is_cuda), None)
        current = None if tensor is None else current_stream(tensor)
        if self._stream is None:
            # The context's own stream keeps in order with the default one.
            self._native.set_stream(current or None)
        elif current is not None and current != self._stream:
            self._engine.mark(current)(self._stream)
            if sys.modules["torch"].cuda.is_current_stream_capturing():
                result = work()
                self._engine.mark(self._stream)(current)  # A capture must end in the stream where it began.
                return result
        return work()

    def enqueue(self) -> None:
        """Runs on the bound buffers; asynchronous on a GPU. Allocates nothing at shapes that have repeated."""
        self._run(self._native.enqueue)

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
        self._follow_buffers()
        return self._native.output_shape(name)

    def timed_run(self) -> float:
        """Runs once and waits. Returns the milliseconds by the device's clock."""
        return self._run(self._native.timed_run)

    def profile(self) -> list[float]:
        """Runs once, a layer at a time. Returns the milliseconds of each of `Engine.layers`."""
        return self._run(self._native.profile)
