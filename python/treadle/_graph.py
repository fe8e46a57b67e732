"""Graphs: built by hand, imported, called and rewritten."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from treadle._error import Error, quoted
from treadle._native import native
from treadle._step import Step, assemble, decode_attributes, open_step
from treadle._tensor import Tensor, input, to_tensor, use


@dataclass(frozen=True, eq=False)
class Node:
    """One op, as `Graph.rewrite` shows it: an ONNX node ("Relu"), or a call of one of Treadle's functions ("conv")."""

    __module__ = "treadle"
    op: str
    name: str
    inputs: tuple[Tensor, ...]  # The tensors that it reads. A scalar constant is a part of the op.
    outputs: tuple[Tensor, ...]
    attrs: dict[str, Any]

    def with_attrs(self, **attributes: Any) -> tuple[Tensor, ...]:
        """Its outputs, tagged."""
        return tuple(output.with_attrs(**attributes) for output in self.outputs)


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _output_names(outputs: list[Tensor]) -> list[str]:
    names = [output.name for output in outputs]
    return [name if names.count(name) == 1 else f"{name}_{i}" for i, name in enumerate(names)]


class Graph:
    """Ops on tensors with symbolic shapes. Print it, compile it, call it on other tensors, or rewrite it."""

    __module__ = "treadle"

    def __init__(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor] | Mapping[str, Tensor] | Tensor) -> None:
        """`inputs` come from `td.input`. `outputs` is a list, or a dict by name."""
        self._graph = self._assemble(_as_list(inputs), outputs, [], {})

    @staticmethod
    def _assemble(inputs: list[Any], outputs: Any, steps: list[Step], metadata: dict[str, str]) -> Any:
        if not all(isinstance(x, Tensor) and x._is_input for x in inputs):
            raise Error("each input of a graph must come from td.input")
        if len({x.name for x in inputs}) != len(inputs):
            raise Error(f"the inputs of a graph need different names, but they are {quoted(x.name for x in inputs)}")
        results = [to_tensor(x) for x in (outputs.values() if isinstance(outputs, Mapping) else _as_list(outputs))]
        if not results:
            raise Error("a graph needs at least one output")
        names = [str(name) for name in outputs] if isinstance(outputs, Mapping) else _output_names(results)
        # An output's name is also its tensor's, for schedules and hooks, unless that has one already.
        results = [x if x._name else x.named(name) for name, x in zip(names, results, strict=True)]
        named = [(name, x._value) for name, x in zip(names, results, strict=True)]
        return assemble([x._value for x in inputs], named, steps + [x._step for x in results], metadata)

    @classmethod
    def _wrap(cls, graph: Any) -> Graph:
        self = cls.__new__(cls)
        self._graph = graph
        return self

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """With `outputs`, the means to extend it: `td.Graph(g.inputs, [f(g.outputs[0])])`."""
        buffers = [value.buffer for value in self._graph.inputs]
        return tuple(input(b.name, [d.value if d.op == "const" else d.text for d in b.shape], b.dtype) for b in buffers)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(_as_list(self(*self.inputs)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Applies the graph to tensors, by position or by name. Returns one output bare, and several as a tuple."""
        with open_step("graph") as step:
            names = [value.buffer.name for value in self._graph.inputs]
            if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
                raise Error(f"it takes the inputs {quoted(names)}")
            replay = native.Replay(step.builder)
            for old, new in zip(
                self._graph.inputs, [*args, *(kwargs[name] for name in names[len(args) :])], strict=True
            ):
                replay.bind_input(old, use(step, new))
            replay.run(self._graph)
            results = [replay.value(value) for _, value in self._graph.outputs]
        return _bare([Tensor(value, step, value.buffer.name) for value in results])

    def rewrite(self, function: Callable[[Node], Any]) -> Graph:
        """A new graph, in which `function` has seen each op in order.

        It returns `None` to keep the op, or what stands for its outputs: other tensors, or `node.with_attrs(...)`.
        """
        name = getattr(function, "__name__", "rewrite")
        with open_step("rewrite", name) as step:
            replay = native.Replay(step.builder)
            for old, new in zip(self._graph.inputs, self.inputs, strict=True):
                replay.bind_input(old, use(step, new))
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
            values = {output: replay.value(value) for output, value in self._graph.outputs}
        results = {output: Tensor(value, step, value.buffer.name) for output, value in values.items()}
        return self._wrap(self._assemble(list(self.inputs), results, [previous], self._graph.metadata))

    def __repr__(self) -> str:
        return str(self._graph.show(native.Options("x86-64-v3", None, [], [], {}), "graph"))


def _bare(results: list[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
