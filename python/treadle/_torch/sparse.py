"""Sparse matrices that come as inputs, or that a module makes. Products keep them sparse.

A converter that is not in the table here gets such an operand as a dense tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from treadle._error import Error
from treadle._graphs import sparse
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import to_shape
from treadle._graphs.tensor import Tensor
from treadle._ops import creation, elementwise, indexing, movement, reduction, scans, sorting
from treadle._torch.sparse_tracing import SPARSE_INPUT
from treadle._torch.table import as_tensor, converts, current_node, element_of, look_up, require, result_dtype, widened

_KEEP_SPARSE: dict[str, Callable[..., Any]] = {}
_converts_sparse = partial(converts, table=_KEEP_SPARSE)


def is_sparse_input(node: Node) -> bool:
    return node.meta["val"].layout != torch.strided or any(user.target is SPARSE_INPUT for user in node.users)


def as_dense(x: Any) -> Any:
    if isinstance(x, list):
        return [*map(as_dense, x)]
    return x.to_dense() if isinstance(x, sparse.Tensor) else x


def convert(converter: Callable[..., Any], arguments: list[Any]) -> Any:
    """Calls an op's converter, or its sparse form. That may return `NotImplemented` for some arguments."""
    ranks = {x.ndim for x in arguments if isinstance(x, sparse.Tensor)}
    own = ranks == {2} and look_up(str(current_node.get().target), _KEEP_SPARSE)
    result = own(*arguments) if own else NotImplemented
    return converter(*as_dense(arguments)) if result is NotImplemented else result


def _with_values(a: sparse.Tensor, values: Tensor) -> sparse.Tensor:
    return sparse.Tensor(a.name, to_shape(a.shape), [as_tensor(values, result_dtype()), a.indices, a.indptr])


@_converts_sparse("treadle.sparse_input alias clone detach _to_copy")
def _same(a: sparse.Tensor, *_: object) -> sparse.Tensor:
    return a if a.dtype == result_dtype() else _with_values(a, a.data)


@_converts_sparse("sym_size.int _assert_tensor_metadata")
def _query(a: sparse.Tensor, *arguments: object) -> Any:
    return look_up(str(current_node.get().target))(a, *arguments)


@_converts_sparse("permute")
def _permute(a: sparse.Tensor, axes: list[int]) -> sparse.Tensor:
    return a.T if axes[0] % 2 else a


@_converts_sparse("mm addmm _sparse_addmm")
def _product(*arguments: Any) -> Any:
    """Only the first sparse factor stays so."""
    first = 0 if len(arguments) == 2 else 1
    kept = first if isinstance(arguments[first], sparse.Tensor) else first + 1
    return look_up(str(current_node.get().target))(*(x if i == kept else as_dense(x) for i, x in enumerate(arguments)))


@_converts_sparse("linear")
def _linear(x: Any, weight: Any, bias: Tensor | None) -> Any:
    return look_up("aten.linear")(x, as_dense(weight) if isinstance(x, sparse.Tensor) else weight, bias)


def _rows_of(a: sparse.Tensor) -> Tensor:
    """For each entry. A row starts after all the entries before it, so this counts the starts up to each."""
    count = a.data.shape[0]
    starts = indexing.scatter_elements(
        creation.zeros([count + 1], "int64"), a.indptr[1:], creation.ones([a.shape[0]], "int64"), reduction="add"
    )
    rows: Tensor = scans.cumsum(starts)[:count]
    return rows


def _at_entries(a: sparse.Tensor, x: Any) -> Any:
    """The elements of a number or a dense tensor that meet the entries."""
    return movement.broadcast_to(x, a.shape)[_rows_of(a), a.indices] if isinstance(x, Tensor) and x.ndim else x


@_converts_sparse("mul div.Tensor div.Scalar neg abs")
def _scale(*operands: Any) -> Any:
    """The entries stay where they are, unless the matrix is broadcast or meets another."""
    node, a = current_node.get(), next(x for x in operands if isinstance(x, sparse.Tensor))
    is_broadcast = str(node.meta["val"].shape) != str(node.args[operands[0] is not a].meta["val"].shape)
    if is_broadcast or any(isinstance(x, sparse.Tensor) and x is not a for x in operands):
        return NotImplemented
    values = (a.data if x is a else _at_entries(a, x) for x in operands)
    return _with_values(a, look_up(str(current_node.get().target))(*values))


@_converts_sparse("sum.dim_IntList sum.default")
def _sum(a: sparse.Tensor, dims: list[int] | None = None, *_: object) -> Any:
    axes = {dim % 2 for dim in dims} if isinstance(dims, list) and dims else {0, 1}
    shape = [1 if axis in axes else size for axis, size in enumerate(a.shape)]
    if len(axes) == 2:
        sums = reduction.sum(widened(a.data))
    else:
        a = a.T if 0 in axes else a
        sums = apply_op("fold_segments", widened(a.data), a.indptr, "+")
    return sums.reshape(shape) if current_node.get().meta["val"].ndim == 2 else sums


@_converts_sparse("treadle.entries")
def _entries(a: sparse.Tensor) -> list[Tensor]:
    return [a.data, _rows_of(a), a.indices, a.indptr]


@_converts_sparse("treadle.reduce_rows")
def _reduce_rows(a: sparse.Tensor, x: Tensor, how: str) -> Any:
    """Over the entries of each row. One that has none gives zeros."""
    counts = (a.indptr[1:] - a.indptr[:-1])[:, None]
    if how == "mean":
        return a @ widened(x) / widened(elementwise.maximum(counts, 1))
    if how not in ("max", "amax", "min", "amin"):
        raise Error(f'the reduction is "sum", "mean", "amax" or "amin", not {how!r}')
    terms = widened(a.data)[:, None] * widened(indexing.take(x, a.indices, 0))
    return elementwise.where(counts > 0, apply_op("fold_segments", terms, a.indptr, how[-3:]), 0)


@converts("treadle.sparse_input treadle.entries treadle.reduce_rows")
def _needs_entries(*_: object) -> None:
    raise Error("the entries of this sparse matrix are not known, because an op before it made it dense")


@converts("treadle.from_rows")
def _from_rows(starts: Tensor, columns: Tensor, values: Tensor, shape: list[Any]) -> sparse.Tensor:
    matrix = sparse.Tensor(current_node.get().name, to_shape(shape), [values, columns, starts])
    apply_op_list("check_sparse", matrix._as_argument(values.dtype))
    # Readers of its parts must need this step, which holds the check.
    return sparse.Tensor(matrix.name, to_shape(shape), [part[:] for part in (values, columns, starts)])


@converts("treadle.from_coordinates")
def _from_coordinates(indices: Tensor, values: Tensor, shape: list[Any]) -> sparse.Tensor:
    """The entries are sorted, and those at one place are added up."""
    rows, columns = as_tensor(indices[0], "int64"), as_tensor(indices[1], "int64")
    is_inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    require(element_of(reduction.all(is_inside)), "an index is outside of the sparse matrix")
    places, firsts, owners = sorting.unique(rows * shape[1] + columns, return_index=True, return_inverse=True)
    sums = indexing.scatter_elements(creation.zeros(places.shape, values.dtype), owners, values, reduction="add")
    counts = indexing.scatter_elements(
        creation.zeros([shape[0] + 1], "int64"), rows[firsts] + 1, creation.ones(places.shape, "int64"), reduction="add"
    )
    return sparse.Tensor(current_node.get().name, to_shape(shape), [sums, columns[firsts], scans.cumsum(counts)])


@converts("_sparse_coo_tensor_with_dims_and_tensors")
def _sparse_coo_tensor(
    axes: int, dense_axes: int, shape: list[Any], indices: Tensor, values: Tensor, *_: object
) -> Any:
    if (axes, dense_axes) != (2, 0):
        raise Error("a sparse tensor that the module makes must be a matrix of numbers")
    return _from_coordinates(indices, as_tensor(values, result_dtype()), shape)
