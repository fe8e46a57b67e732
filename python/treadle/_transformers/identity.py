"""All that a model's trace depends on, as text for the key of the disk cache."""

from __future__ import annotations

import enum
import functools
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from treadle._torch.weights import fingerprint

_LITERALS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, transformers.GenerationConfig)
# Code from anywhere else may read variables that no key holds.
_LIBRARIES = {"torch", "transformers", "huggingface_hub", "kernels", "safetensors", *sys.stdlib_module_names}
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


class _OpaqueError(Exception):
    """A model holds something whose effect on a trace cannot be told."""


def _require_in_library(module: str) -> None:
    if module.partition(".")[0] not in _LIBRARIES:
        raise _OpaqueError


def _places_of_code(owner: object) -> list[object]:
    """Where each function of a class or a Python module was defined. A patch or an edit changes that."""
    functions = [value for value in vars(owner).values() if inspect.isfunction(value)]
    for function in functions:
        _require_in_library(function.__globals__.get("__name__", ""))
    codes = [function.__code__ for function in functions]
    return [
        (code.co_filename, code.co_firstlineno, os.stat(code.co_filename).st_mtime_ns)
        for code in codes
        if not code.co_filename.startswith("<frozen")
    ]


def _name_of_function(function: Any) -> str:
    """Only a library's own function is known by its name. Another may read any variable."""
    module, name = function.__module__ or "", function.__name__
    _require_in_library(module)
    if getattr(sys.modules.get(module), name, None) is not function:
        raise _OpaqueError
    return f"{module}.{name}"


class _Walk:
    """Describes a module's attributes, and collects the tensors and the classes of modules that it meets."""

    def __init__(self) -> None:
        self.weights: list[tuple[str, torch.Tensor]] = []
        self.classes: dict[type, None] = {}
        self._numbers: dict[int, int] = {}  # Of the tensors, modules and configurations so far, which are often shared.

    def describe(self, value: Any) -> object:
        if isinstance(value, _LITERALS):
            return value
        if isinstance(value, tuple | list):
            return [self.describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.describe(item)) for item in value)
        if isinstance(value, dict):
            return self.describe(list(value.items()))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if inspect.isfunction(value) or inspect.isbuiltin(value):
            return _name_of_function(value)
        if not isinstance(value, torch.Tensor | torch.nn.Module | transformers.PreTrainedConfig):
            raise _OpaqueError
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        if isinstance(value, torch.Tensor):
            self.weights.append((str(len(self.weights)), value))
            return value.dtype, value.shape, value.stride()
        if isinstance(value, torch.nn.Module):
            return self._module(value)
        return type(value).__qualname__, self.describe(vars(value))

    def _module(self, module: torch.nn.Module) -> object:
        if module._forward_hooks or module._forward_pre_hooks:
            raise _OpaqueError
        _require_in_library(type(module).__module__)
        self.classes |= dict.fromkeys(type(module).__mro__)
        own = {key: value for key, value in vars(module).items() if key not in _OF_EVERY_MODULE}
        return type(module).__qualname__, self.describe((own, module._parameters, module._buffers, module._modules))


def identity_of(model: torch.nn.Module, threads: int) -> str | None:
    """None if it cannot be told, as for a model with hooks."""
    parts: list[object] = [torch.__version__, transformers.__version__]
    parts += [path.stat().st_mtime_ns for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    walk = _Walk()
    try:
        parts.append(walk.describe(model))
        own = [base for base in walk.classes if base is not object and not base.__module__.startswith("torch.")]
        modules = dict.fromkeys(sys.modules[base.__module__] for base in own)
        parts += [_places_of_code(owner) for owner in (*own, *modules)]
    except (_OpaqueError, OSError, KeyError):
        return None
    return repr([*parts, fingerprint(walk.weights, threads)])
