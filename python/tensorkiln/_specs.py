from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ._arrays import numpy_dtype

Bounds = tuple[int | None, ...]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dynamic dimension is a string; `min`, `opt` and `max` have None where nothing is known."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]
    format: str | None = None
    min: Bounds = field(default=(), compare=False)
    opt: Bounds = field(default=(), compare=False)
    max: Bounds = field(default=(), compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", numpy_dtype(self.dtype))
        object.__setattr__(self, "shape", tuple(self.shape))


def specs_of(rows: Sequence[tuple[Any, ...]]) -> list[TensorSpec]:
    return [
        TensorSpec(name, dtype, shape, layout or None, *(tuple(None if n < 0 else n for n in b) for b in bounds))
        for name, dtype, shape, layout, *bounds in rows
    ]


def ones_like(specs: list[TensorSpec]) -> list[Any]:
    """Arrays for a trial run, with 8 for each dynamic size."""
    return [np.ones([8 if isinstance(size, str) else size for size in spec.shape], spec.dtype) for spec in specs]
