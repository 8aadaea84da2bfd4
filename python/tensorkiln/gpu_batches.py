"""For a server whose requests are already on the GPU, and which has no array library there."""

from collections.abc import Sequence
from typing import Any

from . import _native
from ._engine import Engine
from ._errors import InvalidError

__all__ = ["GpuBatches"]


class GpuBatches:
    """Joins requests along their first axis on the engine's GPU, runs them as one, and splits the results."""

    def __init__(self, engine: Engine) -> None:
        kind, _, number = engine.device.partition(":")
        if kind != "cuda":
            raise InvalidError(f"The engine is on {engine.device}, not on a GPU.")
        self._engine, self._memory = engine, _native.GpuMemory(int(number))
        self._names = [spec.name for spec in engine.outputs]

    def run(self, inputs: Sequence[Sequence[Any]], least_rank: int = 0) -> dict[str, list[Any]]:
        """Takes, for each of the engine's inputs, every request's DLPack capsule: row-major, on the GPU or the host.

        Gives, for each output, every request's capsule, complete and on the GPU. Trailing axes of size 1 are dropped
        from an input that has too many, and added to a result of less than `least_rank`.
        """
        results = self._memory.run_joined(self._engine._native, inputs, least_rank)
        return dict(zip(self._names, results, strict=True))
