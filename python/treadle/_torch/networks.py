"""Products, windows, norms, attention and torchvision's ops."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._decomp.decompositions import _fused_rms_norm

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import Expr, to_index, to_shape
from treadle._graphs.tensor import Tensor
from treadle._kernels.compute import ReduceAxis, compute, reduce_axis
from treadle._ops import boxes, creation, elementwise, indexing, layers, movement, products, reduction
from treadle._torch.table import as_tensor, converts, current_node, fixed, number, require, widened

converts("mm bmm")(products.matmul)


@converts("addmm _sparse_addmm")
def _addmm(addend: Tensor, a: Tensor, b: Tensor, beta: float | Expr, alpha: float | Expr) -> Any:
    product = products.matmul(a, b, out_dtype=_dtypes.accumulator(a.dtype))
    product = product if alpha == 1 else product * as_tensor(alpha, product.dtype)
    return product if beta == 0 else product + (addend if beta == 1 else widened(addend) * widened(beta))


@converts("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    product = products.matmul(x, weight.T, out_dtype=_dtypes.accumulator(x.dtype))
    return product if bias is None else product + bias


def _per_axis(values: list[int], rank: int) -> list[int]:
    return fixed(values if len(values) == rank else values * rank, "a window")


@converts("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    pads: list[int],
    dilation: list[int],
    transposes: bool,
    extra: list[int],
    groups: int,
) -> Tensor:
    rank = weight.ndim - 2
    stride, pads, dilation, extra = (_per_axis(values, rank) for values in (stride, pads, dilation, extra))
    if not transposes:
        return layers.conv(x, weight, bias, stride=stride, padding=pads, dilation=dilation, groups=groups)
    return apply_op(
        "conv_transpose", x, weight, bias, layers.window_of(x, (), stride, pads, dilation), groups, extra, []
    )


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank + 2 else movement.expand_dims(x, 0)


def _like(x: Tensor, result: Tensor) -> Tensor:
    """Without the batch, if `x` has none."""
    return result if result.ndim == x.ndim else movement.squeeze(result, 0)


def _max_pool(
    rank: int, x: Tensor, size: list[int], stride: list[int], pads: list[int], dilation: list[int], ceils: bool
) -> tuple[Tensor, Tensor]:
    size, stride, pads, dilation = (_per_axis(values, rank) for values in (size, stride or size, pads, dilation))
    image = _batched(x, rank)
    window = layers.window_of(image, size, stride, pads, dilation, ceils)
    maxima = apply_op("max_pool", image, window)
    return _like(x, maxima), _like(x, apply_op("max_pool_positions", image, maxima, window, False))


def _average_pool(
    rank: int, x: Tensor, size: list[int], stride: list[int], pads: list[int], ceils: bool, counts: bool, by: int | None
) -> Any:
    size, stride, pads = (_per_axis(values, rank) for values in (size, stride or size, pads))
    image = as_tensor(_batched(x, rank), x.dtype if x.dtype in _dtypes.FLOATS else "float64")
    if by is None:
        return _like(
            x, layers.avg_pool(image, size, stride=stride, padding=pads, ceil_mode=ceils, count_include_pad=counts)
        )
    return _like(x, apply_op("sum_pool", image, layers.window_of(image, size, stride, pads, 1, ceils)) / by)


def _adaptive_pool(x: Tensor, sizes: list[int | Expr], function: Callable[..., Expr]) -> Any:
    """`function` takes the result's indices, an element of its window, the window's axes, and their count."""
    rank = len(sizes)

    def element(*i: Expr) -> Any:
        spans = [
            (at * length // size, ((at + 1) * length + size - 1) // size)
            for at, size, length in zip(i[-rank:], sizes, x.shape[-rank:], strict=True)
        ]
        axes = [reduce_axis(span) for span in spans]
        return function(i, x[(*i[:-rank], *axes)], axes, math.prod(end - start for start, end in spans))

    return compute((*x.shape[:-rank], *sizes), element)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, sizes: list[int | Expr]) -> Any:
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return reduction.mean(x, list(range(-len(sizes), 0)), keepdims=True)
    return _adaptive_pool(widened(x), sizes, lambda _, term, axes, count: reduction.sum(term, axes) / count)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(x: Tensor, sizes: list[int | Expr]) -> Any:
    maxima = _adaptive_pool(x, sizes, lambda _, term, axes, count: reduction.max(term, axes))

    def position(i: tuple[Expr, ...], term: Expr, axes: list[ReduceAxis], _: object) -> Any:
        place = 0
        for axis, length in zip(axes, x.shape[-len(sizes) :], strict=True):
            place = place * length + axis
        return reduction.min(elementwise.where((term == maxima[i]) | (term != term), place, indexing.FAR), axes)

    return maxima, _adaptive_pool(x, sizes, position)


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@converts("col2im")
def _fold(
    columns: Tensor, sizes: list[int | Expr], size: list[int], dilation: list[int], pads: list[int], stride: list[int]
) -> Tensor:
    window = fixed(size, "a window"), stride, dilation, pads * 2, False
    result = apply_op("fold_columns", _batched(columns, 1), to_shape(sizes), window)
    return result if columns.ndim == 3 else movement.squeeze(result, 0)


def _grid_sample(x: Tensor, grid: Tensor, mode: int, border: int, aligns: bool) -> Tensor:
    # PyTorch numbers the filters linear, nearest, cubic. Treadle has nearest first.
    return apply_op("grid_sample", x, grid, [1, 0, 2][mode], border, aligns)


converts("grid_sampler_2d grid_sampler_3d")(_grid_sample)


@converts("native_layer_norm")
def _layer_norm(
    x: Tensor, shape: list[int | Expr], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    x, scale = widened(x), widened(1 if weight is None else weight)
    return apply_op_list("layer_norm", x, scale, layers.optional_operand(bias, x.dtype), -len(shape), float(eps))


def _rms_norm(x: Any, shape: list[int], weight: Any = None, eps: float | None = None) -> Any:
    """On CUDA, an export would stop at PyTorch's fused kernel."""
    return _fused_rms_norm(x, shape, weight, eps)[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten.rms_norm.default: _rms_norm}


def _or_full(x: Tensor | None, size: int | Expr, value: int) -> Tensor:
    return movement.broadcast_to(widened(value if x is None else x), [size])


def _statistics(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance, and the reciprocal of the standard deviation."""
    _, mean, inverse, variance, _ = apply_op_list("standardize", x, axes, float(eps))
    shape = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return mean.reshape(shape), variance.reshape(shape), inverse.reshape(shape)


@converts("native_group_norm")
def _group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    images: int | Expr,
    channels: int | Expr,
    pixels: int | Expr,
    groups: int,
    eps: float,
) -> Any:
    scale, shift = _or_full(weight, channels, 1), _or_full(bias, channels, 0)
    mean, _, inverse = _statistics(widened(x).reshape(images, groups, channels // groups * pixels), [2], eps)
    return apply_op("group_norm", x, scale, shift, to_index(groups), float(eps)), mean, inverse


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, _: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    result, nothing = layers.batch_norm(x, mean, variance, weight, bias, eps=eps), creation.zeros(0)
    # Only on the CPU does PyTorch leave out the statistics.
    if current_node.get().meta["val"][0].is_cpu:
        return result, nothing, nothing
    return result, mean, 1 / elementwise.sqrt(widened(variance) + eps)


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_by_own(x: Tensor, weight: Tensor | None, bias: Tensor | None, _: bool, __: float, eps: float) -> Any:
    mean, variance, inverse = _statistics(widened(x), [0, *range(2, x.ndim)], eps)
    return layers.batch_norm(x, mean, variance, weight, bias, eps=eps), mean, inverse


@converts("scaled_dot_product_attention")
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    chance: float,
    is_causal: bool,
    scale: float | Expr | None,
    has_grouped_heads: bool,
) -> Tensor:
    if chance > 0:
        raise Error("dropout in attention is not supported; call eval() on the module")
    if is_causal and mask is not None:
        raise Error("attention with both a mask and is_causal is not supported")
    q, k, v = map(widened, (q, k, v))
    factor = None if scale is None else number(scale)
    return apply_op("attention", q, k, v, mask, bool(is_causal), factor, bool(has_grouped_heads))


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, chance: float, is_causal: bool, mask: Tensor | None, scale: float | Expr | None
) -> tuple[Tensor, None]:
    return _attention(q, k, v, mask, chance, is_causal, scale, True), None


# On CUDA, PyTorch picks one of these three while it traces. Their other results serve the backward pass.


@converts("_scaled_dot_product_efficient_attention")
def _efficient_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: bool, *rest: Any) -> list[Any]:
    chance, is_causal, scale = rest
    return [_attention(q, k, v, mask, chance, is_causal, scale, True), *[None] * 3]


@converts("_scaled_dot_product_cudnn_attention")
def _cudnn_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, _: bool, *rest: Any) -> list[Any]:
    chance, is_causal, _, scale = rest
    return [_attention(q, k, v, mask, chance, is_causal, scale, True), *[None] * 8]


@converts("_scaled_dot_product_flash_attention.default")
def _cuda_flash_attention(q: Tensor, k: Tensor, v: Tensor, chance: float, is_causal: bool, *rest: Any) -> list[Any]:
    if is_causal:
        # Its mask ends at the last key, where that of the others starts at the first.
        require(q.shape[2] == k.shape[2], "causal flash attention needs as many queries as keys")
    return [_attention(q, k, v, None, chance, is_causal, rest[-1], True), *[None] * 8]


@converts("torchvision.deform_conv2d")
def _deformable_convolution(
    x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *rest: Any
) -> Tensor:
    *pairs, groups, offset_groups, has_mask = rest
    stride, pads, dilation = (fixed(pairs[i : i + 2], "a window") for i in (0, 2, 4))
    window = layers.window_of(x, (), stride, pads, dilation)
    counts = fixed([groups, offset_groups], "the numbers of groups")
    return apply_op("deform_conv", x, weight, offsets, bias, mask if has_mask else None, window, *counts)


converts("torchvision.nms")(boxes.nms)


@converts("torchvision.roi_align")
def _roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligns: bool) -> Tensor:
    return boxes.roi_align(x, rois, (height, width), scale, ratio, aligns)


@converts("torchvision.roi_pool")
def _roi_pool(x: Tensor, rois: Tensor, scale: float, height: int, width: int) -> tuple[Tensor, None]:
    return boxes.roi_pool(x, rois, (height, width), scale), None
