"""Ops that read or write at positions that data gives."""

from __future__ import annotations

from typing import Any

from treadle._error import Error, as_integer
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, Size, to_index, to_size, wrap
from treadle._graphs.methods import register_methods
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor, TensorLike, to_tensor, use
from treadle._graphs.view import expand_ellipsis
from treadle._ops import elementwise
from treadle._ops.movement import expand_dims, flatten, reshape

FAR = 2**47  # No size is larger.
_REDUCTIONS = {None: None, "none": None, "add": "+", "mul": "*", "min": "min", "max": "max"}


def _indices(indices: TensorLike) -> Tensor:
    tensor = to_tensor(indices)
    is_empty_list = isinstance(indices, list) and not indices
    return (
        elementwise.astype(tensor, "int64")
        if is_empty_list or tensor.dtype in ("uint8", "uint16", "uint32")
        else tensor
    )


def along(x: TensorLike, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and one of its axes, counted from 0. With no axis, the tensor is flattened."""
    tensor, number = (flatten(x), 0) if axis is None else (to_tensor(x), as_integer(axis, "the axis"))
    if not -tensor.ndim <= number < tensor.ndim:
        raise Error(f"axis {number} is out of range for rank {tensor.ndim}")
    return tensor, number % tensor.ndim


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of an axis at `indices`. A negative index counts from the end, and one out of range is an error."""
    with open_step("take"):
        tensor, axis = along(x, axis)
        return apply_op("take_at", tensor, [_indices(indices)], [axis], axis)


def gather_elements(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """The result has the shape of `indices`, each element of which replaces the coordinate on `axis`."""
    with open_step("gather_elements"):
        return apply_op("gather_elements", to_tensor(x), _indices(indices), as_integer(axis, "the axis"))


def gather_nd(x: TensorLike, indices: TensorLike, batch_dims: int = 0) -> Tensor:
    """The last axis of `indices` holds the first coordinates of each slice to take."""
    with open_step("gather_nd"):
        return apply_op("gather_nd", to_tensor(x), _indices(indices), as_integer(batch_dims, "batch_dims"))


def _scatter(
    op: str, x: TensorLike, indices: TensorLike, updates: TensorLike, reduction: str | None, *axis: int
) -> Tensor:
    with open_step(op):
        if reduction not in _REDUCTIONS:
            raise Error(f'the reduction is "add", "mul", "min", "max" or None, not {reduction!r}')
        x = to_tensor(x)
        return apply_op(
            op, x, _indices(indices), elementwise.astype(to_tensor(updates), x.dtype), *axis, _REDUCTIONS[reduction]
        )


def scatter_elements(
    x: TensorLike, indices: TensorLike, updates: TensorLike, axis: int = 0, *, reduction: str | None = None
) -> Tensor:
    """A copy of `x` with `updates` where `gather_elements` would read. Without a reduction, the last one stays."""
    return _scatter("scatter_elements", x, indices, updates, reduction, as_integer(axis, "the axis"))


def scatter_nd(x: TensorLike, indices: TensorLike, updates: TensorLike, *, reduction: str | None = None) -> Tensor:
    """A copy of `x` with `updates` in the slices that `gather_nd` would read."""
    return _scatter("scatter_nd", x, indices, updates, reduction)


def nonzero(x: TensorLike) -> Tensor:
    """The coordinates of the elements that are not zero, as (rank, count)."""
    return apply_op("nonzero", to_tensor(x))


def masked_select(x: TensorLike, mask: TensorLike) -> Tensor:
    """The elements of `x` where `mask` is not zero, as a vector. The two broadcast."""
    return apply_op("masked_select", to_tensor(x), to_tensor(mask))


def compress(condition: TensorLike, x: TensorLike, axis: int | None = None) -> Tensor:
    """The slices of an axis where the vector `condition`, which may be shorter, is not zero."""
    with open_step("compress"):
        tensor, axis = along(x, axis)
        return apply_op("compress", tensor, to_tensor(condition), axis)


def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Tensor:
    """Each slice of an axis, as many times as its entry in `repeats` says. One number serves for all."""
    with open_step("repeat"):
        tensor, axis = along(x, axis)
        return apply_op("repeat_slices", tensor, to_tensor(repeats), axis, label="repeat")


def _slice(x: Tensor, axis: int, item: slice) -> Tensor:
    step = as_integer(1 if item.step is None else item.step, "a slice's step")
    start = size_from((0 if step > 0 else -1) if item.start is None else item.start)
    stop = size_from((FAR if step > 0 else -FAR) if item.stop is None else item.stop)
    if step < 0 and item.start is not None:
        # Going backward from before the beginning gives nothing.
        stop = elementwise.where(start + x.shape[axis] < 0, 0, stop)
    return apply_op("slice", x, axis, start, stop, to_index(step))


def size_from(value: Size | Tensor) -> Expr:
    """A size, which may be the one element of a tensor."""
    if not isinstance(value, Tensor):
        return to_size(value)
    with open_step("size") as step:
        scalar = use(step, reshape(value, ()))
        element = to_index(wrap(step.builder.element(scalar, 0), sources=[step]))
        return wrap(step.builder.to_index(element._expr), sources=[step])


def _operand(item: Any) -> Any:
    """Integers and slices stay as they are."""
    if (
        item is None
        or item is Ellipsis
        or isinstance(item, slice | Expr)
        or (isinstance(item, int) and not isinstance(item, bool))
    ):
        return item
    return _indices(item)


def index(x: Tensor, key: object) -> Tensor:
    """As in NumPy: integers, slices, `None`, `...`, and arrays of integers or bools."""
    with open_step("index"):
        # A mask stands for a row of coordinates on each of its axes.
        items: list[Any] = []
        for item in map(_operand, key if isinstance(key, tuple) else (key,)):
            is_mask = isinstance(item, Tensor) and item.dtype == "bool"
            if is_mask and item.ndim == 0:
                raise Error("a mask needs at least one dimension")
            items += [(item, row) for row in range(item.ndim)] if is_mask else [item]
        items = expand_ellipsis(tuple(items), x.ndim)

        axes: list[int] = []
        arrays: list[Tensor] = []
        for axis, item in enumerate(items):
            if item is None:
                x = expand_dims(x, axis)
            elif isinstance(item, slice):
                x = _slice(x, axis, item)
            elif isinstance(item, tuple):
                axes.append(axis)
                arrays += apply_op_list("mask_indices", x, item[0], axis) if item[1] == 0 else []
            else:
                size = x.shape[axis]
                if isinstance(item, int) and isinstance(size, int) and not -size <= item < size:
                    raise Error(f"index {item} is out of range for a dimension of size {size}")
                axes.append(axis)
                arrays.append(_indices(item))
        if not axes:
            return x
        are_neighbours = axes[-1] - axes[0] < len(axes)
        return apply_op("take_at", x, arrays, axes, axes[0] if are_neighbours else 0)


register_methods(index)
