"""From a source model to a graph, loops or native code."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from treadle._compiling.graphs import compile_graph, options_for
from treadle._compiling.options import Hooks, Options, Passes, Path, Pins, Schedules, StatePairs, Targets, pins_of
from treadle._error import Error
from treadle._graphs.graph import Graph
from treadle._kernels.kernel import Kernel
from treadle._kernels.loop_boxes import nested_boxes
from treadle._kernels.schedule import Schedule
from treadle._model import Model, State
from treadle._native import native
from treadle._onnx import custom_ops
from treadle._onnx.source import OnnxModel, onnx_source
from treadle._onnx.variants import Variants

if TYPE_CHECKING:
    import torch


Source: TypeAlias = "OnnxModel | torch.export.ExportedProgram | Graph"


class Lowered:
    """A model's kernels and host program, as loops. Print it."""

    def __init__(self, kernels: list[native.Kernel]) -> None:
        self._kernels = [Kernel(kernel) for kernel in kernels]

    def text(self, *, checks: bool = False, exact: bool = False) -> str:
        """The loops as `print` shows them. `checks` adds the run-time checks; `exact` gives the IR unabridged."""
        return "\n".join(kernel.text(checks=checks, exact=exact) for kernel in self._kernels)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return "".join(nested_boxes(kernel.text(), is_open=len(self._kernels) <= 4) for kernel in self._kernels)


def as_graph(source: Source) -> Graph | OnnxModel:
    return from_torch(source) if type(source).__name__ == "ExportedProgram" else source


def graph_of(source: Source, pins: Pins) -> native.Graph:
    """The native graph."""
    if isinstance(source := as_graph(source), Graph):
        return source._graph.pin(native.Pins(*pins))
    model = onnx_source(source)
    return model.import_graph(native.Import(native.Pins(*pins), [], {}, False, custom_ops.importers_for(model)))


def from_torch(
    module: Callable[..., object] | torch.export.ExportedProgram,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_shapes: object = None,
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
    source: Source,
    *,
    target: Targets | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    padding: str | None = None,
    state: StatePairs = None,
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
            A list gives a build for each, of which loading takes the best that the CPU runs.
            By default "native", or "cuda" for a graph that was traced with PyTorch's CUDA tensors.
        dims: Pins symbolic dimensions by name. The others stay symbolic, and one compile serves every size.
        shapes: Pins whole inputs by name.
        precision: "int16", "int8" or "bfloat16" lets matrix products and convolutions round their factors to that.
        weights: With "int8" or "int4", the constant weights of matrix products are stored in that many bits.
        padding: The input that is 0 at padded tokens. They are skipped, and outputs for each token are 0 there.
        state: By an input's name, the output that is its value in the next call; or "auto". See `Model.start`.
        threads: How many threads a call uses. By default, one for each core that the process may use.
        memory_limit: The most bytes that one call may allocate. By default, all that the process may.
        schedule: A function of a `Schedule` for every kernel, or a dict of them by the name of a computed tensor.
        passes: Functions from `td.ir.Kernel` to `td.ir.Kernel`, run on each kernel after it is scheduled.
        hooks: By a tensor's name, a function that gets it as an array. It may change that, or return another.
        tuning: A file of records that `tune` wrote.
    """
    options = Options(
        target, dims, shapes, precision, weights, threads, memory_limit, schedule, passes, hooks, tuning, padding, state
    )
    if isinstance(imported := as_graph(source), Graph):
        return compile_graph(imported, options)
    return Variants(imported, options).first()


def explain(model: Model | Schedule | Callable[..., object], /, *args: object, **kwargs: object) -> str:
    """Says what the compiler made of a model, of a schedule, or of a PyTorch module or function.

    For a compiled model, it says what work is skipped, and names the node that prevents more. For each kernel that you
    wrote or scheduled, and for a `Schedule` as it stands, it says which loops run in vectors, why the others do not,
    and what each access costs.

    A module or function is called once under `torch.compile` with these arguments, to see what is left to PyTorch. The
    text then also has the attributes `share`, `compiled`, `total` and `parts`.
    """
    if isinstance(model, Model | Schedule):
        if args or kwargs:
            raise Error("explain takes no arguments for a compiled model, only for a PyTorch module or function")
        if isinstance(model, Schedule):
            return model._report()
        return "\n".join(model._remarks()) or "The compiler found no work to skip."
    if not callable(model) or isinstance(model, Graph | State) or "torch" not in sys.modules:
        raise Error(
            "explain takes what td.compile or td.load returns, a td.Schedule, or a PyTorch module or function and its "
            f"arguments, not {type(model).__name__}"
        )
    from treadle._torch.explain import explain as explain_module

    return explain_module(model, args, kwargs)


def lower(
    source: Source,
    *,
    target: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    padding: str | None = None,
    state: StatePairs = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    schedule: Schedules = None,
    passes: Passes = (),
    hooks: Hooks = None,
    tuning: Path | None = None,
) -> Lowered:
    """The loops that `compile` would turn into code, for printing. They are the same for any number of threads."""
    options = Options(
        target, dims, shapes, precision, weights, threads, memory_limit, schedule, passes, hooks, tuning, padding, state
    )
    imported = as_graph(source)
    return Lowered(graph_of(imported, options.pins()).lower(options_for(imported, options)))
