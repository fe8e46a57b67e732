"""The compiler, imported on first use: it brings in LLVM, which loading and running a model does not need."""

from __future__ import annotations

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

# A child that is forked during the import would wait forever for it to end, so a fork waits for it instead.
_importing = threading.RLock()
os.register_at_fork(before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release)


class _Compiler:
    def __getattr__(self, name: str) -> Any:
        with _importing:
            value = getattr(importlib.import_module("treadle._compiler"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    from treadle import _compiler as native
else:
    native = _Compiler()

__all__ = ["native"]
