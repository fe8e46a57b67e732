"""Noticing that a weight has changed since it was compiled in.

A tensor's version misses writes through `.data`. So its storage is marked copy-on-write, a mark that PyTorch removes
whenever anything asks for the memory in order to write. Only then, or if the storage cannot be marked, are the contents
read again.
"""

import contextlib
from typing import Any

import torch

from treadle import _runtime


def _checksum(tensor: Any) -> int:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    # Unlike numpy(), DLPack leaves the storage as it is.
    return _runtime.checksum(dense.contiguous().reshape(-1).view(torch.uint8))


class Watch:
    def __init__(self, tensor: Any) -> None:
        self._checksum = _checksum(tensor)
        self._mark(tensor)

    def _mark(self, tensor: Any) -> None:
        self._seen: Any = None
        # NumPy may write to a storage that is not resizable at any time.
        with contextlib.suppress(RuntimeError):
            if tensor.untyped_storage().resizable():
                torch._lazy_clone(tensor.detach())
                # Holding the storage keeps another from taking its address.
                self._storage, self._seen = tensor.untyped_storage(), self._state(tensor)

    @staticmethod
    def _state(tensor: Any) -> Any:
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor._version

    def holds(self, tensor: Any) -> bool:
        """Whether `tensor` has the contents that the first one had."""
        if self._seen and torch._C._is_cow_tensor(tensor) and self._seen == self._state(tensor):
            return True
        if _checksum(tensor) != self._checksum:
            return False
        self._mark(tensor)
        return True
