"""Noticing that a weight has changed since it was compiled in.

A tensor's version misses writes through `.data`. So its storage is marked copy-on-write, a mark that PyTorch removes
whenever anything asks for the memory in order to write. Weights that are mapped from a file, as Hugging Face's are,
cannot be marked; for those the kernel's page table tells of a write. Only after such a sign, or if neither way works,
are the contents read again.
"""

import contextlib
import mmap
import os
from typing import Any

import numpy as np
import torch

from treadle import _runtime


def _checksum(tensor: Any) -> int:
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    # Unlike numpy(), DLPack leaves the storage as it is.
    return _runtime.checksum(dense.contiguous().reshape(-1).view(torch.uint8))


def _count_write(tensor: Any) -> None:
    """The mark is the storage's, so whoever sets it again has to tell the others that watch it."""
    if tensor.layout == torch.strided and not torch._C._is_cow_tensor(tensor):
        storage = tensor.untyped_storage()
        storage._treadle_writes = getattr(storage, "_treadle_writes", 0) + 1


class _FilePages:
    """A storage in a private mapping of a file. A page that is written to stops being the file's."""

    def __init__(self, tensor: Any, path: str) -> None:
        self._storage, self._path = tensor.untyped_storage(), path
        self._seen = self._state(tensor)

    @staticmethod
    def of(tensor: Any) -> "_FilePages | None":
        with contextlib.suppress(OSError, RuntimeError), open("/proc/self/maps", errors="surrogateescape") as maps:
            storage = tensor.untyped_storage()
            for line in () if storage.resizable() else maps:
                span, modes, *_, path = line.rstrip("\n").split(None, 5)
                start, end = (int(bound, 16) for bound in span.split("-"))
                if start <= storage.data_ptr() <= end - storage.nbytes() and modes[3] == "p" and path[0] == "/":
                    return _FilePages(tensor, path)
        return None

    def _state(self, tensor: Any) -> Any:
        status = os.stat(self._path)
        return tensor.data_ptr(), status.st_ino, status.st_size, status.st_mtime_ns

    def are_untouched(self, tensor: Any) -> bool:
        start = self._storage.data_ptr()
        first, last = start // mmap.PAGESIZE, (start + self._storage.nbytes() - 1) // mmap.PAGESIZE
        with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as table:
            entries = np.frombuffer(os.pread(table.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
            # From the top, the bits say: present, swapped, the file's.
            kinds = entries >> np.uint64(61)
            is_clean = len(kinds) > last - first and bool(((kinds == 0) | (kinds == 0b101)).all())
            return is_clean and self._seen == self._state(tensor)
        return False


class Watch:
    def __init__(self, tensor: Any) -> None:
        self._pages = _FilePages.of(tensor)
        _count_write(tensor)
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
        storage = tensor.untyped_storage()
        return storage._cdata, getattr(storage, "_treadle_writes", 0), tensor.storage_offset(), tensor._version

    def holds(self, tensor: Any) -> bool:
        """Whether `tensor` has the contents that the first one had."""
        if self._seen and torch._C._is_cow_tensor(tensor) and self._seen == self._state(tensor):
            return True
        if self._pages and self._pages.are_untouched(tensor):
            return True
        _count_write(tensor)
        if _checksum(tensor) != self._checksum:
            return False
        self._mark(tensor)
        return True
