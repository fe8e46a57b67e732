"""Reductions, scans and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from treadle._error import Error
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, to_expr
from treadle._graphs.tensor import Tensor
from treadle._graphs.view import View
from treadle._kernels.builder import alloc, let, loop, when
from treadle._kernels.compute import compute, loops
from treadle._ops import creation, elementwise, indexing, layers, movement, reduction, scans, sorting
from treadle._torch.table import (
    as_tensor,
    at_least_1d,
    choose,
    converts,
    current_node,
    result_dtype,
    strict_indices,
    widened,
)


def _axes(x: Tensor, dims: int | list[int] | None) -> list[int]:
    """No axes stand for all."""
    return [] if x.ndim == 0 else [dims] if isinstance(dims, int) else list(dims or range(x.ndim))


def _reduce(
    function: Callable[..., Tensor], x: Tensor, dims: int | list[int] | None = None, keeps: bool = False, *_: object
) -> Tensor:
    return function(as_tensor(x, result_dtype()), _axes(x, dims), keepdims=keeps)


def _reduce_all(function: Callable[..., Tensor], x: Tensor, *_: object) -> Tensor:
    return _reduce(function, x)


def _with_position(largest: bool, x: Tensor, dim: int, keeps: bool) -> tuple[Tensor, Tensor]:
    function = reduction.max if largest else reduction.min
    return function(at_least_1d(x), dim, keepdims=keeps), _position(largest, x, dim, keeps)


def _position(largest: bool, x: Tensor, dim: int | None, keeps: bool) -> Tensor:
    return (reduction.argmax if largest else reduction.argmin)(at_least_1d(x), dim, keepdims=keeps)


def _running_extreme(largest: bool, x: Tensor, dim: int) -> Any:
    x = at_least_1d(x)
    places = creation.arange(x.shape[dim]).reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])

    def combine(a: tuple[Expr, Expr], b: tuple[Expr, Expr]) -> Any:
        is_later = (b[0] >= a[0] if largest else b[0] <= a[0]) | (b[0] != b[0])
        return tuple(elementwise.where(is_later, later, earlier) for earlier, later in zip(a, b, strict=True))

    return scans.associative_scan(combine, (x, movement.broadcast_to(places, x.shape)), dim)


for _names, _whole, _function in [
    ("sum.dim_IntList", "sum.default", reduction.sum),
    ("mean.dim", "mean.default", reduction.mean),
    ("prod.dim_int", "prod.default", reduction.prod),
    ("amax", "max.default", reduction.max),
    ("amin", "min.default", reduction.min),
]:
    converts(_names)(partial(_reduce, _function))
    converts(_whole)(partial(_reduce_all, _function))
for _name, _largest in [("max", True), ("min", False)]:
    converts(f"{_name}.dim")(partial(_with_position, _largest))
    converts(f"arg{_name}")(partial(_position, _largest))
    converts(f"cum{_name}")(partial(_running_extreme, _largest))


@converts("any")
def _any(x: Tensor, dims: int | list[int] | None = None, keeps: bool = False) -> Any:
    return reduction.any(x, [] if dims == [] else _axes(x, dims), keepdims=keeps)


@converts("var_mean.correction")
def _moments(x: Tensor, dims: int | list[int] | None, correction: float | None, keeps: bool) -> Any:
    x, axes = widened(x), _axes(x, dims)
    mean, biased = apply_op_list("moments", x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = elementwise.maximum(count - (1 if correction is None else correction), 0)
    variance = biased * (as_tensor(count, x.dtype) / as_tensor(freedom, x.dtype))
    return (variance, mean) if keeps else (movement.squeeze(variance, axes), movement.squeeze(mean, axes))


@converts("var.correction")
def _variance(*args: Any) -> Any:
    return _moments(*args)[0]


def norm(x: Tensor, order: float, axes: list[int], keeps: bool = False) -> Any:
    if order == 0:
        return reduction.sum(as_tensor(x != 0, x.dtype), axes, keepdims=keeps)
    if math.isinf(order):
        return (
            reduction.max(abs(x), axes, keepdims=keeps, init=0)
            if order > 0
            else reduction.min(abs(x), axes, keepdims=keeps)
        )
    if order == 2:
        return apply_op("norm", x, 2, True, axes, bool(keeps))
    return reduction.sum(abs(x) ** order, axes, keepdims=keeps) ** (1 / order)


@converts("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: int | list[int] | None, keeps: bool, _: object) -> Any:
    return norm(widened(x), order, _axes(x, dims), keeps)


@converts("_cdist_forward")
def _distances(a: Tensor, b: Tensor, order: float, _: object) -> Any:
    return norm(widened(a)[..., :, None, :] - widened(b)[..., None, :, :], order, [-1])


@converts("_pdist_forward")
def _distances_within(x: Tensor, order: float) -> Tensor:
    count = x.shape[0]
    return indexing.masked_select(
        _distances(x, x, order, None), movement.triu(creation.ones((count, count), "bool"), 1)
    )


@converts("_softmax")
def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return layers.softmax(at_least_1d(x), dim)


@converts("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return layers.log_softmax(at_least_1d(x), dim)


@converts("cumsum")
def _cumsum(x: Tensor, dim: int, _: object) -> Tensor:
    return scans.cumsum(at_least_1d(x), dim, dtype=result_dtype())


@converts("cumprod")
def _cumprod(x: Tensor, dim: int, _: object) -> Tensor:
    return scans.cumprod(at_least_1d(x), dim, dtype=result_dtype())


@converts("logcumsumexp")
def _log_cumsum_exp(x: Tensor, dim: int) -> Tensor:
    return apply_op("log_cumsum_exp", at_least_1d(x), dim)


@converts("topk")
def _topk(x: Tensor, k: int | Expr, dim: int, largest: bool, _: bool) -> tuple[Tensor, Tensor]:
    return sorting.topk(at_least_1d(x), k if x.ndim else 1, dim, largest=largest)


@converts("sort.default")
def _sort(x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _topk(x, at_least_1d(x).shape[dim], dim, descending, True)


@converts("sort.stable")
def _stable_sort(x: Tensor, _: object, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _sort(x, dim, descending)


@converts("median.default median.dim")
def _median(x: Tensor, dim: int | None = None, keeps: bool = False) -> Tensor | list[Tensor]:
    results = apply_op_list("median", *indexing.along(at_least_1d(x), dim), False)
    return (
        results[0].reshape(()) if dim is None else [each if keeps else movement.squeeze(each, dim) for each in results]
    )


@converts("kthvalue")
def _kth_value(x: Tensor, k: int | Expr, dim: int, keeps: bool) -> list[Tensor]:
    return [indexing.take(part, [-1] if keeps else -1, dim) for part in _topk(x, k, dim, False, True)]


def _merge_runs(
    x: Tensor, dim: int | None, sorts: bool, has_inverse: bool, has_counts: bool
) -> tuple[Tensor | None, ...]:
    """What the trace leaves empty is left out."""
    examples = current_node.get().meta["val"]
    if (has_inverse or has_counts) and examples[1].dtype != torch.int64:
        raise Error("this release of PyTorch traces the inverse and the counts with the wrong dtype; upgrade it")
    values, _, inverse, counts = apply_op_list("merge_runs", *indexing.along(at_least_1d(x), dim), sorts)
    if dim is None:
        inverse = inverse.reshape(x.shape)
    elif examples[0].is_cpu:
        has_inverse = has_counts = True
    return values, inverse if has_inverse else None, counts if has_counts else None


@converts("_unique2")
def _unique(x: Tensor, _: bool, has_inverse: bool, has_counts: bool) -> tuple[Tensor | None, ...]:
    return _merge_runs(x, None, True, has_inverse, has_counts)


@converts("_unique")
def _unique_without_counts(x: Tensor, _: bool, has_inverse: bool) -> tuple[Tensor | None, ...]:
    return _merge_runs(x, None, True, has_inverse, False)[:2]


@converts("unique_dim")
def _unique_slices(x: Tensor, dim: int, _: bool, has_inverse: bool, has_counts: bool) -> tuple[Tensor | None, ...]:
    return _merge_runs(x, dim, True, has_inverse, has_counts)


@converts("unique_consecutive")
def _unique_consecutive(x: Tensor, has_inverse: bool, has_counts: bool, dim: int | None) -> tuple[Tensor | None, ...]:
    return _merge_runs(x, dim, False, has_inverse, has_counts)


@converts("mode")
def _mode(x: Tensor, dim: int, keeps: bool) -> list[Tensor]:
    """Of the values that are most frequent the least, and its last position."""
    x, dim = indexing.along(at_least_1d(x), dim)
    values, positions = _sort(x, dim, False)

    def start(*i: Expr) -> Any:
        return elementwise.where(
            values[i] != values[(*i[:dim], elementwise.maximum(i[dim] - 1, 0), *i[dim + 1 :])], i[dim], 0
        )

    starts = scans.associative_scan(elementwise.maximum, compute(x.shape, start), dim)
    end = reduction.argmax(compute(x.shape, lambda *i: i[dim] - starts[i]), dim, keepdims=True)
    results = [indexing.gather_elements(each, end, dim) for each in (values, positions)]
    return [each if keeps else movement.squeeze(each, dim) for each in results]


@converts("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    edges: Tensor, x: Tensor | float, _: bool, is_right: bool, side: str | None, order: Tensor | None
) -> Any:
    """By the same bisection as PyTorch's, so that the two agree even on edges that are out of order."""
    edges = edges if order is None else indexing.gather_elements(edges, strict_indices(order), -1)
    dtype = elementwise.common_dtype([edges, x])
    edges, x = as_tensor(edges, dtype), as_tensor(x, dtype)
    count = edges.shape[-1]
    # Each step halves the range.
    steps = count.bit_length() if isinstance(count, int) else _bit_length(count)

    def search(places: View, *index: Expr) -> None:
        low, high = alloc((), "int64"), alloc((), "int64")
        high[()], value = count, let(x[index] if index else to_expr(x))
        with loop(steps), when(low[()] < high[()]):
            middle = let((low[()] + high[()]) >> 1)
            edge = edges[(*index[: edges.ndim - 1], elementwise.clip(middle, 0, count - 1))]
            is_before = let(edge > value if is_right or side == "right" else edge >= value)
            low[()], high[()] = choose(is_before, low[()], middle + 1), choose(is_before, middle, high[()])
        places[index] = low[()]

    def search_all(places: View) -> None:
        with ExitStack() as nest:
            search(places, *(nest.enter_context(loop(size, kind="parallel")) for size in x.shape))

    return loops(x.shape, "int64", search_all)


def _bit_length(count: Expr) -> Any:
    """Or one more."""
    return to_expr(elementwise.log(to_expr(count + 1, "float64")) / math.log(2), "int64") + 2


@converts("bucketize")
def _bucketize(x: Tensor | float, edges: Tensor, is_int32: bool, is_right: bool) -> Any:
    return search_sorted(edges, x, is_int32, is_right, None, None)
