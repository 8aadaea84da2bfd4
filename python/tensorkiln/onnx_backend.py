"""Tensorkiln as an `onnx.backend.base.Backend`, for ONNX's own tests and for tools that take one.

An engine needs some values while it is built, such as the axes that decide a rank. Where a model takes one as an
input, this adapter pins it through `constants`, and builds an engine for each value that it is given.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend import base

from ._build import build
from ._engine import Engine
from ._errors import Error, InvalidError

_NEEDS_CONSTANT = re.compile(r"pin input '(.*)' with `constants`")
_MOST_ENGINES = 16


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, model: onnx.ModelProto, settings: Mapping[str, Any]) -> None:
        self._model, self._settings = model.SerializeToString(), dict(settings)
        self._constants = dict(self._settings.pop("constants", None) or {})
        stored = {tensor.name for tensor in model.graph.initializer} | set(self._constants)
        self._inputs = [value.name for value in model.graph.input if value.name not in stored]
        self._outputs = self._settings.get("outputs") or [value.name for value in model.graph.output]
        self._pinned: list[str] = []
        self._engines: dict[tuple[Any, ...], Engine] = {}
        self._engine_for({})

    def _engine_for(self, feeds: Mapping[str, NDArray[Any]]) -> Engine | None:
        """None if the engine needs the value of an input that is not among `feeds`."""
        while all(name in feeds for name in self._pinned):
            pinned = {name: feeds[name] for name in self._pinned}
            key = tuple((value.shape, value.dtype.name, value.tobytes()) for value in pinned.values())
            try:
                if key not in self._engines:
                    if len(self._engines) >= _MOST_ENGINES:
                        self._engines.clear()
                    self._engines[key] = build(self._model, constants=self._constants | pinned, **self._settings)
                return self._engines[key]
            except InvalidError as error:
                needed = _NEEDS_CONSTANT.search(str(error))
                if not needed or needed[1] not in self._inputs or needed[1] in self._pinned:
                    raise
                self._pinned.append(needed[1])
        return None

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in the model's order. The results can be indexed by position or by name."""
        if not isinstance(inputs, Mapping):
            arrays = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(arrays) != len(self._inputs):
                raise InvalidError(f"The model takes {len(self._inputs)} inputs, not {len(arrays)}.")
            inputs = dict(zip(self._inputs, arrays, strict=True))
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        engine = self._engine_for(feeds)
        if engine is None:
            raise InvalidError(f"Input {next(name for name in self._pinned if name not in feeds)!r} is missing.")
        results = engine.run({name: value for name, value in feeds.items() if name not in self._pinned})
        make_tuple: Any = base.namedtupledict("Outputs", self._outputs)
        named: tuple[Any, ...] = make_tuple(*(results[name] for name in self._outputs))
        return named


class Backend(base.Backend):
    """`device` is ONNX's "CPU" or "CUDA[:N]", or "reference". Keyword arguments are the settings of `build`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **settings: Any) -> BackendRep:
        for tolerance in ("rtol", "atol"):  # ONNX's test runner passes these on.
            settings.pop(tolerance, None)
        return BackendRep(model, settings | {"device": device.lower()})

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **settings: Any,
    ) -> tuple[Any, ...]:
        helper = onnx.helper
        feeds = {name: np.asarray(value) for name, value in zip(filter(None, node.input), inputs, strict=True)}
        graph = helper.make_graph(
            [node],
            node.op_type,
            [
                helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
                for k, v in feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        opset = helper.make_opsetid("", settings.pop("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **settings).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [np.zeros(1, np.float32)], device)
        except Error:
            return False
        return True


prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
supports_device, is_compatible = Backend.supports_device, Backend.is_compatible
