from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import index
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import host_array, is_torch, numpy_dtype, to_numpy
from ._errors import InvalidError

Shape = Sequence[int | str | None]


def sizes_of(shape: Shape | None, role: str) -> tuple[int, ...] | None:
    if shape is None:
        return None
    try:
        if isinstance(shape, str):
            raise TypeError
        return tuple(-1 if size is None or isinstance(size, str) else index(size) for size in shape)
    except TypeError:
        raise InvalidError(f"An Input's {role} must be a sequence of whole numbers, not {shape!r}.") from None


@dataclass(init=False, eq=False)
class Input:
    """What the caller will feed to one input. Unnamed inputs go by position.

    `shape` fixes the sizes, with -1 or None for an open one. `min` and `max` bound them, and `opt` (by default midway)
    is what to tune for. `samples` are real arrays whose shapes steer tuning, and reject nothing. `dtype` and `format`
    ("nchw" or "nhwc") say what the caller will pass; the engine converts. `value_range` bounds generated values.
    """

    name: str | None
    shape: tuple[int, ...] | None
    min: tuple[int, ...] | None
    opt: tuple[int, ...] | None
    max: tuple[int, ...] | None
    samples: tuple[NDArray[Any], ...] = field(repr=False)
    dtype: np.dtype[Any] | None
    format: str | None
    value_range: tuple[float, float] | None

    def __init__(
        self,
        name: str | None = None,
        *,
        shape: Shape | None = None,
        min: Shape | None = None,
        opt: Shape | None = None,
        max: Shape | None = None,
        samples: Iterable[Any] | None = None,
        dtype: Any = None,
        format: str | None = None,
        value_range: Sequence[float] | None = None,
    ) -> None:
        self.name, self.format = name, format.lower() if isinstance(format, str) else format
        self.shape, self.min = sizes_of(shape, "shape"), sizes_of(min, "min")
        self.opt, self.max = sizes_of(opt, "opt"), sizes_of(max, "max")
        if isinstance(samples, np.ndarray) or is_torch(samples):
            samples = [samples]
        self.samples = tuple(np.asarray(s.detach().cpu() if is_torch(s) else s) for s in samples or ())
        self.dtype = None if dtype is None else numpy_dtype(dtype)
        try:
            low, high = (0, 0) if value_range is None else value_range
            self.value_range = None if value_range is None else (float(low), float(high))
        except (TypeError, ValueError):
            raise InvalidError(f"An Input's value_range must be two numbers, not {value_range!r}.") from None

    def generate(self, seed: int = 0) -> list[NDArray[Any]]:
        """Random arrays in `value_range`, of the min, opt and max shapes."""
        return [to_numpy(array) for array in _native.generate(self, seed)]

    @property
    def _native_samples(self) -> list[Any]:
        return [host_array(sample, "samples") for sample in self.samples]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Input):
            return NotImplemented
        return (
            repr(self) == repr(other)
            and len(self.samples) == len(other.samples)
            and all(map(np.array_equal, self.samples, other.samples))
        )
