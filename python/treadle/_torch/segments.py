"""Ops over rows that come in groups: bags, bins, scatters that fold, and the products of experts."""

import math
from typing import Any

import numpy as np

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Expr
from treadle._graphs.tensor import Tensor
from treadle._ops import creation, elementwise, indexing, movement, products, reduction, scans
from treadle._torch.table import (
    as_tensor,
    at_least_1d,
    axis_of,
    converts,
    element_of,
    require,
    result_dtype,
    strict_indices,
    widened,
)
from treadle._torch.tensors import along_axis, scatter


def _identity(how: str, dtype: str) -> float:
    if how not in ("amax", "amin"):
        return int(how == "prod")
    if dtype == "bool":
        return how == "amin"
    low, high = (-math.inf, math.inf) if dtype in _dtypes.FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if how == "amax" else high


@converts("scatter_reduce.two")
def _scatter_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, how: str, includes_own: bool) -> Any:
    counts = scatter(creation.zeros(x.shape, "int64"), dim, indices, 1, "add").reshape(x.shape)
    start = x if includes_own else creation.full(x.shape, _identity(how, x.dtype), x.dtype)
    result = scatter(start, dim, indices, source, how).reshape(x.shape)
    if how == "mean":
        terms = as_tensor(counts + 1 if includes_own else elementwise.maximum(counts, 1), x.dtype)
        result = result / terms if x.dtype in _dtypes.FLOATS else result // terms
    return result if includes_own else elementwise.where(counts > 0, result, x)


@converts("index_reduce")
def _index_reduce(x: Tensor, dim: int, indices: Tensor, source: Tensor, how: str, includes_own: bool) -> Any:
    dim, source = axis_of(x, dim), at_least_1d(source)
    return _scatter_reduce(
        at_least_1d(x), dim, along_axis(at_least_1d(indices), dim, source.shape), source, how, includes_own
    )


@converts("bincount")
def _bincount(x: Tensor, weights: Tensor | None, least: int | Expr) -> Tensor:
    is_empty = isinstance(x.shape[0], int) and x.shape[0] == 0
    if weights is not None and result_dtype() == "int64" and not is_empty:
        raise Error("this release of PyTorch traces sums of weights as integers; upgrade it")
    bins = as_tensor(x, "int64")
    highest = element_of(reduction.max(movement.pad(bins, (0, 1), constant_values=-1)))
    return scatter(
        creation.zeros([elementwise.maximum(highest + 1, least)], result_dtype()),
        0,
        bins,
        1 if weights is None else weights,
        "add",
    )


@converts("histc")
def _histogram(x: Tensor, bins: int, least: float, most: float) -> Any:
    x = widened(x).flatten()
    low, high = (as_tensor(bound, x.dtype) for bound in (least, most))
    if least == most:
        # An empty tensor has no range of its own.
        low, high = (
            elementwise.where(x.shape[0] > 0, own(x), given)
            for own, given in [(reduction.min, low), (reduction.max, high)]
        )
        low, high = elementwise.where(low == high, low - 1, low), elementwise.where(low == high, high + 1, high)
    require(
        element_of((elementwise.abs(low) < math.inf) & (elementwise.abs(high) < math.inf) & (low < high)),
        "the range of a histogram must be finite, and rise",
    )
    own = elementwise.minimum(as_tensor((x - low) * bins / (high - low), "int64"), bins - 1)
    # One more bin takes what is outside the range.
    return scatter(
        creation.zeros([bins + 1], "int64"), 0, elementwise.where((x >= low) & (x <= high), own, bins), 1, "add"
    )[:bins]


def _fold(x: Tensor, offsets: Tensor, reducer: str) -> Tensor:
    return apply_op("fold_segments", x, offsets, {"add": "+", "mul": "*"}.get(reducer, reducer))


@converts("segment_reduce")
def _segment_reduce(
    x: Tensor,
    how: str,
    lengths: Tensor | None,
    _: object,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    start: float | None,
) -> Any:
    if offsets is None:
        assert lengths is not None
        offsets = movement.pad(scans.cumsum(lengths, -1), [(0, 0)] * (lengths.ndim - 1) + [(1, 0)])
        if not unsafe:
            require(
                element_of(reduction.all(offsets[..., -1] == x.shape[axis])),
                f"the lengths must add up to the size of axis {axis}",
            )
    reducer = {"sum": "add", "mean": "add", "prod": "mul"}.get(how, how)
    result = _fold(widened(x), offsets, reducer)
    if start is not None:
        combine = {
            "add": elementwise.add,
            "mul": elementwise.multiply,
            "max": elementwise.maximum,
            "min": elementwise.minimum,
        }
        result = combine[reducer](result, widened(start))
    if how != "mean":
        return result
    counts = movement.expand_dims(offsets[..., 1:] - offsets[..., :-1], list(range(offsets.ndim, x.ndim)))
    return result / widened(counts if start is None else elementwise.maximum(counts, 1))


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool,
    mode: int,
    _sparse: bool,
    weights: Tensor | None,
    has_end: bool,
    skipped: int,
) -> Any:
    """The modes are sum, mean and max."""
    rows = widened(indexing.take(table, strict_indices(indices), 0))
    rows = rows if weights is None else rows * weights[:, None]
    bounds = as_tensor(offsets, "int64")
    bounds = bounds if has_end else movement.concatenate([bounds, creation.full(1, indices.shape[0])])
    counts = bounds[1:] - bounds[:-1]
    if skipped >= 0:
        rows = elementwise.where((indices != skipped)[:, None], rows, -math.inf if mode == 2 else 0)
        counts = _fold(as_tensor(indices != skipped, "int64"), bounds, "add")
    result = _fold(rows, bounds, "max" if mode == 2 else "add")
    if mode == 1:
        result = result / widened(elementwise.maximum(counts, 1))[:, None]
    return elementwise.where(counts[:, None] > 0, result, 0) if mode == 2 else result, None, None, None


@converts("_grouped_mm transformers.grouped_mm_fallback")
def _grouped_product(rows: Tensor, stack: Tensor, ends: Tensor | None, bias: Tensor | None = None, *_: object) -> Any:
    """Rows past the last group give zeros."""
    if bias is not None or stack.ndim != 3 or rows.ndim != (3 if ends is None else 2):
        raise Error("only groups of rows, each with a matrix of its own and no bias, are supported")
    if ends is None:
        return products.matmul(rows, stack)
    ends = as_tensor(ends, "int64")
    require(ends.shape[0] == stack.shape[0], "there must be an offset for each matrix")
    starts = movement.pad(ends[:-1], (1, 0))
    require(
        element_of(reduction.all((starts <= ends) & (ends <= rows.shape[0]))),
        "the offsets must rise, from 0 to at most the number of rows",
    )
    numbers = creation.arange(rows.shape[0])[:, None]
    picks = reduction.sum(as_tensor(ends[:-1] <= numbers, "int64"), 1)
    return elementwise.where(numbers < ends[-1:], apply_op("picked_matmul", rows, stack, picks), 0)
