"""The caller's batches, calibrators and metrics, in the forms that the native module takes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ._arrays import gpu_capsule, host_array, is_torch, on_gpu, to_numpy
from ._errors import InvalidError

NamedArrays = list[tuple[str, Any]]


def is_array(value: object) -> bool:
    return hasattr(value, "__array__") or hasattr(value, "__dlpack__")


def named_arrays(batch: Any) -> NamedArrays:
    """A batch is a mapping by name, a sequence of arrays in the model's order, or the one input's array."""
    if isinstance(batch, Mapping):
        return [(name, host_array(value, name)) for name, value in batch.items()]
    arrays = batch if isinstance(batch, list | tuple) and all(map(is_array, batch)) else [batch]
    return [("", host_array(array, "a batch")) for array in arrays]


def stream_opener(batches: Any, setting: str) -> Callable[[], Callable[[], NamedArrays | None]]:
    """`batches` is an iterable, a function that returns one, or a single batch that holds all the data."""
    if not isinstance(batches, Iterable) and not callable(batches) and not hasattr(batches, "__getitem__"):
        raise InvalidError(f"{setting} must be a path or an iterable of batches, not a {type(batches).__name__}.")

    def start() -> Callable[[], NamedArrays | None]:
        source = batches() if callable(batches) and not isinstance(batches, Iterable) else batches
        stream = map(named_arrays, [source] if is_array(source) or isinstance(source, Mapping) else source)
        return lambda: next(stream, None)

    return start


def metric_function(metric: Callable[[Any, Any], Any]) -> Callable[[Any, Any], float]:
    return lambda expected, actual: float(metric(to_numpy(expected), to_numpy(actual)))


class CalibratorAdapter:
    """Wraps an object with TensorRT's four calibrator methods, of which the two for the cache are optional."""

    def __init__(self, calibrator: Any) -> None:
        if not (hasattr(calibrator, "get_batch") and hasattr(calibrator, "get_batch_size")):
            raise InvalidError(
                "calibrator must be the name of a method, or an object with get_batch_size() and get_batch(names)."
            )
        self._calibrator = calibrator

    def get_batch_size(self) -> int:
        return int(self._calibrator.get_batch_size())

    def get_batch(self, names: list[str]) -> list[Any] | None:
        batch = self._calibrator.get_batch(names)
        if isinstance(batch, Mapping):
            if missing := [name for name in names if name not in batch]:
                raise InvalidError(f"The calibrator's batch has no {missing[0]!r}.")
            batch = [batch[name] for name in names]
        items = [] if batch is None else batch if isinstance(batch, list | tuple) else [batch]
        return [self._address_or_array(item) for item in items] or None

    @staticmethod
    def _address_or_array(item: Any) -> Any:
        if isinstance(item, int | np.integer) or (hasattr(item, "__int__") and not is_array(item)):
            return int(item)
        return gpu_capsule(item, None) if on_gpu(item) and not is_torch(item) else host_array(item, "a batch")

    def read_calibration_cache(self) -> str | None:
        cache = getattr(self._calibrator, "read_calibration_cache", lambda: None)()
        if not cache:
            return None
        return cache if isinstance(cache, str) else bytes(cache).decode(errors="surrogateescape")

    def write_calibration_cache(self, cache: bytes) -> None:
        getattr(self._calibrator, "write_calibration_cache", lambda _: None)(cache)
