"""Notices when a tensor's elements change, without reading them at every call."""

import zlib
from typing import Any

import torch


def bytes_of(tensor: Any) -> Any:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8)


def write_stamp(tensor: Any) -> int:
    """A number that changes with every write, even one through `.data`, which PyTorch's version counter misses.

    Marking the storage copy-on-write costs nothing while it has one owner, and any write clears the mark.
    """
    storage = tensor.untyped_storage()
    stamp: int = getattr(storage, "tensorkiln_stamp", 0)
    if stamp >= 0 and not torch._C._is_cow_tensor(tensor):
        try:
            torch._lazy_clone(tensor.detach())
            stamp += 1
        except RuntimeError:
            stamp = -1
        storage.tensorkiln_stamp = stamp
    if stamp >= 0:
        return stamp
    # Memory that PyTorch does not own, such as a mapped file's, takes no mark and must be read.
    data = bytes_of(tensor)
    aligned = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
    return int((data.view(torch.int64) if aligned else data).sum())


class Weight:
    """The state of one weight when an engine last took it."""

    def __init__(self, tensor: Any) -> None:
        self._checksum = self._checksum_of(tensor)
        self._storage, self._state = tensor.untyped_storage(), self._state_of(tensor)

    def differs_from(self, tensor: Any) -> bool:
        if tensor.untyped_storage() is self._storage and self._state_of(tensor) == self._state:
            return False
        # Some of PyTorch's kernels ask for write access and only read.
        if self._checksum_of(tensor) != self._checksum:
            return True
        self._storage, self._state = tensor.untyped_storage(), self._state_of(tensor)
        return False

    @staticmethod
    def _state_of(tensor: Any) -> tuple[int, int, int]:
        return 0 if tensor.is_inference() else tensor._version, tensor.storage_offset(), write_stamp(tensor)

    @staticmethod
    def _checksum_of(tensor: Any) -> int:
        # From a copy, since `numpy()` would count as a write.
        return zlib.crc32(bytes_of(tensor).to("cpu", copy=True).numpy())
