"""The edges of a graph under `torch.compile`, where tensors must have the storage and strides of eager mode's.

Treadle computes values. The code after a graph may also write through a result, resize it, or read its strides. So
Treadle fills only the tensors that own storage, which PyTorch allocates, and PyTorch then makes the views of those.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from treadle._running.arrays import span
from treadle._torch.memory import axis_order, base_of, expression_of, is_dense, is_view


def relaid_results(captured: GraphModule, results: Sequence[Any]) -> dict[Node, torch.Tensor]:
    """The results whose strides a decomposition has changed, each with an example that has the right ones.

    `captured` is the graph before any decomposition, and `results` are the nodes that stand for its results.
    """
    owners = Counter(base_of(x) for x in set(results) if isinstance(x, Node))
    relaid = {}
    originals = captured.graph.output_node().args[0]
    # A tensor subclass stands for several tensors, and then the two do not pair up.
    for node, original in zip(results, originals, strict=True) if len(results) == len(originals) else ():
        example: Any = original.meta.get("example_value") if isinstance(original, Node) else None
        if not isinstance(node, Node) or type(example) is not FakeTensor or example.layout != torch.strided:
            continue
        strides, own = ([*map(expression_of, x.stride())] for x in (example, node.meta["val"]))
        is_movable = base_of(node).op != "placeholder" and (not is_view(node) or owners[base_of(node)] == 1)
        if strides != own and is_movable and 0 not in strides:
            relaid[node] = example
    return relaid


def in_order(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    """With its axes in this order in memory. It is copied only if they are not."""
    return tensor if is_dense(tensor, order) else _copied(tensor, order)


def _copied(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def as_pairs(value: Any) -> Any:
    """A complex tensor as a model has it, with its two parts on a last axis."""
    return torch.view_as_real(value.resolve_conj()) if torch.is_tensor(value) and value.is_complex() else value


class Layout:
    """Where the elements of a result lie, in terms of the symbols of the trace."""

    def __init__(self, example: torch.Tensor) -> None:
        self.order = axis_order(example)
        # What belongs on the meta device is computed on the CPU.
        self._dtype, self._device = example.dtype, example.device if example.is_cuda else "cpu"
        self._shape = [*map(expression_of, example.shape)]
        self._strides = [*map(expression_of, example.stride())]
        self._offset = expression_of(example.storage_offset())
        self.expressions = {*self._shape, *self._strides, self._offset}

    def allocate(self, values: dict[sympy.Expr, int]) -> torch.Tensor:
        """`values` has those of `expressions`."""
        shape, strides = [values[size] for size in self._shape], [values[stride] for stride in self._strides]
        if offset := values[self._offset]:
            storage = torch.empty(offset + span(shape, strides), dtype=self._dtype, device=self._device)
            return storage.as_strided(shape, strides, offset)
        return torch.empty_strided(shape, strides, dtype=self._dtype, device=self._device)

    def copy(self, ordered: torch.Tensor) -> torch.Tensor:
        """For a shape that only the run could tell. `ordered` has its axes in `order`."""
        if self._dtype.is_complex:
            ordered = torch.complex(ordered[..., 0], ordered[..., 1])
        return _copied(ordered.permute([self.order.index(axis) for axis in range(ordered.ndim)]), self.order)


class Symbols:
    """Finds the values of the trace's symbols among the arguments of a call."""

    def __init__(self, placeholders: Sequence[Node]) -> None:
        self._places: dict[sympy.Expr, tuple[int, int | None]] = {}  # An argument, and its axis if it is a tensor.
        for i, node in enumerate(placeholders):
            example = node.meta.get("val")
            if isinstance(example, torch.SymInt):
                self._places[example.node.expr] = (i, None)
            for axis, size in enumerate(example.shape if isinstance(example, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    self._places.setdefault(size.node.expr, (i, axis))

    def determine(self, expressions: Iterable[sympy.Expr]) -> bool:
        return all(expression.free_symbols <= self._places.keys() for expression in expressions)

    def evaluate(self, expressions: Iterable[sympy.Expr], arguments: Sequence[Any]) -> dict[sympy.Expr, int]:
        known = {
            symbol: arguments[i] if axis is None else arguments[i].shape[axis]
            for symbol, (i, axis) in self._places.items()
        }
        return {e: int(e if e.is_Integer else sympy_interp(PythonReferenceAnalysis, known, e)) for e in expressions}
