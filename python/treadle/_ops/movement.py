"""Ops that rearrange elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from treadle._error import Error, as_integer, as_integers
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Scalar, Shape, Size, to_expr, to_shape, to_size
from treadle._graphs.methods import register_methods
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Axes, Tensor, TensorLike, to_tensor
from treadle._ops.elementwise import promoted
from treadle._running.sparse_arrays import is_sparse


def reshape(x: TensorLike, shape: Shape) -> Tensor:
    """The same elements, in row-major order, in another shape. One dimension may be -1, and is then inferred."""
    return apply_op("reshape", to_tensor(x), to_shape(shape))


def flatten(x: TensorLike) -> Tensor:
    """All the elements as a vector, in row-major order."""
    return reshape(x, -1)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Puts the axes in the order `axes`, or by default reverses them."""
    if is_sparse(x) and (axes is None or tuple(axes) == (1, 0)):
        return x.T
    x = to_tensor(x)
    return apply_op("transpose", x, list(range(x.ndim))[::-1] if axes is None else as_integers(axes, "an axis"))


def squeeze(x: TensorLike, axis: Axes | None = None) -> Tensor:
    """Removes the given axes, which must have size 1. By default, it removes all whose size is fixed at 1."""
    return apply_op("squeeze", to_tensor(x), None if axis is None else as_integers(axis, "an axis"))


def expand_dims(x: TensorLike, axis: Axes) -> Tensor:
    """Inserts an axis of size 1 at each given position of the result."""
    return apply_op("expand_dims", to_tensor(x), as_integers(axis, "an axis"))


def broadcast_to(x: TensorLike, shape: Shape) -> Tensor:
    """Repeats `x` to fill `shape`, by NumPy's rules for broadcasting."""
    with open_step("broadcast_to"):
        return reshape(apply_op("expand", to_tensor(x), to_shape(shape)), shape)


def tile(x: TensorLike, repeats: Shape) -> Tensor:
    """Repeats the whole of `x` along each axis, as many times as `repeats` says."""
    x, counts = to_tensor(x), to_shape(repeats)
    with open_step("tile"):
        x = expand_dims(x, list(range(len(counts) - x.ndim)))
        return apply_op("tile", x, to_shape([1] * (x.ndim - len(counts))) + counts)


def concatenate(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have. Their other dimensions must agree."""
    with open_step("concatenate"):
        return apply_op("concatenate", promoted(*parts), as_integer(axis, "the axis"))


def stack(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    with open_step("stack"):
        return concatenate([expand_dims(x, axis) for x in parts], axis)


def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: Scalar = 0) -> Tensor:
    """Adds elements at the ends of each axis. `pad_width` is a number, a (before, after) pair, or a pair for each axis.
    `mode` is "constant", "edge", "reflect" or "wrap", as in NumPy.
    """
    x, modes = to_tensor(x), ["constant", "edge", "reflect", "wrap"]
    pairs = pad_width if isinstance(pad_width, tuple | list) else (pad_width, pad_width)
    pairs = pairs if all(isinstance(pair, tuple | list) for pair in pairs) else [pairs] * x.ndim
    if mode not in modes or len(pairs) != x.ndim or any(len(pair) != 2 for pair in pairs):
        raise Error(f"pad: needs a mode among {modes} and {x.ndim} pairs of widths, but got {mode!r} and {pad_width!r}")
    before, after = (to_shape([pair[side] for pair in pairs]) for side in (0, 1))
    return apply_op("pad", x, before, after, to_expr(constant_values, x.dtype), modes.index(mode))


def tril(x: TensorLike, k: Size = 0) -> Tensor:
    """The lower triangle of the last two axes, with zeros above diagonal `k`. The main diagonal is 0."""
    return apply_op("triangle", to_tensor(x), to_size(k), False, label="tril")


def triu(x: TensorLike, k: Size = 0) -> Tensor:
    """The upper triangle of the last two axes, with zeros below diagonal `k`. The main diagonal is 0."""
    return apply_op("triangle", to_tensor(x), to_size(k), True, label="triu")


register_methods(flatten, reshape, transpose)
