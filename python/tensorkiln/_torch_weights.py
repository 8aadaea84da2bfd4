"""Notices when weights change. A NumPy view, a raw address or a CUDA graph writes unseen, so each call reads them."""

from collections.abc import Mapping
from typing import Any

import torch

from . import _native

# Bounds the memory that a comparison on a GPU takes for a moment.
MOST_BYTES_AT_ONCE = 1 << 28


def layout_of(tensor: Any) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def memory_of(tensor: Any) -> Any:
    """From its first element to its last, as the widest integers that fit."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = (count * tensor.element_size() for count in (tensor.storage_offset(), span if tensor.numel() else 0))
    dtype = torch.uint8 if start % 4 or size % 4 else torch.int32
    view = torch.empty(0, dtype=dtype, device=tensor.device)
    return view.set_(tensor.untyped_storage(), start // dtype.itemsize, (size // dtype.itemsize,))


def fingerprint_of(group: list[Any]) -> Any:
    """On a GPU a copy, since a few large kernels are far quicker than one for each weight."""
    if group[0].is_cuda:
        return torch.cat(group)
    return torch.tensor([_native.checksum(torch.utils.dlpack.to_dlpack(memory)) for memory in group])


class WeightWatch:
    """The state of some weights, by their places among a call's arguments, when an engine last took them."""

    def __init__(self, weights: Mapping[int, Any]) -> None:
        self._layouts = {index: layout_of(tensor) for index, tensor in weights.items()}
        groups: dict[object, dict[int, Any]] = {}
        total = 0
        for index, tensor in weights.items():
            memory = memory_of(tensor)
            total += memory.nbytes
            groups.setdefault((memory.device, memory.dtype, total // MOST_BYTES_AT_ONCE), {})[index] = memory
        self._groups = [(group, fingerprint_of(list(group.values()))) for group in groups.values()]

    def changed(self, arguments: Any) -> set[int]:
        changed = {index for index, layout in self._layouts.items() if layout_of(arguments[index]) != layout}
        for group, before in self._groups:
            # The old memory of a weight that has moved may be gone, and must not be read.
            if changed.isdisjoint(group) and torch.equal(fingerprint_of(list(group.values())), before):
                continue
            olds = before.split([len(memory) if memory.is_cuda else 1 for memory in group.values()])
            for (index, memory), old in zip(group.items(), olds, strict=True):
                if index not in changed and not torch.equal(fingerprint_of([memory]), old):
                    changed.add(index)
        return changed
