"""Ops that make a tensor from sizes and scalars."""

from __future__ import annotations

from typing import Any

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Scalar, Shape, Size, dtype_of_number, is_number, to_expr, to_shape, to_size
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor
from treadle._ops import elementwise


def full(shape: Shape, value: Scalar, dtype: DTypeLike | None = None) -> Tensor:
    """A tensor whose every element is `value`. By default, a Python float gives float32 and an int gives int64."""
    return apply_op("full", to_shape(shape), to_expr(value, None if dtype is None else _dtypes.dtype_name(dtype)))


def zeros(shape: Shape, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: Shape, dtype: DTypeLike = "float32") -> Tensor:
    """A tensor of ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros in the shape of `x`, and by default in its dtype."""
    return full(x.shape, 0, dtype or x.dtype)


def ones_like(x: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """Ones in the shape of `x`, and by default in its dtype."""
    return full(x.shape, 1, dtype or x.dtype)


def arange(
    start: Size | float, stop: Size | float | None = None, step: Size | float = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """A vector from `start` up to but excluding `stop`, or from 0 up to `start`. The bounds may be symbolic sizes."""
    bounds: list[Any] = [
        to_size(b) if isinstance(b, str) else b for b in ((0, start, step) if stop is None else (start, stop, step))
    ]
    name = _dtypes.result_dtype([[dtype_of_number(b) if is_number(b) else to_expr(b).dtype for b in bounds]])
    with open_step("arange"):
        values = apply_op("arange", *(to_expr(b, "float64" if name in _dtypes.FLOATS else name) for b in bounds))
        result: Tensor = elementwise.astype(values, dtype or name)
        return result
