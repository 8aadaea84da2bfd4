"""PyTorch refuses some indices that ONNX takes, such as a negative token, so an engine checks them as PyTorch does."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

ROWS = {"embedding"}
# These take (tensor, axis, index), and no negative index.
ALONG_AN_AXIS = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
# These take (tensor, an index or None for each axis), and count a negative index from the end.
SUBSCRIPTS = {"index", "index_put", "_unsafe_index"}


def op_name(node: Any) -> str | None:
    return node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else None


def has_unchecked_indices(node: Any) -> bool:
    if op_name(node) in ROWS | ALONG_AN_AXIS | SUBSCRIPTS:
        return False
    arguments = node.target._schema.arguments
    return any(a.name in ("index", "indices", "target") and "Tensor" in str(a.type) for a in arguments)


class IndexChecker(torch.fx.Interpreter):
    """Runs a graph with its indices clamped, and notes for each index tensor whether that changed it."""

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.faults: list[Any] = []

    def fetch_args_kwargs_from_env(self, node: Any) -> Any:
        arguments, keywords = super().fetch_args_kwargs_from_env(node)
        name, values = op_name(node), list(arguments)
        if name in ROWS:
            values[1] = self._checked(values[1], 0, values[0].shape[0])
        elif name in ALONG_AN_AXIS:
            values[2] = self._checked(values[2], 0, values[0].shape[values[1]] if values[0].dim() else 1)
        elif name in SUBSCRIPTS:
            values[1] = list(self._checked_subscripts(values[0].shape, values[1]))
        return tuple(values), keywords

    def _checked_subscripts(self, shape: Sequence[Any], indices: Sequence[Any]) -> Iterator[Any]:
        axis = 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            yield index if index is None or is_mask else self._checked(index, -shape[axis], shape[axis])
            axis += index.dim() if is_mask else 1

    def _checked(self, index: Any, low: Any, end: Any) -> Any:
        is_bad = (index < low) | (index >= end)
        self.faults.append(is_bad.any())
        return index.masked_fill(is_bad, 0)
