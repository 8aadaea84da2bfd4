"""Engines on a Ray cluster: a predictor for Ray Data and a deployment for Ray Serve. Needs `tensorkiln[ray]`."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

from ._arrays import exact_array
from ._build import load
from ._engine import Engine
from ._errors import Error, InvalidError
from ._reporting import logger

__all__ = ["Predictor", "deployment"]

Columns = dict[str, NDArray[Any]]
EngineSource = Engine | bytes | str | os.PathLike[str]


def granted_settings() -> dict[str, Any]:
    """The threads and the device that Ray gave this worker. Ray shows a worker only its own GPUs."""
    if not ray.is_initialized() or ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return {}
    granted = ray.get_runtime_context().get_assigned_resources()
    return {"threads": max(1, int(granted.get("CPU", 1)))} | ({"device": "cuda"} if granted.get("GPU") else {})


def count_rows(columns: Mapping[str, NDArray[Any]]) -> int:
    counts = {len(column) if column.ndim else None for column in columns.values()}
    if len(counts) != 1 or (rows := counts.pop()) is None:
        raise InvalidError("Every input must have the same number of rows.")
    return rows


class Predictor:
    """For `Dataset.map_batches`: each worker loads the engine once, and adds its outputs to each batch as columns.

    `engine` is a path that every worker can read, an engine, or its bytes. With `keep_inputs`, the input columns stay
    in the result, as the other columns always do. `prefix` goes before the names of the new columns, none of which may
    replace another. Other keywords are settings of `load`.
    """

    def __init__(self, engine: EngineSource, *, keep_inputs: bool = False, prefix: str = "", **settings: Any) -> None:
        source = engine.serialize() if isinstance(engine, Engine) else engine
        self.engine = load(source, **(granted_settings() | settings))
        self._inputs, self._keep_inputs = [spec.name for spec in self.engine.inputs], keep_inputs
        limits = [spec.max[0] for spec in self.engine.inputs if spec.max and spec.max[0]]
        self._max_rows, self._prefix = min(limits, default=None), prefix
        # An engine that takes one row at a time has none to mix.
        self._batching_problem = (
            None if all(spec.max and spec.max[0] == 1 for spec in self.engine.inputs) else self.engine.batching_problem
        )
        if self._batching_problem:
            logger.warning("Requests are not joined, and batches are not split: %s.", self._batching_problem)

    def __call__(self, batch: Mapping[str, Any]) -> Columns:
        kept = {name: column for name, column in batch.items() if self._keep_inputs or name not in self._inputs}
        outputs = {self._prefix + name: column for name, column in self._run(self._feeds(batch)).items()}
        if taken := [name for name in outputs if name in batch]:
            raise InvalidError(
                f"The output {taken[0]!r} would replace a column. Give Predictor a prefix, such as 'out_'."
            )
        return kept | outputs

    def _feeds(self, batch: Mapping[str, Any]) -> Columns:
        if missing := [name for name in self._inputs if name not in batch]:
            raise InvalidError(f"There is no column for input {missing[0]!r}, only {list(batch)}.")
        try:
            columns = {name: exact_array(batch[name]) for name in self._inputs}
            return {name: np.stack(list(c)) if c.dtype == object else c for name, c in columns.items()}
        except (TypeError, ValueError) as error:
            raise InvalidError(f"The rows of an input must be arrays of one shape: {error}") from None

    def _run(self, feeds: Columns) -> Columns:
        """In as many parts as the engine's largest batch demands."""
        rows = count_rows(feeds)
        step = self._max_rows or max(rows, 1)
        if rows > step and self._batching_problem:
            raise InvalidError(
                f"The engine takes {step} rows, and {rows} cannot be run in parts: {self._batching_problem}. "
                f"Use a batch_size of at most {step}, or build the engine for larger batches."
            )
        starts = range(0, max(rows, 1), step)
        parts = [self.engine.run({name: column[at : at + step] for name, column in feeds.items()}) for at in starts]
        outputs = {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}
        if wrong := [name for name, column in outputs.items() if len(column) != rows]:
            raise InvalidError(f"Output {wrong[0]!r} does not have a row for each row of the inputs.")
        return outputs

    def _answer(self, requests: Sequence[Columns]) -> list[Columns | Error]:
        """Runs requests of one type and row shape together, if rows are independent. One that fails does so alone."""
        groups: dict[object, list[int]] = defaultdict(list)
        for index, feeds in enumerate(requests):
            kind = tuple((column.dtype, column.shape[1:]) for column in feeds.values())
            groups[index if self._batching_problem else kind].append(index)
        answers: dict[int, Columns | Error] = {}
        for group in groups.values():
            try:
                joined = self._run({name: np.concatenate([requests[i][name] for i in group]) for name in self._inputs})
            except Error as error:
                answers |= {i: error if len(group) == 1 else self._answer([requests[i]])[0] for i in group}
                continue
            ends = np.cumsum([count_rows(requests[index]) for index in group])[:-1]
            parts = {name: np.split(column, ends) for name, column in joined.items()}
            answers |= {index: {name: parts[name][at] for name in parts} for at, index in enumerate(group)}
        return [answers[index] for index in range(len(requests))]


def deployment(
    engine: EngineSource,
    *,
    max_batch_size: int = 32,
    batch_wait_timeout_s: float = 0.002,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """An application for `serve.run` that joins up to `max_batch_size` waiting requests into one run.

    A request maps input names to arrays with a batch dimension: `handle.remote(inputs)`, or a JSON object over HTTP.
    `settings` are those of `load`; other keywords are those of `serve.deployment`, such as `num_replicas`.
    """
    from ray import serve
    from starlette.responses import JSONResponse

    class TensorkilnEngine:
        def __init__(self, source: EngineSource) -> None:
            self._predictor = Predictor(source, **(settings or {}))

        @serve.batch(max_batch_size=max_batch_size, batch_wait_timeout_s=batch_wait_timeout_s)
        async def _run_together(self, requests: list[Columns]) -> list[Columns | Error]:
            return await asyncio.to_thread(self._predictor._answer, requests)

        async def _run(self, request: Any) -> Columns:
            if not isinstance(request, Mapping):
                raise InvalidError("A request must map the names of inputs to arrays.")
            feeds = self._predictor._feeds(request)
            if unknown := [name for name in request if name not in feeds]:
                raise InvalidError(f"There is no input {unknown[0]!r}, only {list(feeds)}.")
            count_rows(feeds)
            answer: Columns | Error = await self._run_together(feeds)
            if isinstance(answer, Error):
                raise answer
            return answer

        async def __call__(self, request: Any) -> Any:
            if not hasattr(request, "json"):
                return await self._run(request)
            try:
                answer = await self._run(await request.json())
            except ValueError as error:
                return JSONResponse({"error": str(error)}, status_code=400)
            return {name: column.tolist() for name, column in answer.items()}

    options.setdefault("max_ongoing_requests", 2 * max_batch_size)
    source = engine.serialize() if isinstance(engine, Engine) else engine
    return serve.deployment(**options)(TensorkilnEngine).bind(source)
