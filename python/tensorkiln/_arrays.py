"""Arrays of any framework on their way into the native module, and results on their way back."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import Error, InvalidError

PLAIN_TYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")
# NumPy knows these only through the ml_dtypes package; they cross into the library as bits and a name.
EXTENDED_TYPES = frozenset(
    {"bfloat16", "int4", "uint4", "float4_e2m1fn"}
    | {f"float8_{kind}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")}
)
DLPACK_GPU_TYPES = (2, 13)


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


def host_array(value: Any, name: object) -> Any:
    """`value` in a form that the native module takes, copied only if it must be."""
    if is_torch(value):
        return sys.modules["torch"].utils.dlpack.to_dlpack(value.detach().cpu())
    if not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        return value
    try:
        array = np.asarray(value)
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
    """Has the owner of a GPU tensor make it ready for `stream`. DLPack calls the default stream 1."""
    return value.__dlpack__(stream=stream or 1)


class Exchange:
    """One run's foreign arrays. The first on a GPU, or else the first, decides the stream and the results' type."""

    __slots__ = ("gpu", "stream", "unwrap", "wrapper")

    def __init__(self, stream: int | None) -> None:
        self.stream, self.gpu, self.wrapper = stream, False, Wrapper.NUMPY
        self.unwrap: Callable[[Any], Any] = to_numpy

    def take(self, value: Any, name: object) -> Any:
        if is_torch(value):
            return self._take_torch(value)
        if not on_gpu(value):
            return host_array(value, name)
        if not self.gpu:
            package = sys.modules.get(type(value).__module__.partition(".")[0])
            if self.stream is None:
                is_cupy = package is not None and package is sys.modules.get("cupy")
                self.stream = sys.modules["cupy"].cuda.get_current_stream().ptr if is_cupy else 0
            namespace = value.__array_namespace__() if hasattr(value, "__array_namespace__") else package
            self.gpu, self.wrapper = True, Wrapper.DLPACK_OBJECT
            self.unwrap = getattr(namespace, "from_dlpack", lambda result: result)
        return gpu_capsule(value, self.stream)

    def _take_torch(self, tensor: Any) -> Any:
        # Capsules and the raw stream cost a few microseconds; the public protocol costs tens.
        torch = sys.modules["torch"]
        if not self.gpu:
            self.gpu, self.wrapper, self.unwrap = tensor.is_cuda, Wrapper.CAPSULE, torch.utils.dlpack.from_dlpack
            if self.gpu and self.stream is None:
                self.stream = torch._C._cuda_getCurrentRawStream(tensor.get_device())
        return torch.utils.dlpack.to_dlpack(tensor.detach() if tensor.requires_grad else tensor)
