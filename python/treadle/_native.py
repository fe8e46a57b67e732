"""The compiler, imported on first use: it brings in LLVM, which loading and running a model does not need."""

import importlib
from typing import Any


class _Compiler:
    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("treadle._compiler"), name)
        setattr(self, name, value)
        return value


native: Any = _Compiler()
