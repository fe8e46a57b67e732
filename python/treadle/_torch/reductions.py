"""Reductions, scans and sorting."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from treadle import _indexing, _math, _ops, _scan, _sorting, nn
from treadle._compute import loops
from treadle._expr import Expr, to_expr
from treadle._stmt import alloc, let, loop, when
from treadle._tensor import Tensor
from treadle._torch.table import (
    as_tensor,
    at_least_1d,
    choose,
    converts,
    onnx_op,
    result_dtype,
    strict_indices,
    widened,
)
from treadle._view import View


def _axes(x: Tensor, dims: Any) -> list[int]:
    """No axes stand for all."""
    return [] if x.ndim == 0 else [dims] if isinstance(dims, int) else list(dims or range(x.ndim))


def _reduce(function: Any, x: Tensor, dims: Any = None, keeps: bool = False, *_: Any) -> Any:
    return function(as_tensor(x, result_dtype()), _axes(x, dims), keepdims=keeps)


def _reduce_all(function: Any, x: Tensor, *_: Any) -> Any:
    return _reduce(function, x)


def _with_position(largest: bool, x: Tensor, dim: int, keeps: bool) -> Any:
    function = _ops.max if largest else _ops.min
    return function(at_least_1d(x), dim, keepdims=keeps), _position(largest, x, dim, keeps)


def _position(largest: bool, x: Tensor, dim: int | None, keeps: bool) -> Tensor:
    return (_ops.argmax if largest else _ops.argmin)(at_least_1d(x), dim, keepdims=keeps)


def _running_extreme(largest: bool, x: Tensor, dim: int) -> Any:
    x = at_least_1d(x)
    places = _ops.arange(x.shape[dim]).reshape([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)])

    def combine(a: Any, b: Any) -> Any:
        is_later = (b[0] >= a[0] if largest else b[0] <= a[0]) | (b[0] != b[0])
        return tuple(_math.where(is_later, later, earlier) for earlier, later in zip(a, b, strict=True))

    return _scan.associative_scan(combine, (x, _ops.broadcast_to(places, x.shape)), dim)


for _names, _whole, _function in [
    ("sum.dim_IntList", "sum.default", _ops.sum),
    ("mean.dim", "mean.default", _ops.mean),
    ("prod.dim_int", "prod.default", _ops.prod),
    ("amax", "max.default", _ops.max),
    ("amin", "min.default", _ops.min),
]:
    converts(_names)(partial(_reduce, _function))
    converts(_whole)(partial(_reduce_all, _function))
for _name, _largest in [("max", True), ("min", False)]:
    converts(f"{_name}.dim")(partial(_with_position, _largest))
    converts(f"arg{_name}")(partial(_position, _largest))
    converts(f"cum{_name}")(partial(_running_extreme, _largest))


@converts("any")
def _any(x: Tensor, dims: Any = None, keeps: bool = False) -> Any:
    return _ops.any(x, [] if dims == [] else _axes(x, dims), keepdims=keeps)


@converts("var_mean.correction")
def _moments(x: Tensor, dims: Any, correction: Any, keeps: bool) -> Any:
    x, axes = widened(x), _axes(x, dims)
    mean = _ops.mean(x, axes, keepdims=True)
    freedom = _math.maximum(math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction), 0)
    variance = _ops.sum((x - mean) ** 2, axes, keepdims=keeps) / as_tensor(freedom, x.dtype)
    return variance, mean.reshape(variance.shape)


@converts("var.correction")
def _variance(*args: Any) -> Any:
    return _moments(*args)[0]


def norm(x: Tensor, order: float, axes: list[int], keeps: bool = False) -> Any:
    if order == 0:
        return _ops.sum(as_tensor(x != 0, x.dtype), axes, keepdims=keeps)
    if math.isinf(order):
        return _ops.max(abs(x), axes, keepdims=keeps, init=0) if order > 0 else _ops.min(abs(x), axes, keepdims=keeps)
    total = _ops.sum(abs(x) ** order, axes, keepdims=keeps)
    return _math.sqrt(total) if order == 2 else total ** (1 / order)


@converts("linalg_vector_norm")
def _vector_norm(x: Tensor, order: float, dims: Any, keeps: bool, _: Any) -> Any:
    return norm(widened(x), order, _axes(x, dims), keeps)


@converts("_cdist_forward")
def _distances(a: Tensor, b: Tensor, order: float, _: Any) -> Any:
    return norm(widened(a)[..., :, None, :] - widened(b)[..., None, :, :], order, [-1])


@converts("_pdist_forward")
def _distances_within(x: Tensor, order: float) -> Any:
    count = x.shape[0]
    return _indexing.masked_select(_distances(x, x, order, None), _ops.triu(_ops.ones((count, count), "bool"), 1))


@converts("_softmax")
def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return nn.softmax(at_least_1d(x), dim)


@converts("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    return nn.log_softmax(at_least_1d(x), dim)


@converts("cumsum")
def _cumsum(x: Tensor, dim: int, _: Any) -> Tensor:
    return _scan.cumsum(at_least_1d(x), dim, dtype=result_dtype())


@converts("cumprod")
def _cumprod(x: Tensor, dim: int, _: Any) -> Tensor:
    return _scan.cumprod(at_least_1d(x), dim, dtype=result_dtype())


@converts("logcumsumexp")
def _log_cumsum_exp(x: Tensor, dim: int) -> Any:
    return onnx_op("LogCumSumExp", at_least_1d(x), axis=dim)


@converts("topk")
def _topk(x: Tensor, k: Any, dim: int, largest: bool, _: bool) -> Any:
    return _sorting.topk(at_least_1d(x), k if x.ndim else 1, dim, largest=largest)


@converts("sort.default")
def _sort(x: Tensor, dim: int, descending: bool) -> Any:
    return _topk(x, at_least_1d(x).shape[dim], dim, descending, True)


@converts("sort.stable")
def _stable_sort(x: Tensor, _: Any, dim: int, descending: bool) -> Any:
    return _sort(x, dim, descending)


@converts("kthvalue")
def _kth_value(x: Tensor, k: Any, dim: int, keeps: bool) -> Any:
    return [_indexing.take(part, [-1] if keeps else -1, dim) for part in _topk(x, k, dim, False, True)]


@converts("_unique2")
def _unique(x: Tensor, _: bool, has_inverse: bool, has_counts: bool) -> Any:
    values, inverse, counts = _sorting.unique(x, return_inverse=True, return_counts=True)
    return values, inverse if has_inverse else None, counts if has_counts else None


@converts("searchsorted.Tensor searchsorted.Scalar")
def _search_sorted(edges: Tensor, x: Any, _: bool, is_right: bool, side: str | None, order: Any) -> Any:
    """By the same bisection as PyTorch's, so that the two agree even on edges that are out of order."""
    edges = edges if order is None else _indexing.gather_elements(edges, strict_indices(order), -1)
    dtype = _math.common_dtype([edges, x])
    edges, x = as_tensor(edges, dtype), as_tensor(x, dtype)
    count = edges.shape[-1]
    # Each step halves the range.
    steps = count.bit_length() if isinstance(count, int) else _bit_length(count)

    def search(places: View, *index: Expr) -> None:
        low, high = alloc((), "int64"), alloc((), "int64")
        high[()], value = count, let(x[index] if index else to_expr(x))
        with loop(steps), when(low[()] < high[()]):
            middle = let((low[()] + high[()]) >> 1)
            edge = edges[(*index[: edges.ndim - 1], _math.clip(middle, 0, count - 1))]
            is_before = let(edge > value if is_right or side == "right" else edge >= value)
            low[()], high[()] = choose(is_before, low[()], middle + 1), choose(is_before, middle, high[()])
        places[index] = low[()]

    def search_all(places: View) -> None:
        with ExitStack() as nest:
            search(places, *(nest.enter_context(loop(size, kind="parallel")) for size in x.shape))

    return loops(x.shape, "int64", search_all)


def _bit_length(count: Expr) -> Any:
    """Or one more."""
    return to_expr(_math.log(to_expr(count + 1, "float64")) / math.log(2), "int64") + 2


@converts("bucketize")
def _bucketize(x: Any, edges: Tensor, is_int32: bool, is_right: bool) -> Any:
    return _search_sorted(edges, x, is_int32, is_right, None, None)
