"""A run of ATen nodes that an engine answers for."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ._build import build
from ._config import Config
from ._engine import Engine
from ._errors import InvalidError
from ._reporting import logger
from ._torch_export import exported
from ._torch_weights import Weight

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
    weights: dict[int, Weight]


class Segment(torch.nn.Module):
    """Built at its first call, when there are real tensors to export with."""

    def __init__(self, module: Any, weights: Sequence[int], config: Config, frozen_weights: bool) -> None:
        super().__init__()
        self.module, self._weights, self._config, self._frozen = module, weights, config, frozen_weights
        self._variants: list[Variant] = []
        self._lock = threading.Lock()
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
        with self._lock:
            variant = self.prepare(arguments)
        if variant is None:
            return self.module(*arguments)
        results = []
        outputs = variant.engine.run([arguments[index] for index in self._inputs]).values()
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
                if self._frozen or self._refit(variant, arguments):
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
        changed = [index for index, weight in variant.weights.items() if weight.differs_from(arguments[index])]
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
        variant.weights.update({index: Weight(arguments[index]) for index in changed})
        return True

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
                return segment.module(*values)

        exportable = Exportable()
        for index in self._weights:
            exportable.register_buffer(f"weight{index}", arguments[index].detach())
        inputs = [arguments[index].detach().clone() for index in self._inputs]
        dynamic = [dict.fromkeys(self._open[index], torch.export.Dim.AUTO) for index in self._inputs]
        config = self._config if self._config.device else self._config.replace(device=str(inputs[0].device))
        with exported(exportable, (inputs,), (dynamic,)) as path:
            engine = build(path, config)
        if (len(engine.inputs), len(engine.outputs)) != (len(inputs), len(self._results)):
            raise InvalidError("Exporting changed its inputs or outputs.")
        logger.info("Built an engine of %d layers on %s.", len(engine.layers), engine.device)
        sizes = [
            (index, axis, size)
            for index, spec in zip(self._inputs, engine.inputs, strict=True)
            for axis in self._open[index]
            if isinstance(size := spec.shape[axis], int)
        ]
        weights = {} if self._frozen else {index: Weight(arguments[index]) for index in self._weights}
        return Variant(engine, [arguments[index] for index in self._scalars], sizes, weights)
