import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _native
from ._arrays import PLAIN_TYPES, Exchange, host_array, stream_address
from ._config import Config
from ._context import Context
from ._errors import InvalidError
from ._paths import native_path
from ._specs import TensorSpec, specs_of
from ._state import State, generate, native_state, whole_number


@dataclass(frozen=True)
class Layer:
    """One kernel launch of a run, and the model's nodes that it stands for."""

    name: str
    op: str
    device: str
    precision: str
    kernel: str
    source_nodes: tuple[str, ...]


@dataclass(frozen=True)
class Segment:
    """A run of layers on one device. `reason` says why the run is cut before it."""

    device: str
    first_layer: int
    layer_count: int
    reason: str


@dataclass(frozen=True)
class MemoryUse:
    """Bytes on the engine's device; activations and workspace are for each context, at the `opt` shapes."""

    weights: int
    activations: int
    workspace: int


@dataclass(frozen=True)
class LayerEffect:
    """`error` is the outputs' relative L2 error when this layer alone is narrow."""

    name: str
    precision: str
    error: float


@dataclass(frozen=True)
class PrecisionReport:
    """What a build measured against FP32: `errors` by output and, under `tolerance`, the effect of each layer."""

    method: str
    metric: str
    samples: int
    held_out: bool
    errors: dict[str, float]
    layers: list[LayerEffect]


class Engine:
    """A compiled model, made by `build` or `load`. Every method is safe to call from many threads."""

    def __init__(self, native: _native.Engine) -> None:
        self._native = native
        self._output_names = [row[0] for row in native.outputs()]
        kept = set(native.state_pairs().values())
        self._outputs_beside_state = [name for name in self._output_names if name not in kept]

    def run(
        self, inputs: Mapping[str, Any] | Sequence[Any], *, stream: Any = None, state: State | None = None
    ) -> dict[str, Any]:
        """Runs on arrays given by name or in the model's order. The results, in the model's order, are the caller's.

        NumPy in, NumPy out; PyTorch in, PyTorch out. A GPU tensor is used in place, in `stream` or else its
        framework's current one, and the results stay on the GPU. The two streams wait for each other as need be.
        With `state`, its inputs are not asked for and its outputs are not given.
        """
        if isinstance(inputs, list | tuple):
            names, arrays = None, list(inputs)
        elif isinstance(inputs, dict | Mapping):
            names, arrays = list(inputs), list(inputs.values())
        else:
            raise InvalidError(f"inputs must be a mapping by name or a list of arrays, not a {type(inputs).__name__}.")
        exchange = Exchange(None if stream is None else stream_address(stream))
        for index, array in enumerate(arrays):
            if not (type(array) is np.ndarray and array.dtype in PLAIN_TYPES and array.flags.aligned):
                arrays[index] = exchange.take(array, names[index] if names else f"input {index}")
        kept = None if state is None else native_state(state)
        if exchange.gpu:
            results = exchange.run_on_gpu(self._native, names, arrays, kept)
        else:
            results = self._native.run(names, arrays, exchange.stream, exchange.wrapper, kept)
        outputs = self._output_names if state is None else self._outputs_beside_state
        return dict(zip(outputs, map(exchange.unwrap, results)))  # noqa: B905 (a keyword slows zip down)

    def context(self, stream: Any = None, *, state: State | None = None) -> Context:
        """For one thread's hot loop on its own buffers. `stream` is an address, or a PyTorch or CuPy stream."""
        kept = {} if state is None else self.state_pairs
        inputs = [row[0] for row in self._native.inputs() if row[0] not in kept]
        return Context(self._native, stream_address(stream), native_state(state), inputs, self._output_names)

    def synchronize(self) -> None:
        """Waits for the GPU. Raises the fault of an asynchronous `run`, or of a CUDA graph that captured one."""
        self._native.synchronize()

    def state(self, max_length: int | None = None) -> State:
        """One stream's state. It starts as zeros, or empty along an axis that grows, which `max_length` limits."""
        limit = None if max_length is None else whole_number(max_length, "max_length")
        return State(_native.new_state(self._native, limit))

    def generate(
        self,
        tokens: Any,
        *,
        max_new_tokens: int,
        temperature: float = 0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Sequence[int] | int | None = None,
        inputs: Mapping[str, Any] | None = None,
        state: State | None = None,
    ) -> Iterator[Any]:
        """Yields the token ids that follow a prompt, up to one of `stop`, which is left out. Greedy by default.

        For a list of prompts it yields a list a step, with None for those that have stopped. It fills masks and
        positions itself, and `inputs` gives the rest. `state` holds what came before, and takes in every token but
        the last that is made.
        """
        settings = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        return generate(self._native, tokens, settings | {"seed": seed, "stop": stop}, inputs or {}, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces `path` atomically."""
        self._native.save(native_path(path))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph as a strongly typed ONNX model: precision decisions become casts and Q/DQ nodes."""
        self._native.export_onnx(native_path(path))

    def serialize(self) -> bytes:
        """The bytes that `save` writes and `load` takes."""
        return self._native.serialize()

    def refit(self, weights: Mapping[str, Any] | str | os.PathLike[str], calibration: Any = None) -> None:
        """Puts new weights in: a model, parameter, .npz or .safetensors file, or arrays by their names in the source.

        All or nothing: a run in flight sees the old weights or the new. With `calibration`, which takes the forms that
        it does in a build, INT8 or FP8 ranges are measured and a `tolerance` is met again.
        """
        settings = (Config() if calibration is None else Config(calibration=calibration))._to_native()
        if isinstance(weights, Mapping):
            self._native.refit({name: host_array(array, name) for name, array in weights.items()}, settings)
        elif isinstance(weights, str | os.PathLike):
            self._native.refit(native_path(weights), settings)
        else:
            raise InvalidError(f"weights must be a path or a mapping by name, not a {type(weights).__name__}.")

    def finish_calibration(self) -> None:
        """Under `calibration="live"`, switches to INT8 or FP8 with what has been observed so far."""
        self._native.finish_calibration()

    def summary(self) -> str:
        """The table that `kiln inspect` prints."""
        return self._native.summary()

    @property
    def inputs(self) -> list[TensorSpec]:
        """In the model's order."""
        return specs_of(self._native.inputs())

    @property
    def outputs(self) -> list[TensorSpec]:
        """In the model's order."""
        return specs_of(self._native.outputs())

    @property
    def state_pairs(self) -> dict[str, str]:
        """The inputs that a state feeds, each with the output that they come from."""
        return self._native.state_pairs()

    @property
    def weights(self) -> list[TensorSpec]:
        """The weights that `refit` takes."""
        return specs_of(self._native.weights())

    @property
    def metadata(self) -> dict[str, str]:
        """The model's own key-value pairs, such as a detector's class names."""
        return self._native.metadata()

    @property
    def calibrating(self) -> bool:
        """Under `calibration="live"`, whether the engine still answers in FP32 and observes its inputs."""
        return self._native.calibrating()

    @property
    def precision_report(self) -> PrecisionReport | None:
        """What the build measured against FP32, if it had data."""
        method, metric, samples, held_out, errors, layers = self._native.precision_report()
        if not (method or errors):
            return None
        return PrecisionReport(method, metric, samples, held_out, errors, [LayerEffect(*row) for row in layers])

    @property
    def layers(self) -> list[Layer]:
        """What really runs, in order."""
        return [Layer(*row) for row in self._native.layers()]

    @property
    def segments(self) -> list[Segment]:
        """Most models are one segment; a change of device, or a size known only at run time, starts another."""
        return [Segment(*row) for row in self._native.segments()]

    @property
    def memory_use(self) -> MemoryUse:
        """What the engine needs on its device."""
        return MemoryUse(*self._native.memory_use())

    @property
    def device(self) -> str:
        """One of "cpu", "cuda:N" and "reference"."""
        return self._native.device()

    @property
    def replanned(self) -> bool:
        """Whether loading had to choose kernels again."""
        return self._native.replanned()

    @property
    def max_batch_size(self) -> int | None:
        """The build's `max_batch_size`, if it had one. `inputs` has every range."""
        return self._native.max_batch_size() or None

    @property
    def batching_problem(self) -> str | None:
        """None if the rows of a batch provably do not affect each other, so that requests may be joined or split."""
        return self._native.batching_problem() or None

    @property
    def config(self) -> Config:
        """The settings of the build, without its data."""
        return Config._of(self._native.config())

    def __repr__(self) -> str:
        inputs = ", ".join(row[0] for row in self._native.inputs())
        text = f"<tensorkiln.Engine on {self.device}: ({inputs}) -> ({', '.join(self._output_names)})>"
        return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
