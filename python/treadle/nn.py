"""Layers. Images are (N, C, spatial...), as in PyTorch."""

from typing import Any

from treadle import _dtypes, _math, _ops, _sparse
from treadle._error import as_integer
from treadle._native import native
from treadle._sparse_arrays import is_sparse
from treadle._step import open_step
from treadle._tensor import Tensor, to_tensor

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool",
    "relu",
    "softmax",
]


def _optional(x: Any, dtype: str) -> Any:
    return native.Value() if x is None else _math.astype(to_tensor(x), dtype)


def _window(x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool = False) -> Any:
    """Each option is a number, or one for each spatial axis. Padding may also list the starts, then the ends."""
    rank = x.ndim - 2

    def per_axis(value: Any, what: str) -> list[int]:
        return _ops.integers(value, what) * (1 if isinstance(value, tuple | list) else rank)

    pads = per_axis(padding, "the padding")
    pads *= 2 if len(pads) == rank else 1
    return native.Builder.Window(
        per_axis(size, "the window size"),
        per_axis(stride, "the stride"),
        per_axis(dilation, "the dilation"),
        pads,
        bool(ceil_mode),
    )


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    out_dtype: Any = None,
) -> Tensor:
    """`weight`, dense or sparse, is (outputs, C / groups, window...). `out_dtype` is as for `matmul`."""
    with open_step("conv"):
        if is_sparse(weight) and groups == 1 and out_dtype is None:
            x, sparse = _sparse.promoted(x, weight)
            return _ops.run_one(
                "sparse_conv", x, sparse, _optional(bias, x.dtype), _window(x, (), stride, padding, dilation)
            )
        x, weight = _ops.promoted(x, _sparse.to_sparse(weight).to_dense() if is_sparse(weight) else weight)
        window, working = _window(x, (), stride, padding, dilation), _ops.sum_dtype(x.dtype, out_dtype)
        # A float bias joins integer sums only once they are converted.
        is_late = bias is not None and _dtypes.category(to_tensor(bias).dtype) > _dtypes.category(working or x.dtype)
        early = _optional(None if is_late else bias, working or x.dtype)
        y = _ops.run("conv", "conv", x, weight, early, window, as_integer(groups, "groups"), working)
        return _ops.converted(y + _ops.reshape(bias, [-1] + [1] * (x.ndim - 2)) if is_late else y, out_dtype)


def max_pool(
    x: Any, size: Any, *, stride: Any = None, padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Tensor:
    x = to_tensor(x)
    return _ops.run_one(
        "max_pool", x, _window(x, size, size if stride is None else stride, padding, dilation, ceil_mode)
    )


def avg_pool(
    x: Any, size: Any, *, stride: Any = None, padding: Any = 0, ceil_mode: bool = False, count_include_pad: bool = True
) -> Tensor:
    x = to_tensor(x)
    window = _window(x, size, size if stride is None else stride, padding, 1, ceil_mode)
    return _ops.run_one("average_pool", x, window, bool(count_include_pad))


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """x @ weight.T + bias"""
    with open_step("linear"):
        y = _ops.matmul(x, _ops.transpose(weight))
        return y if bias is None else y + bias


def relu(x: Any) -> Any:
    return _math.maximum(x, 0)


def gelu(x: Any, *, approximate: bool = False) -> Tensor:
    """`approximate` chooses the form with tanh."""
    return _ops.run_one("gelu", to_tensor(x), approximate not in (False, "none"))


def softmax(x: Any, axis: int = -1) -> Tensor:
    return _ops.run_one("softmax", to_tensor(x), _ops.integers(axis, "the axis"))


def log_softmax(x: Any, axis: int = -1) -> Tensor:
    return _ops.run_one("log_softmax", to_tensor(x), _ops.integers(axis, "the axis"))


def layer_norm(x: Any, weight: Any = None, bias: Any = None, *, axis: int = -1, eps: float = 1e-5) -> Tensor:
    """Normalises over the axes from `axis` on."""
    with open_step("layer_norm"):
        x = to_tensor(x)
        scale = _optional(1 if weight is None else weight, x.dtype)
        result: Tensor = _ops.run(
            "layer_norm", "layer_norm", x, scale, _optional(bias, x.dtype), as_integer(axis, "the axis"), float(eps)
        )[0]
        return result


def batch_norm(x: Any, mean: Any, variance: Any, weight: Any = None, bias: Any = None, *, eps: float = 1e-5) -> Tensor:
    """With stored statistics."""
    with open_step("batch_norm"):
        mean = to_tensor(mean)
        weight = _ops.ones_like(mean) if weight is None else weight
        bias = _ops.zeros_like(mean) if bias is None else bias
        return _ops.run_one("batch_norm", *map(to_tensor, (x, weight, bias, mean, variance)), float(eps))
