"""Snapshots of the Python values that a trace may have read, to tell when it is out of date."""

import contextlib
import dis
import functools
import logging
import sys
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from treadle import _runtime
from treadle._running.arrays import torch_to_numpy
from treadle._running.devices import is_torch


class _Identity:
    """Equal only to that of the same object, which it keeps alive so that no other gets its `id`."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code reads, and all its names, which include those of attributes."""
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    own = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return tuple(own.union(*(a for a, _ in inner))), tuple({*code.co_names}.union(*(b for _, b in inner)))


@functools.cache
def _is_library(package: str) -> bool:
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package == "treadle" or package in sys.stdlib_module_names or "-packages/" in path


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _contents(array: Any) -> Hashable:
    plain = np.ascontiguousarray(array)
    return array.dtype, array.shape, _runtime.checksum(plain.reshape(-1).view(np.uint8))


class _Walk:
    """Goes into the code of the traced function's own package and of any that is not installed, and into all data."""

    def __init__(self, function: object) -> None:
        self._package = _package_of(getattr(function, "__module__", None))
        self._attributes: set[str] = set()  # The names that the code so far uses.
        self._modules: list[types.ModuleType] = []

    def run(self, roots: Iterable[object]) -> tuple[Hashable, ...]:
        marks: list[Hashable] = []
        seen: dict[int, tuple[int, object]] = {}
        waiting = list(roots)
        done: set[tuple[str, str]] = set()
        while waiting:
            value = waiting.pop()
            if value is None or type(value) in (bool, int, str, bytes):
                marks.append((type(value), value))
            elif isinstance(value, float | complex | np.generic):
                marks.append((_Identity(type(value)), repr(value)))  # Python's own equality would join the two zeros.
            elif id(value) in seen:
                marks.append(seen[id(value)][0])
            else:
                # Whether equal tuples are one object is an accident, and no cycle is made of tuples alone.
                if not isinstance(value, tuple):
                    seen[id(value)] = len(seen), value
                mark, parts = self._open(value)
                marks.append((mark, len(parts)))
                waiting += parts
            if not waiting:
                waiting += self._module_attributes(done)
        return tuple(marks)

    def _module_attributes(self, done: set[tuple[str, str]]) -> Iterator[object]:
        """Of a module, only what the code may name counts."""
        for module in self._modules:
            for name in sorted(self._attributes & vars(module).keys()):
                if (module.__name__, name) not in done:
                    done.add((module.__name__, name))
                    yield vars(module)[name]

    def _follows(self, module: object) -> bool:
        package = _package_of(module)
        return package != "treadle" and (package == self._package or not _is_library(package))

    def _open(self, value: Any) -> tuple[Hashable, list[object]]:
        """What stands for the value itself, and the values inside it."""
        if isinstance(value, types.FunctionType):
            return value, self._captured_by(value)
        if isinstance(value, types.ModuleType):
            self._modules += [value] * self._follows(value.__name__)
            return value, []
        if isinstance(value, type):
            members = vars(value).values() if self._follows(value.__module__) else None
            return _Identity(value), [] if members is None else [*value.__bases__, *members]
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            return value.__name__, [value.__self__, getattr(value, "__func__", None)]
        if isinstance(value, staticmethod | classmethod | property):
            return _Identity(type(value)), [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, functools.partial):
            return _Identity(type(value)), [value.func, value.args, value.keywords]
        if is_torch(value):
            dense = value if str(value.layout) == "torch.strided" else value.to_dense()
            return _Identity(value) if value.is_meta else _contents(torch_to_numpy(dense)), []
        if isinstance(value, np.ndarray):
            return (value.shape, [*value.flat]) if value.dtype.hasobject else (_contents(value), [])
        if isinstance(value, bytearray | memoryview) or type(value).__module__ == "array":
            return _contents(np.asarray(memoryview(value))), []
        return self._open_object(value)

    def _open_object(self, value: Any) -> tuple[Hashable, list[object]]:
        kind: type[object] = type(value)
        if _package_of(kind.__module__) == "treadle" or isinstance(value, logging.Logger):
            return _Identity(value), []
        parts: list[object] = [kind, *getattr(value, "__dict__", {}).items()]
        for base in kind.__mro__:
            if "__slots__" in vars(base):
                slots = (each for each in vars(base).values() if isinstance(each, types.MemberDescriptorType))
                parts += [getattr(value, slot.__name__, None) for slot in slots]
        if isinstance(value, dict | types.MappingProxyType):
            return None, [*parts, *value.items()]
        if isinstance(value, tuple | list | deque | set | frozenset):
            return None, [*parts, *value]
        if kind.__eq__ is not object.__eq__ and not isinstance(value, Mapping):
            with contextlib.suppress(TypeError):
                return (hash(value), value), parts
        return _Identity(value), parts

    def _captured_by(self, function: types.FunctionType) -> list[object]:
        parts: list[object] = [*vars(function).values()]
        if not self._follows(function.__globals__.get("__name__")):
            return parts
        read, named = _names_in(function.__code__)
        self._attributes.update(named)
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return [*parts, function.__defaults__, function.__kwdefaults__, *map(function.__globals__.get, read)]


def snapshot(function: object, values: Iterable[object]) -> tuple[Hashable, ...]:
    """Equal to an earlier one unless something has changed that `function` can reach from `values`.

    That is their attributes and items, the contents of arrays, and the variables and globals of functions.
    """
    return _Walk(function).run(values)
