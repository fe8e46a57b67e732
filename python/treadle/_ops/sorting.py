"""Ops that put elements in order. All are stable, NaN is above every number, and the two zeros are equal."""

from __future__ import annotations

from typing import Any

from treadle import _dtypes
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Size
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor, TensorLike, to_tensor
from treadle._ops.indexing import along, size_from
from treadle._ops.movement import reshape, squeeze


def topk(x: TensorLike, k: Size | Tensor, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` greatest or least elements along an axis, in order, and their positions. `k` may be a tensor."""
    with open_step("topk"):
        tensor, axis = along(x, axis)
        values, positions = apply_op_list("topk", tensor, size_from(k), axis, bool(largest))
        return values, positions


def _in_order(op: str, x: TensorLike, axis: int | None, descending: bool) -> tuple[Tensor, Tensor]:
    with open_step(op):
        tensor, axis = along(x, axis)
        return topk(tensor, tensor.shape[axis], axis, largest=descending)


def sort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The elements in order along an axis. NaN counts as greater than every number."""
    return _in_order("sort", x, axis, descending)[0]


def argsort(x: TensorLike, axis: int | None = -1, *, descending: bool = False) -> Tensor:
    """The positions that would sort an axis. Equal elements keep their order, also with `descending`."""
    return _in_order("argsort", x, axis, descending)[1]


def median(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """As in NumPy: of an even number of elements, the mean of the middle two. It is NaN if any element is."""
    with open_step("median"):
        tensor, own = along(x, axis)
        middle = apply_op("median", tensor if tensor.dtype in _dtypes.FLOATS else tensor.astype("float32"), own, True)
        if axis is None:
            return reshape(middle, [1] * to_tensor(x).ndim * keepdims)
        return middle if keepdims else squeeze(middle, own)


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
) -> Any:
    """The different elements, or slices of an axis, in ascending order. The other results are NumPy's."""
    with open_step("unique"):
        x = to_tensor(x)
        values, index, inverse, counts = apply_op_list("unique", *along(x, axis), True)
        inverse = reshape(inverse, x.shape) if axis is None else inverse
        more = [
            t for t, wanted in [(index, return_index), (inverse, return_inverse), (counts, return_counts)] if wanted
        ]
        return (values, *more) if more else values
