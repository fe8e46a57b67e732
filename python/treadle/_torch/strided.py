"""Ops that address a tensor's storage, which a compiled model rebuilds from the strides in the trace."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from treadle._error import Error
from treadle._graphs.expr import Expr
from treadle._graphs.tensor import Tensor
from treadle._kernels.compute import compute
from treadle._ops import indexing, movement
from treadle._torch.memory import axis_order, is_dense, is_view
from treadle._torch.table import as_tensor, converts, current_conversion, current_node, require


def _operand() -> Node:
    node: Node = current_node.get().args[0]
    return node


def _traced(size: int | torch.SymInt) -> Any:
    return current_conversion.get().size(size)


@converts("sym_stride.int")
def _stride(_: Tensor, dim: int) -> Any:
    return _traced(_operand().meta["val"].stride(dim))


@converts("sym_storage_offset")
def _storage_offset(_: Tensor) -> Any:
    return _traced(_operand().meta["val"].storage_offset())


def _has_no_gaps(node: Node) -> bool:
    example = node.meta["val"]
    return isinstance(example, torch.Tensor) and is_dense(example, axis_order(example))


def _in_storage_order(node: Node) -> Tensor:
    if not _has_no_gaps(node):
        raise Error("its operand has gaps in memory, which a compiled model does not have")
    x: Tensor = current_conversion.get().values[node]
    ordered: Tensor = movement.transpose(x, axis_order(node.meta["val"]))
    return ordered.flatten()


def _positions(base: Node, shape: list[Any], strides: list[Any], offset: int | Expr | None) -> Callable[..., Any]:
    """A function from an index of the view to a position among the elements of `base`."""
    start = _traced(_operand().meta["val"].storage_offset()) if offset is None else offset
    start = start - _traced(base.meta["val"].storage_offset())
    last = sum(((size - 1) * stride for size, stride in zip(shape, strides, strict=True)), start)
    count = math.prod(current_conversion.get().values[base].shape)
    require((math.prod(shape) == 0) | ((start >= 0) & (last < count)), "it reaches outside of its operand's elements")
    return lambda *i: sum(map(operator.mul, i, strides), start)


@converts("as_strided")
def _as_strided(x: Tensor, shape: list[Any], strides: list[Any], offset: int | Expr | None) -> Any:
    """It may reach all of the storage, so this reads the earliest tensor without gaps that `x` is a view of."""
    base = node = _operand()
    while is_view(node):
        node = node.all_input_nodes[0]
        if _has_no_gaps(node) and node.meta["val"].dtype == base.meta["val"].dtype:
            base = node
    storage, position = _in_storage_order(base), _positions(base, shape, strides, offset)
    return compute(shape, lambda *i: storage[position(*i)])


@converts("as_strided_scatter")
def _as_strided_scatter(
    x: Tensor, source: Tensor, shape: list[Any], strides: list[Any], offset: int | Expr | None
) -> Any:
    order = axis_order(_operand().meta["val"])
    positions = compute(shape, _positions(_operand(), shape, strides, offset)).flatten()
    storage = indexing.scatter_elements(_in_storage_order(_operand()), positions, as_tensor(source, x.dtype).flatten())
    return movement.transpose(storage.reshape([x.shape[axis] for axis in order]), [*map(order.index, range(x.ndim))])
