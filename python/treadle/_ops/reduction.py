"""Reductions, of tensors and of the expressions in a `td.compute`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

from treadle import _dtypes
from treadle._error import as_integer, as_integers
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Scalar
from treadle._graphs.methods import register_methods
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Axes, Tensor, TensorLike, to_tensor
from treadle._kernels.compute import ReduceAxis, are_reduce_axes, reduce_expr
from treadle._ops import elementwise
from treadle._ops.elementwise import Operand
from treadle._ops.movement import flatten, reshape

Over: TypeAlias = "Axes | ReduceAxis | Sequence[ReduceAxis]"


def _axes(x: Tensor, axis: object) -> list[int]:
    return list(range(x.ndim)) if axis is None else as_integers(axis, "an axis")


def _reduce(name: str, op: str, x: Operand, axis: Over | None, keepdims: bool, init: Scalar | None) -> Any:
    if are_reduce_axes(axis):
        return reduce_expr(op, cast("Scalar", x), axis, init)
    with open_step(name):
        tensor = to_tensor(x)
        if op in "+*" and tensor.dtype not in _dtypes.FLOATS:
            tensor = elementwise.astype(tensor, "int64")
        result = apply_op("reduce", op, tensor, _axes(tensor, axis), bool(keepdims), label=name)
        combine = {
            "+": elementwise.add,
            "*": elementwise.multiply,
            "min": elementwise.minimum,
            "max": elementwise.maximum,
        }[op]
        return result if init is None else combine(result, init)


def sum(x: Operand, axis: Over | None = None, *, keepdims: bool = False, init: Scalar | None = None) -> Any:
    """The sum of a tensor over the given axes (by default all), or of an expression over `td.reduce_axis` axes. It
    starts from `init`. A tensor of integers or bools gives int64.
    """
    return _reduce("sum", "+", x, axis, keepdims, init)


def prod(x: Operand, axis: Over | None = None, *, keepdims: bool = False, init: Scalar | None = None) -> Any:
    """The product over axes, with the arguments and dtypes of `sum`."""
    return _reduce("prod", "*", x, axis, keepdims, init)


def max(x: Operand, axis: Over | None = None, *, keepdims: bool = False, init: Scalar | None = None) -> Any:
    """The greatest element over axes, with the arguments of `sum`. Over no elements it is `init`, or else the lowest
    value: minus infinity for floats.
    """
    return _reduce("max", "max", x, axis, keepdims, init)


def min(x: Operand, axis: Over | None = None, *, keepdims: bool = False, init: Scalar | None = None) -> Any:
    """The least element over axes, with the arguments of `sum`. Over no elements it is `init`, or else the highest
    value: infinity for floats.
    """
    return _reduce("min", "min", x, axis, keepdims, init)


def any(x: Operand, axis: Over | None = None, *, keepdims: bool = False) -> Any:
    """Whether any element over the given axes (by default all) is not zero."""
    return max(elementwise.astype(x, "bool"), axis, keepdims=keepdims)


def all(x: Operand, axis: Over | None = None, *, keepdims: bool = False) -> Any:
    """Whether every element over the given axes (by default all) is not zero."""
    return min(elementwise.astype(x, "bool"), axis, keepdims=keepdims)


def mean(x: TensorLike, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
    """The mean over the given axes, or by default over all. Integers and bools give float32."""
    with open_step("mean"):
        tensor = to_tensor(x)
        tensor = tensor if tensor.dtype in _dtypes.FLOATS else elementwise.astype(tensor, "float32")
        return apply_op("mean", tensor, _axes(tensor, axis), bool(keepdims))


def _arg_extremum(op: str, x: TensorLike, axis: int | None, keepdims: bool) -> Tensor:
    with open_step(f"arg{op}"):
        if axis is not None:
            return apply_op("arg_extremum", op, to_tensor(x), as_integer(axis, "the axis"), bool(keepdims), False)
        return reshape(_arg_extremum(op, flatten(x), 0, False), [1] * (to_tensor(x).ndim if keepdims else 0))


def argmax(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first greatest element along `axis`, or by default in the flattened tensor."""
    return _arg_extremum("max", x, axis, keepdims)


def argmin(x: TensorLike, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The position of the first least element along `axis`, or by default in the flattened tensor."""
    return _arg_extremum("min", x, axis, keepdims)


register_methods(max, mean, min, sum)
