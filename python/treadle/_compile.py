"""From a source model to a graph, loops or native code."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle._error import Error, as_integer, as_path
from treadle._model import Model

if TYPE_CHECKING:
    import onnx
    from treadle import _compiler, _runtime

    OnnxModel: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


def _native() -> Any:
    """The compiler is imported on first use: it brings in LLVM, which loading and running a model does not need."""
    return importlib.import_module("treadle._compiler")


class Graph:
    """A model as a graph of ops with symbolic shapes, from `from_onnx`. Print it, or pass it to `compile`."""

    __module__ = "treadle"
    _graph: _compiler.Graph

    def __init__(self) -> None:
        raise Error("a Graph comes from treadle.from_onnx")

    @classmethod
    def _wrap(cls, graph: _compiler.Graph) -> Graph:
        self = cls.__new__(cls)
        self._graph = graph
        return self

    def __str__(self) -> str:
        return self._graph.show("x86-64-v3", "graph")


class Lowered:
    """A model's kernels and host program, as loops. Print it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _onnx_source(source: Any) -> _compiler.OnnxSource:
    native: type[_compiler.OnnxSource] = _native().OnnxSource
    if isinstance(source, str | os.PathLike):
        return native.from_path(as_path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return native.from_bytes(bytes(source))
    if type(source).__name__ == "ModelProto":
        return native.from_bytes(source.SerializeToString())
    raise Error(
        f"cannot compile a {type(source).__name__}; "
        "a source is an ONNX file's path, its bytes, an onnx.ModelProto or a treadle.Graph"
    )


def _pins(dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None) -> _compiler.Pins:
    def items(pins: Any, what: str) -> Any:
        if pins is not None and not (isinstance(pins, Mapping) and all(isinstance(name, str) for name in pins)):
            raise Error(f"{what} must be a dict with names for keys, not {pins!r}")
        return (pins or {}).items()

    def sizes(name: str, shape: Any) -> list[int]:
        if not hasattr(shape, "__iter__"):
            raise Error(f'the shape of "{name}" must be a sequence of sizes, not {shape!r}')
        return [as_integer(size, f'each size in the shape of "{name}"') for size in shape]

    pins: _compiler.Pins = _native().Pins(
        {name: as_integer(size, f'dimension "{name}"') for name, size in items(dims, "dims")},
        {name: sizes(name, shape) for name, shape in items(shapes, "shapes")},
    )
    return pins


def _graph_of(source: OnnxModel | Graph, pins: _compiler.Pins) -> _compiler.Graph:
    return source._graph.pin(pins) if isinstance(source, Graph) else _onnx_source(source).import_graph(pins)


def _stamp(source: object) -> object:
    """Changes when the file does, if the source is one."""
    try:
        status = os.stat(source) if isinstance(source, str | os.PathLike) else None
    except OSError:
        return None
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def from_onnx(
    source: OnnxModel,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Graph:
    """Imports an ONNX model from its path, its bytes or an `onnx.ModelProto`. The options are `compile`'s."""
    return Graph._wrap(_onnx_source(source).import_graph(_pins(dims, shapes)))


def compile(
    source: OnnxModel | Graph,
    *,
    target: str = "native",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
) -> Model:
    """Compiles a model to native code. A second compile of the same ONNX model is a load from the disk cache.

    Args:
        source: An ONNX file's path, its bytes, an `onnx.ModelProto`, or a `Graph`.
        target: "native", "x86-64-v3", "x86-64-v4" or "aarch64-linux".
        dims: Pins symbolic dimensions by name. The others stay symbolic, and one compile serves every size.
        shapes: Pins whole inputs by name.
        threads: How many threads a call uses. By default, one for each core that the process may use.
    """
    pins = _pins(dims, shapes)
    if isinstance(source, Graph):
        return Model(_graph_of(source, pins).compile(str(target)), threads)
    native = _onnx_source(source)
    stamp = _stamp(source)

    def build(fed_defaults: list[str]) -> _runtime.Image:
        if fed_defaults and _stamp(source) != stamp:
            raise Error(f"{source!s}: the file has changed since it was compiled; compile it again")
        return native.compile(pins, fed_defaults, str(target))

    return Model(build([]), threads, build)


def lower(
    source: OnnxModel | Graph,
    *,
    target: str = "native",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
) -> Lowered:
    """The loops that `compile` would turn into code, for printing. They are the same for any number of threads."""
    return Lowered(_graph_of(source, _pins(dims, shapes)).show(str(target), "loops"))
