"""Arrays of any framework on their way into the native module, and results on their way back."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import Error, InvalidError

PLAIN_TYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")
# NumPy knows these only through the ml_dtypes package; they cross into the library as bits and a name.
EXTENDED_TYPES = frozenset(
    {"bfloat16", "int4", "uint4", "float4_e2m1fn"}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
)
DLPACK_GPU_TYPES = (2, 13)
DLPACK_DEFAULT_STREAM, DLPACK_NO_WAIT = 1, -1


class Wrapper:
    """The forms in which the native module can return a result."""

    NUMPY, CAPSULE, DLPACK_OBJECT = range(3)


def numpy_dtype(name: Any) -> np.dtype[Any]:
    if isinstance(name, str) and name in EXTENDED_TYPES:
        try:
            import ml_dtypes
        except ImportError:
            raise Error(f"NumPy has no {name} type of its own: pip install ml_dtypes") from None
        name = getattr(ml_dtypes, name)
    try:
        dtype: np.dtype[Any] = np.dtype(name)
    except TypeError:
        raise InvalidError(f"{name!r} is not an element type.") from None
    if dtype not in PLAIN_TYPES and dtype.name not in EXTENDED_TYPES:
        raise InvalidError(f"An engine cannot take elements of type {dtype}.")
    return dtype


def is_torch(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in DLPACK_GPU_TYPES


def exact_array(value: Any) -> NDArray[Any]:
    """NumPy would round a list of integers to floats, if some are beyond int64 and some are not."""
    array = np.asarray(value)
    if isinstance(value, list | tuple) and array.dtype == np.float64 and array.max(initial=0) >= 2**63:
        items = np.array(value, object)
        if all(isinstance(item, int) and item >= 0 for item in items.flat):
            return items.astype(np.uint64)
    return array


def host_array(value: Any, name: object) -> Any:
    """`value` in a form that the native module takes, copied only if it must be."""
    if is_torch(value):
        return sys.modules["torch"].utils.dlpack.to_dlpack(value.detach().cpu().resolve_neg())
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        return value
    try:
        array = exact_array(value)
    except (TypeError, ValueError) as error:
        raise InvalidError(f"{name!r} is not an array: {error}") from None
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype in PLAIN_TYPES:
        return array
    if array.dtype.name not in EXTENDED_TYPES:
        raise InvalidError(f"{name!r} must hold numbers, not elements of type {array.dtype}.")
    bits = array.astype(np.int8) if array.dtype.name == "int4" else array
    return bits.view(f"u{array.itemsize}"), array.dtype.name


def to_numpy(result: Any) -> NDArray[Any]:
    if type(result) is tuple:
        bits, name = result
        result = bits.view(np.int8).astype(numpy_dtype(name)) if name == "int4" else bits.view(numpy_dtype(name))
    array: NDArray[Any] = result
    return array


def stream_address(stream: Any) -> int | None:
    """The `cudaStream_t` of an address, or of a stream object of PyTorch, CuPy or cuda-python."""
    if stream is None or (isinstance(stream, int) and 0 <= stream < 1 << 64):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    raise InvalidError(f"{stream!r} is not a CUDA stream.")


def gpu_capsule(value: Any, stream: int | None) -> Any:
    """Has the owner of a GPU tensor make it ready for `stream`. Only DLPack 1 can say that it is read-only."""
    try:
        return value.__dlpack__(stream=stream or DLPACK_DEFAULT_STREAM, max_version=(1, 0))
    except TypeError:
        return value.__dlpack__(stream=stream or DLPACK_DEFAULT_STREAM)


def current_stream(value: Any) -> int:
    """The stream in which the framework of a GPU tensor now works, as far as it can be known."""
    if is_torch(value):
        # The raw stream costs well under a microsecond, and the public object several.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(value.get_device()))
    return int(sys.modules["cupy"].cuda.get_current_stream().ptr) if package_of(value) == "cupy" else 0


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


class GpuResult:
    """A result that any framework can take through DLPack, in any stream."""

    def __init__(self, array: Any, make_wait: Callable[[int], None]) -> None:
        self._array, self._make_wait = array, make_wait

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        if stream != DLPACK_NO_WAIT:
            self._make_wait(stream or DLPACK_DEFAULT_STREAM)
        return self._array.__dlpack__(**options)


class Exchange:
    """One run's foreign arrays. The first on a GPU, or else the first, decides the stream and the results' type."""

    __slots__ = ("gpu", "stream", "torch_stream", "unwrap", "wrapper")

    def __init__(self, stream: int | None) -> None:
        self.stream, self.gpu, self.wrapper = stream, False, Wrapper.NUMPY
        self.torch_stream: int | None = None
        self.unwrap: Callable[[Any], Any] = to_numpy

    def take(self, value: Any, name: object) -> Any:
        if is_torch(value):
            return self._take_torch(value)
        if not on_gpu(value):
            return host_array(value, name)
        if not self.gpu:
            if self.stream is None:
                self.stream = current_stream(value)
            package = sys.modules.get(package_of(value))
            namespace = value.__array_namespace__() if hasattr(value, "__array_namespace__") else package
            self.gpu, self.wrapper = True, Wrapper.DLPACK_OBJECT
            self.unwrap = getattr(namespace, "from_dlpack", lambda result: result)
        return gpu_capsule(value, self.stream)

    def _take_torch(self, tensor: Any) -> Any:
        # Capsules cost a few microseconds; the public protocol costs tens.
        dlpack = sys.modules["torch"].utils.dlpack
        if not self.gpu:
            self.gpu, self.wrapper, self.unwrap = tensor.is_cuda, Wrapper.CAPSULE, dlpack.from_dlpack
        if self.torch_stream is None and tensor.is_cuda:
            self.torch_stream = current_stream(tensor)
            if self.stream is None:
                self.stream = self.torch_stream
        tensor = tensor.detach() if tensor.requires_grad else tensor
        # DLPack would drop a negation that PyTorch has only noted.
        return dlpack.to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)

    def run_on_gpu(
        self, engine: _native.Engine, names: list[str] | None, arrays: list[Any], state: _native.State | None
    ) -> list[Any]:
        stream = self.stream or 0
        other = None if self.torch_stream == stream else self.torch_stream
        if other is not None:
            engine.mark(other)(stream)
        results = engine.run(names, arrays, stream, self.wrapper, state)
        if other is None and self.wrapper == Wrapper.CAPSULE:
            return results
        wait_for_run = engine.mark(stream)
        # PyTorch may reuse an input's memory, or read a result, in its own stream at any time.
        if other is not None:
            wait_for_run(other)
        return results if self.wrapper == Wrapper.CAPSULE else [GpuResult(array, wait_for_run) for array in results]
