"""Graphs: built by hand, imported, called and rewritten."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle import _runtime
from treadle._error import Error, quoted
from treadle._graphs import sparse
from treadle._graphs.apply import apply_op
from treadle._graphs.attributes import decode_attributes
from treadle._graphs.expr import to_expr, to_shape
from treadle._graphs.sparse import to_sparse
from treadle._graphs.step import Step, assemble, open_step
from treadle._graphs.tensor import Tensor, input, to_tensor, use
from treadle._model import CallStructure, bare
from treadle._native import native
from treadle._running.sparse_arrays import require_dtype


@dataclass(frozen=True, eq=False)
class Node:
    """One op, as `Graph.rewrite` shows it: an ONNX node ("Relu"), or a call of one of Treadle's functions ("conv")."""

    __module__ = "treadle"
    op: str
    name: str
    inputs: tuple[Tensor, ...]  # The tensors that it reads. A scalar constant is a part of the op.
    outputs: tuple[Tensor, ...]
    attrs: dict[str, Any]

    def with_attrs(self, **attributes: object) -> tuple[Tensor, ...]:
        """Its outputs, tagged."""
        return tuple(output.with_attrs(**attributes) for output in self.outputs)


def _as_list(tensors: object) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _output_names(outputs: list[Tensor]) -> list[str]:
    names = [output.name for output in outputs]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


def _declared_inputs(graph: native.Graph) -> Iterator[tuple[str, list[native.Value]]]:
    """Each input's name, and its native values: one, or the parts of a sparse tensor."""
    values = list(graph.inputs)
    while values:
        name, sizes = values[0].buffer.name, values[0].sparse_shape
        count = 1 if not sizes else 3 if all(size.op == "const" for size in sizes) else 4
        yield name.removesuffix(".data") if sizes else name, values[:count]
        del values[:count]


def _like(name: str, values: list[native.Value]) -> Tensor | sparse.Tensor:
    def dimensions(sizes: list[native.Expr]) -> list[int | str]:
        return [size.value if size.op == "const" else size.text for size in sizes]

    first = values[0].buffer
    if len(values) == 1:
        return input(name, dimensions(first.shape), first.dtype)
    block: Any = tuple(dimensions(first.shape[1:])) or None
    return sparse.input(
        name, dimensions(values[0].sparse_shape), first.dtype, block=block, index_dtype=values[1].buffer.dtype
    )


def _bind(step: Step, replay: native.Replay, values: list[native.Value], argument: object) -> None:
    """Lets `argument` stand for one input of the graph that `replay` goes through."""
    parts = [argument]
    if len(values) > 1:
        matrix = to_sparse(argument)
        wanted = [
            size.value if size.op == "const" else own
            for size, own in zip(values[0].sparse_shape, matrix.shape, strict=False)
        ]
        if len(values[0].sparse_shape) != matrix.ndim or str(tuple(wanted)) != str(matrix.shape):
            raise Error(f'{matrix!r} does not have the shape of "{values[0].buffer.name.removesuffix(".data")}"')
        if matrix is not argument:
            require_dtype(argument, matrix.dtype, values[0].buffer.dtype)
        indices = [part.astype(values[1].buffer.dtype) for part in (matrix.indices, matrix.indptr)]
        parts = [matrix.data, *indices, apply_op("full", to_shape((*matrix.shape, 0)), to_expr(False))]
    for old, part in zip(values, parts, strict=False):
        replay.bind_input(old, use(step, part))


class Graph:
    """Ops on tensors with symbolic shapes. Print it, compile it, call it on other tensors, or rewrite it."""

    __module__ = "treadle"
    _structure: CallStructure | None = None  # Of the arguments and results of a PyTorch module.
    _sources: _runtime.Sources | None = None  # The files that it was imported from.
    # For each buffer that a PyTorch module writes: its input, its output, and the bytes that it starts with.
    _state: tuple[tuple[str, str, bytes], ...] = ()
    _is_on_cuda = False  # Whether PyTorch had any of its tensors there.

    def __init__(
        self, inputs: Sequence[Tensor | sparse.Tensor], outputs: Sequence[Tensor] | Mapping[str, Tensor] | Tensor
    ) -> None:
        """`inputs` come from `td.input` and `td.sparse.input`. `outputs` is a list, or a dict by name."""
        self._graph = self._assemble(_as_list(inputs), outputs, [], {})

    @staticmethod
    def _assemble(inputs: list[Any], outputs: Any, steps: list[Step], metadata: dict[str, str]) -> native.Graph:
        # A sparse input brings its check, even if only its parts are read.
        matrices = [x for x in inputs if isinstance(x, sparse.Tensor) and x._inputs]
        steps = steps + [x.data._step for x in matrices]
        names = [getattr(x, "name", "") for x in inputs] + [part.name for x in matrices for part in x._inputs]
        inputs = [part for x in inputs for part in getattr(x, "_inputs", None) or [x]]
        if not all(isinstance(x, Tensor) and x._is_input for x in inputs):
            raise Error("each input of a graph must come from td.input or td.sparse.input")
        if len(set(names)) != len(names):
            raise Error(f"the inputs of a graph need different names, but they are {quoted(names)}")
        results = [to_tensor(x) for x in (outputs.values() if isinstance(outputs, Mapping) else _as_list(outputs))]
        if not results:
            raise Error("a graph needs at least one output")
        names = [str(name) for name in outputs] if isinstance(outputs, Mapping) else _output_names(results)
        # An output's name is also its tensor's, for schedules and hooks, unless that has one already.
        results = [x if x._name else x.named(name) for name, x in zip(names, results, strict=True)]
        named = [(name, x._value) for name, x in zip(names, results, strict=True)]
        return assemble([x._value for x in inputs], named, steps + [x._step for x in results], metadata)

    @classmethod
    def _wrap(cls, graph: native.Graph) -> Graph:
        self = cls.__new__(cls)
        self._graph = graph
        return self

    @cached_property
    def inputs(self) -> tuple[Any, ...]:
        """With `outputs`, the means to extend it: `td.Graph(g.inputs, [f(g.outputs[0])])`."""
        return tuple(_like(name, values) for name, values in _declared_inputs(self._graph))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        """The results, as tensors that are computed from `inputs`."""
        return tuple(_as_list(self(*self.inputs)))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Applies the graph to tensors, by position or by name. Returns one output bare, and several as a tuple."""
        with open_step("graph") as step:
            declared = dict(_declared_inputs(self._graph))
            names = list(declared)
            if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
                raise Error(f"it takes the inputs {quoted(names)}")
            replay = native.Replay(step.builder)
            for name, argument in (dict(zip(names, args, strict=False)) | kwargs).items():
                _bind(step, replay, declared[name], argument)
            replay.run(self._graph)
            results = [replay.value(value) for _, value in self._graph.outputs]
        return bare([Tensor(value, step, value.buffer.name) for value in results])

    def rewrite(self, function: Callable[[Node], Tensor | Sequence[Tensor] | None]) -> Graph:
        """A new graph, in which `function` has seen each op in order.

        It returns `None` to keep the op, or what stands for its outputs: other tensors, or `node.with_attrs(...)`.
        """
        name = getattr(function, "__name__", "rewrite")
        with open_step("rewrite", name) as step:
            replay = native.Replay(step.builder)
            for (_, values), argument in zip(_declared_inputs(self._graph), self.inputs, strict=True):
                _bind(step, replay, values, argument)
        for op in native.source_ops(self._graph):
            previous = step
            with open_step("rewrite", name) as step:
                step.depend_on([previous])
                replay.move_to(step.builder)
                replay.run_op(self._graph, op)
                inputs, outputs = (
                    tuple(Tensor(replay.value(value), step) for value in values) for values in (op.inputs, op.outputs)
                )
            returned = (
                function(Node(op.op, op.name, inputs, outputs, decode_attributes(op.attributes))) if outputs else None
            )
            if returned is None:
                continue
            previous = step
            with open_step("rewrite", name) as step:
                step.depend_on([previous])
                replay.move_to(step.builder)
                if len(_as_list(returned)) != len(outputs) or not all(
                    isinstance(x, Tensor) for x in _as_list(returned)
                ):
                    raise Error(f'node "{op.name}" has {len(outputs)} output(s), but {returned!r} stands for them')
                for old, new in zip(op.outputs, _as_list(returned), strict=True):
                    replay.replace(old, use(step, new))
        previous = step
        with open_step("rewrite", name) as step:
            replay.move_to(step.builder)
            finals = {output: replay.value(value) for output, value in self._graph.outputs}
        results = {output: Tensor(value, step, value.buffer.name) for output, value in finals.items()}
        graph = self._wrap(self._assemble(list(self.inputs), results, [previous], self._graph.metadata))
        graph._structure, graph._sources, graph._state = self._structure, self._sources, self._state
        graph._is_on_cuda = self._is_on_cuda
        return graph

    def text(self, *, checks: bool = False) -> str:
        """The ops as `print` shows them. `checks` adds the run-time checks."""
        return self._graph.show(native.Options("x86-64-v3", None, [], [], {}), "graph", bool(checks))

    def __repr__(self) -> str:
        return self.text()

    def picture(self) -> str:
        """The text of an SVG file, with a box for each op. A notebook shows it by itself."""
        return self._graph.picture()

    def _repr_html_(self) -> str:
        return f'<div style="max-height:40em;overflow:auto"><div style="width:max-content">{self.picture()}</div></div>'
