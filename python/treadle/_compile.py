"""From a source model to a graph, loops or native code."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from treadle import _custom_ops
from treadle._error import Error, as_integer, as_path
from treadle._graph import Graph
from treadle._model import Model, Resources
from treadle._native import native
from treadle._options import Hooks, Passes, Path, Schedules, make_options
from treadle._variants import Variants

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    import onnx

    OnnxModel: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto


class Lowered:
    """A model's kernels and host program, as loops. Print it."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


def onnx_source(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        return native.OnnxSource.from_path(as_path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return native.OnnxSource.from_bytes(bytes(source))
    if type(source).__name__ == "ModelProto":
        try:
            return native.OnnxSource.from_bytes(source.SerializeToString())
        except Exception as error:
            raise Error(f"cannot serialize the model ({error}); save one over 2 GB, and give its path") from error
    raise Error(
        f"cannot compile a {type(source).__name__}; "
        "a source is an ONNX file's path, its bytes, an onnx.ModelProto, a torch.export.ExportedProgram "
        "or a treadle.Graph" + ("; give a module to td.from_torch" if hasattr(source, "state_dict") else "")
    )


def pins_of(dims: Mapping[str, int] | None, shapes: Mapping[str, Sequence[int]] | None) -> Any:
    def items(pins: Any, what: str) -> Any:
        if pins is not None and not (isinstance(pins, Mapping) and all(isinstance(name, str) for name in pins)):
            raise Error(f"{what} must be a dict with names for keys, not {pins!r}")
        return (pins or {}).items()

    def sizes(name: str, shape: Any) -> list[int]:
        if not hasattr(shape, "__iter__"):
            raise Error(f'the shape of "{name}" must be a sequence of sizes, not {shape!r}')
        return [as_integer(size, f'each size in the shape of "{name}"') for size in shape]

    return (
        {name: as_integer(size, f'dimension "{name}"') for name, size in items(dims, "dims")},
        {name: sizes(name, shape) for name, shape in items(shapes, "shapes")},
    )


def _as_graph(source: Any) -> Any:
    return from_torch(source) if type(source).__name__ == "ExportedProgram" else source


def graph_of(source: Any, pins: Any) -> Any:
    """The native graph."""
    if isinstance(source := _as_graph(source), Graph):
        return source._graph.pin(native.Pins(*pins))
    model = onnx_source(source)
    return model.import_graph(native.Import(native.Pins(*pins), [], {}, False, _custom_ops.importers_for(model)))


def from_torch(
    module: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None, *, dynamic_shapes: Any = None
) -> Graph:
    """Imports a module or function by `torch.export`, whose arguments these are; or an `ExportedProgram`.

    The graph has its own copy of the weights.
    """
    from treadle._torch.exported import import_module

    return import_module(module, tuple(args), dict(kwargs or {}), dynamic_shapes)


def from_onnx(
    source: OnnxModel,
    *,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Graph:
    """Imports an ONNX model from its path, its bytes or an `onnx.ModelProto`. The options are `compile`'s."""
    graph = Graph._wrap(graph_of(source, pins_of(dims, shapes)))
    if isinstance(source, str | os.PathLike):
        graph._sources = native.sources_of(onnx_source(source))
    return graph


def compile(
    source: OnnxModel | ExportedProgram | Graph,
    *,
    target: str = "native",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    schedule: Schedules = None,
    passes: Passes = (),
    hooks: Hooks = None,
    tuning: Path | None = None,
) -> Model:
    """Compiles a model to native code. A second compile of the same ONNX model is a load from the disk cache.

    Args:
        source: An ONNX file's path, its bytes, an `onnx.ModelProto`, a `torch.export.ExportedProgram`, or a `Graph`.
        target: "native", "x86-64-v3", "x86-64-v4", "aarch64-linux", "cuda" or "opencl"; extensions follow a "+".
        dims: Pins symbolic dimensions by name. The others stay symbolic, and one compile serves every size.
        shapes: Pins whole inputs by name.
        precision: With "bfloat16", matrix products and convolutions may round their factors to that.
        weights: With "int8", the constant weights of matrix products are stored in 8 bits.
        threads: How many threads a call uses. By default, one for each core that the process may use.
        memory_limit: The most bytes that one call may allocate. By default, all that the process may.
        schedule: A function of a `Schedule` for every kernel, or a dict of them by the name of a computed tensor.
        passes: Functions from `td.ir.Kernel` to `td.ir.Kernel`, run on each kernel after it is scheduled.
        hooks: By a tensor's name, a function that gets it as an array. It may change that, or return another.
        tuning: A file of records that `tune` wrote.
    """
    pins, resources = pins_of(dims, shapes), Resources(threads, memory_limit)
    options, has_user_code = make_options(target, precision, weights, schedule, passes, hooks, tuning)
    source = _as_graph(source)
    if not isinstance(source, Graph):
        return Variants(onnx_source(source), source, pins, options, has_user_code, resources).first()
    image, functions = graph_of(source, pins).compile(options)
    if source._sources:
        image.add_sources(source._sources)
    model = Model(image, functions, resources)
    model._structure = source._structure
    return model


def lower(
    source: OnnxModel | ExportedProgram | Graph,
    *,
    target: str = "native",
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    schedule: Schedules = None,
    passes: Passes = (),
    hooks: Hooks = None,
    tuning: Path | None = None,
) -> Lowered:
    """The loops that `compile` would turn into code, for printing. They are the same for any number of threads."""
    options, _ = make_options(target, precision, weights, schedule, passes, hooks, tuning)
    return Lowered(graph_of(source, pins_of(dims, shapes)).show(options, "loops"))
