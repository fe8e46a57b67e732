"""Products, windows, norms, attention and torchvision's ops."""

import math
from functools import partial
from typing import Any

from treadle import _dtypes, _indexing, _math, _ops, nn, vision
from treadle._compute import compute, reduce_axis
from treadle._error import Error
from treadle._tensor import Tensor
from treadle._torch.table import as_tensor, converts, fixed, onnx_op, strict_indices, widened

converts("mm bmm")(_ops.matmul)


@converts("addmm _sparse_addmm")
def _addmm(addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Any:
    product = _ops.matmul(a, b, out_dtype=_dtypes.accumulator(a.dtype))
    product = product if alpha == 1 else product * as_tensor(alpha, product.dtype)
    return product if beta == 0 else product + (addend if beta == 1 else widened(addend) * widened(beta))


@converts("linear")
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    product = _ops.matmul(x, weight.T, out_dtype=_dtypes.accumulator(x.dtype))
    return product if bias is None else product + bias


def _per_axis(values: Any, rank: int) -> list[int]:
    return fixed(values if len(values) == rank else values * rank, "a window")


@converts("convolution")
def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    pads: Any,
    dilation: Any,
    transposes: bool,
    extra: Any,
    groups: int,
) -> Any:
    rank = weight.ndim - 2
    stride, pads, dilation, extra = (_per_axis(values, rank) for values in (stride, pads, dilation, extra))
    if not transposes:
        return nn.conv(x, weight, bias, stride=stride, padding=pads, dilation=dilation, groups=groups)
    window = {"strides": stride, "pads": pads * 2, "dilations": dilation}
    return onnx_op("ConvTranspose", x, weight, bias, output_padding=extra, group=groups, **window)


def _batched(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank + 2 else _ops.expand_dims(x, 0)


def _like(x: Tensor, result: Any) -> Any:
    """Without the batch, if `x` has none."""
    return result if result.ndim == x.ndim else _ops.squeeze(result, 0)


def _max_pool(rank: int, x: Tensor, size: Any, stride: Any, pads: Any, dilation: Any, ceils: bool) -> Any:
    size, stride, pads, dilation = (_per_axis(values, rank) for values in (size, stride or size, pads, dilation))
    image = _batched(x, rank)
    window = nn._window(image, size, stride, pads, dilation, ceils)
    maxima = _ops.run_one("max_pool", image, window)
    return _like(x, maxima), _like(x, _ops.run_one("max_pool_positions", image, maxima, window, False))


def _average_pool(rank: int, x: Tensor, size: Any, stride: Any, pads: Any, ceils: bool, counts: bool, by: Any) -> Any:
    size, stride, pads = (_per_axis(values, rank) for values in (size, stride or size, pads))
    image = as_tensor(_batched(x, rank), x.dtype if x.dtype in _dtypes.FLOATS else "float64")
    if by is None:
        return _like(
            x, nn.avg_pool(image, size, stride=stride, padding=pads, ceil_mode=ceils, count_include_pad=counts)
        )
    return _like(x, _ops.run_one("sum_pool", image, nn._window(image, size, stride, pads, 1, ceils)) / by)


def _adaptive_pool(x: Tensor, sizes: list[Any], function: Any) -> Any:
    """`function` takes the result's indices, an element of its window, the window's axes, and their count."""
    rank = len(sizes)

    def element(*i: Any) -> Any:
        spans = [
            (at * length // size, ((at + 1) * length + size - 1) // size)
            for at, size, length in zip(i[-rank:], sizes, x.shape[-rank:], strict=True)
        ]
        axes = [reduce_axis(span) for span in spans]
        return function(i, x[(*i[:-rank], *axes)], axes, math.prod(end - start for start, end in spans))

    return compute((*x.shape[:-rank], *sizes), element)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(x: Tensor, sizes: list[Any]) -> Any:
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return _ops.mean(x, list(range(-len(sizes), 0)), keepdims=True)
    return _adaptive_pool(widened(x), sizes, lambda _, term, axes, count: _ops.sum(term, axes) / count)


@converts("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(x: Tensor, sizes: list[Any]) -> Any:
    maxima = _adaptive_pool(x, sizes, lambda _, term, axes, count: _ops.max(term, axes))

    def position(i: Any, term: Any, axes: Any, _: Any) -> Any:
        place = 0
        for axis, length in zip(axes, x.shape[-len(sizes) :], strict=True):
            place = place * length + axis
        return _ops.min(_math.where((term == maxima[i]) | (term != term), place, _indexing.FAR), axes)

    return maxima, _adaptive_pool(x, sizes, position)


for _rank in (2, 3):
    converts(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    converts(f"avg_pool{_rank}d")(partial(_average_pool, _rank))


@converts("col2im")
def _fold(columns: Tensor, sizes: list[Any], size: Any, dilation: Any, pads: Any, stride: Any) -> Any:
    window = {"dilations": dilation, "pads": pads * 2, "strides": stride}
    result = onnx_op("Col2Im", _batched(columns, 1), sizes, size, **window)
    return result if columns.ndim == 3 else _ops.squeeze(result, 0)


def _grid_sample(x: Tensor, grid: Tensor, mode: int, border: int, aligns: bool) -> Any:
    modes, borders = ["linear", "nearest", "cubic"], ["zeros", "border", "reflection"]
    return onnx_op("GridSample", x, grid, mode=modes[mode], padding_mode=borders[border], align_corners=aligns)


converts("grid_sampler_2d grid_sampler_3d")(_grid_sample)


@converts("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[Any], weight: Any, bias: Any, eps: float) -> Any:
    x, scale = widened(x), widened(1 if weight is None else weight)
    return _ops.run("layer_norm", "layer_norm", x, scale, nn._optional(bias, x.dtype), -len(shape), float(eps))


def _or_full(x: Tensor | None, size: Any, value: int) -> Tensor:
    return _ops.broadcast_to(widened(value if x is None else x), [size])


def _statistics(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Any, Any]:
    """The mean, the variance, and the reciprocal of the standard deviation."""
    mean = _ops.mean(x, axes, keepdims=True)
    variance = _ops.mean((x - mean) ** 2, axes)
    return mean.reshape(variance.shape), variance, 1 / _math.sqrt(variance + eps)


@converts("native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, images: Any, channels: Any, pixels: Any, groups: int, eps: float
) -> Any:
    scale, shift = _or_full(weight, channels, 1), _or_full(bias, channels, 0)
    mean, _, inverse = _statistics(widened(x).reshape(images, groups, channels // groups * pixels), [2], eps)
    return onnx_op("GroupNormalization", x, scale, shift, num_groups=groups, epsilon=float(eps)), mean, inverse


@converts("_native_batch_norm_legit_no_training")
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, _: float, eps: float) -> Any:
    nothing = _ops.zeros(0)
    return nn.batch_norm(x, mean, variance, weight, bias, eps=eps), nothing, nothing


@converts("_native_batch_norm_legit.no_stats")
def _batch_norm_by_own(x: Tensor, weight: Any, bias: Any, _: bool, momentum: float, eps: float) -> Any:
    mean, variance, inverse = _statistics(widened(x), [0, *range(2, x.ndim)], eps)
    return _batch_norm(x, weight, bias, mean, variance, momentum, eps)[0], mean, inverse


@converts("scaled_dot_product_attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, chance: float, is_causal: bool, scale: Any, shares: bool
) -> Any:
    if chance > 0:
        raise Error("dropout in attention is not supported; call eval() on the module")
    if is_causal and mask is not None:
        raise Error("attention with both a mask and is_causal is not supported")
    q, k, v = map(widened, (q, k, v))
    if shares:
        k, v = (_repeat_heads(x, q.shape[-3]) for x in (k, v))
    factor = 1 / _math.sqrt(widened(q.shape[-1])) if scale is None else widened(scale)
    scores = q @ k.transpose([*range(k.ndim - 2), -1, -2]) * factor
    mask = _ops.tril(_ops.ones(scores.shape[-2:], "bool")) if is_causal else mask
    if mask is None:
        return nn.softmax(scores) @ v
    bias = widened(_math.where(mask, 0.0, -math.inf) if mask.dtype == "bool" else mask)
    result = nn.softmax(scores + bias) @ v
    return result if is_causal else _math.where(_ops.max(bias, -1, keepdims=True) == -math.inf, 0, result)


def _repeat_heads(x: Tensor, heads: Any) -> Tensor:
    *batch, own, tokens, depth = x.shape
    return _ops.broadcast_to(x[..., None, :, :], [*batch, own, heads // own, tokens, depth]).reshape(
        *batch, heads, tokens, depth
    )


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(q: Tensor, k: Tensor, v: Tensor, chance: float, is_causal: bool, mask: Any, scale: Any) -> Any:
    return _attention(q, k, v, mask, chance, is_causal, scale, True), None


@converts("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool,
    mode: int,
    _sparse: bool,
    weights: Any,
    has_end: bool,
    skipped: int,
) -> Any:
    rows = _indexing.take(widened(table), strict_indices(indices), 0)
    rows = rows if weights is None else rows * weights[:, None]
    bounds = as_tensor(offsets, "int64")
    bounds = bounds if has_end else _ops.concatenate([bounds, _ops.full(1, indices.shape[0])])

    def element(bag: Any, column: Any) -> Any:
        k = reduce_axis(bounds[bag], bounds[bag + 1])
        counts = indices[k] != skipped
        count = _ops.sum(counts, k)
        if mode == 2:
            return _math.where(count > 0, _ops.max(_math.where(counts, rows[k, column], -math.inf), k), 0)
        return _ops.sum(_math.where(counts, rows[k, column], 0), k) / (_math.maximum(count, 1) if mode == 1 else 1)

    return compute((bounds.shape[0] - 1, table.shape[1]), element), None, None, None


@converts("_linalg_det")
def _determinant(x: Tensor) -> Any:
    return onnx_op("Det", x), None, None


converts("torchvision.nms")(vision.nms)


@converts("torchvision.roi_align")
def _roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligns: bool) -> Tensor:
    return vision.roi_align(x, rois, (height, width), scale, ratio, aligns)


@converts("torchvision.roi_pool")
def _roi_pool(x: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Any:
    return vision.roi_pool(x, rois, (height, width), scale), None
