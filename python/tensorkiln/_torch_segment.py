"""A run of ATen nodes that an engine answers for."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._build import build
from ._config import Config
from ._engine import Engine
from ._errors import Error, InvalidError
from ._reporting import logger
from ._torch_export import add_guards, export_exactly, saved
from ._torch_indices import IndexChecker
from ._torch_weights import WeightWatch

MAX_VARIANTS = 8


def memory_order(example: Any) -> list[int] | None:
    """The axes from outermost to innermost, if PyTorch's own result would not be row-major."""
    if not isinstance(example, torch.Tensor):
        return None
    strides = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in example.stride()]
    moving = [axis for axis, size in enumerate(example.shape) if strides[axis] and str(size) != "1"]
    ordered = sorted(moving, key=lambda axis: -strides[axis])
    return None if ordered == moving else [axis for axis in range(example.dim()) if axis not in moving] + ordered


@dataclass
class Variant:
    """An engine, and the values and sizes that exporting fixed in it."""

    engine: Engine
    scalars: list[Any]
    sizes: list[tuple[int, int, int]]  # Argument, axis, size.
    watch: WeightWatch | None


class Segment(torch.nn.Module):
    """Built at its first call, when there are real tensors to export with."""

    def __init__(self, module: Any, weights: Sequence[int], config: Config, frozen_weights: bool) -> None:
        super().__init__()
        self.module, self._weights, self._config, self._frozen = module, weights, config, frozen_weights
        self._variants: list[Variant] = []
        self._lock = threading.Lock()
        self._checks_indices = False  # Then an engine's last output says whether one was out of range.
        self._examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        tensors = [index for index, example in enumerate(self._examples) if isinstance(example, torch.Tensor)]
        self._inputs = [index for index in tensors if index not in weights]
        self._open = {
            index: [axis for axis, size in enumerate(self._examples[index].shape) if isinstance(size, torch.SymInt)]
            for index in self._inputs
        }
        axes = {str(self._examples[i].shape[axis]): (i, axis) for i in self._inputs for axis in self._open[i]}
        others = [index for index in range(len(self._examples)) if index not in tensors]
        # PyTorch passes sizes as arguments of their own; an engine reads them off its inputs.
        self._derived = {index: axes[text] for index in others if (text := str(self._examples[index])) in axes}
        self._scalars = [index for index in others if index not in self._derived]

        results = module.graph.output_node().args[0]
        self._single = not isinstance(results, list | tuple)
        values = [node.meta["val"] for node in ([results] if self._single else results)]
        self._results = [(isinstance(value, torch.Tensor), memory_order(value)) for value in values]

    def forward(self, *arguments: Any) -> Any:
        inputs = [arguments[index] for index in self._inputs]
        is_captured = inputs[0].is_cuda and torch.cuda.is_current_stream_capturing()
        # A replay runs no Python, so it would miss a change of weights.
        if is_captured and self._weights and not self._frozen:
            return self.module(*arguments)
        with self._lock:
            variant = self.prepare(arguments)
        if variant is None:
            return self.module(*arguments)
        try:
            outputs = list(variant.engine.run(inputs).values())
        except Error as error:
            # PyTorch either raises its own error, or has an answer.
            answer = self.module(*arguments)
            logger.warning("PyTorch ran a subgraph that its engine refused: %s", error)
            return answer
        if self._checks_indices:
            has_bad_index = outputs.pop()
            if is_captured:
                torch._assert_async(~has_bad_index, "index out of range")
            elif has_bad_index:
                if has_bad_index.is_cuda:  # PyTorch's own check would end the CUDA context.
                    raise IndexError("index out of range")
                return self.module(*arguments)
        results = []
        for result, (is_tensor, order) in zip(outputs, self._results, strict=True):
            if order:
                result = result.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
            results.append(result if is_tensor else result.item())
        return results[0] if self._single else tuple(results)

    def prepare(self, arguments: Sequence[Any]) -> Variant | None:
        """An engine for these arguments that holds their weights, unless there are too many already."""
        scalars = [arguments[index] for index in self._scalars]
        for variant in self._variants:
            if variant.scalars == scalars and all(arguments[i].shape[axis] == n for i, axis, n in variant.sizes):
                if self._refit(variant, arguments):
                    return variant
                self._variants.remove(variant)
                break
        if len(self._variants) == MAX_VARIANTS:
            return None
        self._variants.append(self._build(arguments))
        if len(self._variants) == MAX_VARIANTS:
            logger.warning("A subgraph needs an engine for each size. After these %d, PyTorch runs it.", MAX_VARIANTS)
        return self._variants[-1]

    def _refit(self, variant: Variant, arguments: Sequence[Any]) -> bool:
        changed = variant.watch.changed(arguments) if variant.watch else None
        if not changed:
            return True
        weights = {f"weight{index}": arguments[index] for index in self._weights}
        known = {spec.name for spec in variant.engine.weights}
        # A refit would keep the INT8 ranges that were measured under the old weights.
        if self._config.calibration is not None or any(f"weight{index}" not in known for index in changed):
            return False
        try:
            variant.engine.refit({name: tensor for name, tensor in weights.items() if name in known})
        except InvalidError as error:
            logger.info("Building again, as the engine cannot be refitted: %s", error)
            return False
        logger.info("Refitted an engine, as %d weight(s) changed.", len(changed))
        variant.watch = self._watch(arguments)
        return True

    def _watch(self, arguments: Sequence[Any]) -> WeightWatch | None:
        return None if self._frozen else WeightWatch({index: arguments[index] for index in self._weights})

    def _build(self, arguments: Sequence[Any]) -> Variant:
        if not self._inputs:
            raise InvalidError("It depends on no input.")
        segment = self

        class Exportable(torch.nn.Module):
            def forward(self, inputs: list[Any]) -> Any:
                values = list(arguments)
                for index, tensor in zip(segment._inputs, inputs, strict=True):
                    values[index] = tensor
                for index in segment._weights:
                    values[index] = getattr(self, f"weight{index}")
                for index, (source, axis) in segment._derived.items():
                    values[index] = values[source].shape[axis]
                checker = IndexChecker(segment.module)
                results = checker.run(*values)
                segment._checks_indices = bool(checker.faults)
                return (results, functools.reduce(torch.logical_or, checker.faults)) if checker.faults else results

        exportable = Exportable()
        for index in self._weights:
            exportable.register_buffer(f"weight{index}", arguments[index].detach())
        inputs = [arguments[index].detach().clone() for index in self._inputs]
        dynamic = [dict.fromkeys(self._open[index], torch.export.Dim.AUTO) for index in self._inputs]
        config = self._config if self._config.device else self._config.replace(device=str(inputs[0].device))
        program, conditions = export_exactly(exportable, (inputs,), (dynamic,))
        add_guards(program, conditions)
        with saved(program) as path:
            engine = build(path, config)
        if (len(engine.inputs), len(engine.outputs)) != (len(inputs), len(self._results) + self._checks_indices):
            raise InvalidError("Exporting changed its inputs or outputs.")
        logger.info("Built an engine of %d layers on %s.", len(engine.layers), engine.device)
        sizes = [
            (index, axis, size)
            for index, spec in zip(self._inputs, engine.inputs, strict=True)
            for axis in self._open[index]
            if isinstance(size := spec.shape[axis], int)
        ]
        return Variant(engine, [arguments[index] for index in self._scalars], sizes, self._watch(arguments))
