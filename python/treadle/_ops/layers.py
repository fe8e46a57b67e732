"""Layers. Images are (N, C, spatial...), as in PyTorch."""

from __future__ import annotations

from typing import Any

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import as_integer, as_integers
from treadle._graphs.apply import apply_op
from treadle._graphs.sparse import to_sparse
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Axes, Tensor, TensorLike, to_tensor
from treadle._ops import creation, elementwise, movement, products
from treadle._ops.elementwise import Operand
from treadle._running.sparse_arrays import is_sparse


def optional_operand(x: TensorLike | None, dtype: str) -> Tensor | None:
    return None if x is None else elementwise.astype(to_tensor(x), dtype)


def window_of(x: Tensor, size: Axes, stride: Axes, padding: Axes, dilation: Axes, ceil_mode: bool = False) -> object:
    """Each option is a number, or one for each spatial axis. Padding may also list the starts, then the ends."""
    rank = x.ndim - 2

    def per_axis(value: Axes, what: str) -> list[int]:
        return as_integers(value, what) * (1 if isinstance(value, tuple | list) else rank)

    pads = per_axis(padding, "the padding")
    pads *= 2 if len(pads) == rank else 1
    return (
        per_axis(size, "the window size"),
        per_axis(stride, "the stride"),
        per_axis(dilation, "the dilation"),
        pads,
        bool(ceil_mode),
    )


def conv(
    x: TensorLike,
    weight: object,
    bias: TensorLike | None = None,
    *,
    stride: Axes = 1,
    padding: Axes = 0,
    dilation: Axes = 1,
    groups: int = 1,
    out_dtype: DTypeLike | None = None,
) -> Tensor:
    """Convolves `x`, which is (N, C, spatial...), with a dense or sparse `weight` of (outputs, C / groups, window...).
    `out_dtype` is as for `matmul`.
    """
    with open_step("conv"):
        if is_sparse(weight) and groups == 1 and out_dtype is None:
            x, matrix = products.sparse_operands(x, weight)
            return apply_op(
                "sparse_conv", x, matrix, optional_operand(bias, x.dtype), window_of(x, (), stride, padding, dilation)
            )
        x, weight = elementwise.promoted(x, to_sparse(weight).to_dense() if is_sparse(weight) else weight)
        window, working = window_of(x, (), stride, padding, dilation), products.sum_dtype(x.dtype, out_dtype)
        # A float bias joins integer sums only once they are converted.
        is_late = bias is not None and _dtypes.category(to_tensor(bias).dtype) > _dtypes.category(working or x.dtype)
        early = optional_operand(None if is_late else bias, working or x.dtype)
        y = apply_op("conv", x, weight, early, window, as_integer(groups, "groups"), working)
        return products.converted(
            y + movement.reshape(to_tensor(bias), [-1] + [1] * (x.ndim - 2)) if is_late else y, out_dtype
        )


def max_pool(
    x: TensorLike,
    size: Axes,
    *,
    stride: Axes | None = None,
    padding: Axes = 0,
    dilation: Axes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window of `x`, which is (N, C, spatial...). The default stride is the window's size."""
    x = to_tensor(x)
    return apply_op("max_pool", x, window_of(x, size, size if stride is None else stride, padding, dilation, ceil_mode))


def avg_pool(
    x: TensorLike,
    size: Axes,
    *,
    stride: Axes | None = None,
    padding: Axes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `x`, which is (N, C, spatial...). The default stride is the window's size."""
    x = to_tensor(x)
    window = window_of(x, size, size if stride is None else stride, padding, 1, ceil_mode)
    return apply_op("average_pool", x, window, bool(count_include_pad))


def linear(x: TensorLike, weight: object, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, with a dense or sparse `weight`."""
    with open_step("linear"):
        y = products.matmul(x, movement.transpose(weight))
        return y if bias is None else y + bias


def relu(x: Operand) -> Any:
    """`maximum(x, 0)` for each element."""
    return elementwise.maximum(x, 0)


def gelu(x: TensorLike, *, approximate: bool = False) -> Tensor:
    """The Gaussian error linear unit of each element. `approximate` chooses the form with tanh."""
    return apply_op("gelu", to_tensor(x), approximate not in (False, "none"))


def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """`exp(x)`, divided by its sum along `axis`. Large elements do not overflow."""
    return apply_op("softmax", to_tensor(x), as_integers(axis, "the axis"))


def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`. It stays finite where `softmax` underflows to 0."""
    return apply_op("log_softmax", to_tensor(x), as_integers(axis, "the axis"))


def layer_norm(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    axis: int = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises to mean 0 and variance 1 over the axes from `axis` on, then applies `weight` and `bias`."""
    with open_step("layer_norm"):
        x = to_tensor(x)
        scale = optional_operand(1 if weight is None else weight, x.dtype)
        return apply_op(
            "layer_norm", x, scale, optional_operand(bias, x.dtype), as_integer(axis, "the axis"), float(eps)
        )


def batch_norm(
    x: TensorLike,
    mean: TensorLike,
    variance: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel (axis 1) by a stored `mean` and `variance`, then applies `weight` and `bias`."""
    with open_step("batch_norm"):
        mean = to_tensor(mean)
        weight = creation.ones_like(mean) if weight is None else weight
        bias = creation.zeros_like(mean) if bias is None else bias
        return apply_op("batch_norm", *map(to_tensor, (x, weight, bias, mean, variance)), float(eps))
