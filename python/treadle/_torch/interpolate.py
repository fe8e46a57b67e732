"""`torch.nn.functional.interpolate`, as PyTorch's CPU kernels compute it.

PyTorch's decompositions place samples otherwise than those kernels do, so the ops are kept whole. Each axis is resized
by itself, through small tables of positions and weights, in the kernels' own precision.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size

from treadle._graphs.apply import apply_op_list
from treadle._graphs.expr import Expr, to_expr, to_shape
from treadle._graphs.tensor import Tensor, constant
from treadle._kernels.compute import compute, reduce_axis
from treadle._ops import creation, elementwise, movement, reduction
from treadle._torch.memory import is_dense
from treadle._torch.table import as_tensor, choose, converts, current_node, require

# A tap: for each element of a resized axis, a position in the source, and a weight.
Tap = tuple[Tensor, Tensor]

_NEAREST = [f"upsample_nearest{rank}d" for rank in "123"]
_NEAREST_EXACT = [f"_upsample_nearest_exact{rank}d" for rank in "123"]
_LINEAR = ["upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"]
_CUBIC = ["upsample_bicubic2d"]
# Each with the number of its filter in src/ops/resize.h.
_ANTIALIASED = {"_upsample_bilinear2d_aa": 1, "_upsample_bicubic2d_aa": 2, "_upsample_lanczos2d_aa": 3}
_NAMES = (*_NEAREST, *_NEAREST_EXACT, *_LINEAR, *_CUBIC, *_ANTIALIASED)
# PyTorch 2.11 has no Lanczos filter.
_OPS = [getattr(torch.ops.aten, name) for name in _NAMES if hasattr(torch.ops.aten, name)]

_CUBIC_SLOPE = -0.75
# Up to this sum of the result's height and width, PyTorch takes its channels-last kernel for any layout.
_SMALL_IMAGE = 128


def _with_sizes(op: torch._ops.OpOverloadPacket, x: torch.Tensor, size: list[int] | None, *rest: Any) -> torch.Tensor:
    """The overload that takes a size or scales, in terms of the one that takes both."""
    *aligns, scales = rest
    sizes = upsample_compute_output_size(x.shape, size, scales)
    return op.default(x, sizes, *aligns, *(scales or [None] * len(sizes)))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {op.vec: partial(_with_sizes, op) for op in _OPS}


@contextmanager
def keeping_interpolation_whole() -> Iterator[None]:
    """AOTAutograd would expand these ops by their Python kernels, before it looks at a back end's decompositions."""
    saved = {overload: dict(overload.py_kernels) for op in _OPS for overload in (op.vec, op.default)}
    try:
        for op in _OPS:
            for key in (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd):
                op.vec.py_kernels[key] = DECOMPOSITIONS[op.vec]
                op.default.py_kernels.pop(key, None)
        for overload in saved:
            overload._dispatch_cache.clear()
        yield
    finally:
        for overload, kernels in saved.items():
            overload.py_kernels.clear()
            overload.py_kernels.update(kernels)
            overload._dispatch_cache.clear()


def _step(length: int | Expr, size: int | Expr, scale: float | None, dtype: str) -> Any:
    """The distance in the source between two neighbours in the result."""
    return to_expr(1 / scale, dtype) if scale else to_expr(length, dtype) / to_expr(size, dtype)


def _axes(x: Tensor, sizes: list[Any], scales: Sequence[float | None]) -> list[tuple[int, Any, Any, float | None]]:
    """Each with its length, its new size and its scale. The last comes first, as in PyTorch."""
    axes = list(zip(range(2, x.ndim), x.shape[2:], sizes, scales, strict=True))
    for axis, length, size, _ in axes:
        require((length > 0) & (size > 0), f"cannot interpolate from or to an empty axis {axis}")
    return axes[::-1]


def _element(x: Tensor, index: tuple[Expr, ...], axis: int, positions: Tensor) -> Any:
    return x[(*index[:axis], elementwise.clip(positions[index[axis]], 0, x.shape[axis] - 1), *index[axis + 1 :])]


def _takes_channels_last_kernel(x: Tensor, sizes: list[Any]) -> Any:
    example = current_node.get().all_input_nodes[0].meta["val"]
    is_channels_last = x.ndim > 3 and is_dense(example, [0, *range(2, x.ndim), 1])
    return (is_channels_last & (x.shape[1] > 3)) | (x.ndim == 4 and sum(sizes) <= _SMALL_IMAGE)


def _nearest(is_exact: bool, x: Tensor, sizes: list[Any], *scales: float | None) -> Tensor:
    is_channels_last = _takes_channels_last_kernel(x, sizes)
    dtype = "float64" if x.dtype == "float64" else "float32"
    picks = {}
    for axis, length, size, scale in _axes(x, sizes, scales):
        i = creation.arange(size)
        step, narrow_step = (_step(length, size, scale, precision) for precision in (dtype, "float32"))
        if is_exact:
            source = elementwise.maximum((as_tensor(i, dtype) + 0.5) * step - 0.5, 0)
            general = as_tensor(source, "float64") + 0.5
            special = (as_tensor(i, "float64") + 0.5) * to_expr(narrow_step, "float64")
        else:
            general, special = as_tensor(i, dtype) * step, as_tensor(i, "float32") * narrow_step
        general, special = (as_tensor(as_tensor(place, "float32"), "int64") for place in (general, special))
        if not is_exact:
            # This kernel ignores the scale of an axis that keeps its size, or doubles it.
            special = elementwise.where(size == length, i, elementwise.where(size == 2 * length, i // 2, special))
        picks[axis] = elementwise.where(is_channels_last, special, general)

    def element(*i: Expr) -> Any:
        return x[(*i[:2], *(elementwise.clip(picks[axis][i[axis]], 0, x.shape[axis] - 1) for axis in range(2, x.ndim)))]

    result: Tensor = compute((*x.shape[:2], *sizes), element)
    return result


def _cubic_weights(t: Tensor) -> list[Tensor]:
    def near(d: Tensor) -> Any:
        return ((_CUBIC_SLOPE + 2) * d - (_CUBIC_SLOPE + 3)) * d * d + 1

    def far(d: Tensor) -> Any:
        return ((_CUBIC_SLOPE * d - 5 * _CUBIC_SLOPE) * d + 8 * _CUBIC_SLOPE) * d - 4 * _CUBIC_SLOPE

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _taps(
    is_cubic: bool, length: int | Expr, size: int | Expr, aligns: bool, scale: float | None, dtype: str
) -> list[Tap]:
    i = as_tensor(creation.arange(size), dtype)
    if aligns:
        source = i * _step(length - 1, elementwise.maximum(size - 1, 1), None, dtype)
    else:
        source = (i + 0.5) * _step(length, size, scale, dtype) - 0.5
    if not is_cubic:
        # A linear filter copies an axis that keeps its size, whatever the scale.
        source = elementwise.where(size == length, i, elementwise.maximum(source, 0))
    first = elementwise.minimum(as_tensor(elementwise.floor(as_tensor(source, "float32")), "int64"), length - 1)
    t = elementwise.clip(source - as_tensor(first, dtype), 0, 1)
    weights = _cubic_weights(t) if is_cubic else [1 - t, t]
    return [(elementwise.clip(first + k, 0, length - 1), weight) for k, weight in enumerate(weights, -int(is_cubic))]


def _filtered(x: Tensor, axis: int, size: int | Expr, taps: list[Tap]) -> Tensor:
    def element(*i: Expr) -> Any:
        first, *rest = (_element(x, i, axis, positions) * weights[i[axis]] for positions, weights in taps)
        return sum(rest, first)

    result: Tensor = compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element)
    return result


def _fraction_bits(weights: Tensor) -> Tensor:
    """How many bits after the point leave every weight within 16 bits."""
    candidates = constant([2.0**bits for bits in range(1, 23)], "float64")
    return as_tensor((weights.max() * candidates + 0.5 < 2**15).sum(), "int32")


def _to_fixed_point(weights: Tensor, bits: Tensor) -> Tensor:
    scaled = weights * as_tensor(1 << bits, "float64")
    return as_tensor(scaled + elementwise.where(scaled < 0, -0.5, 0.5), "int32")


def _to_bytes(sums: Tensor, bits: Tensor) -> Any:
    return elementwise.clip((sums + (1 << (bits - 1))) >> bits, 0, 255)


def _in_fixed_point(taps: list[Tap]) -> tuple[list[Tap], Tensor]:
    """With weights of 16 bits, and the number of bits after their point. Taps at one position are merged first."""
    running = [taps[0][1]]
    for (before, _), (position, weight) in pairwise(taps):
        running.append(weight + elementwise.where(position == before, running[-1], 0))
    bits = _fraction_bits(movement.stack(running))
    merged = []
    for k, (position, _) in enumerate(taps):
        weight = running[k] if k + 1 == len(taps) else elementwise.where(position == taps[k + 1][0], 0, running[k])
        merged.append((position, _to_fixed_point(weight, bits)))
    return merged, bits


def _unless_same_size(x: Tensor, axis: int, resized: Tensor) -> Any:
    """An axis that keeps its size is copied, whatever the scale."""
    length, size = x.shape[axis], resized.shape[axis]
    if isinstance(length, int) and isinstance(size, int):
        return x if length == size else resized
    copied = _filtered(x, axis, size, [(creation.arange(size), creation.ones(size, x.dtype))])
    return elementwise.where(size == length, copied, resized)


def _interpolate(is_cubic: bool, x: Tensor, sizes: list[Any], aligns: bool, *scales: float | None) -> Tensor:
    is_bytes = x.dtype == "uint8"
    dtype = "float64" if is_bytes or x.dtype == "float64" else "float32"
    x = as_tensor(x, "int32" if is_bytes else dtype)
    for axis, length, size, scale in _axes(x, sizes, scales):
        if not is_bytes:
            x = _filtered(x, axis, size, _taps(is_cubic, length, size, aligns, scale, dtype))
            continue
        # Bytes are rounded after each axis.
        taps, bits = _in_fixed_point(_taps(is_cubic, length, size, aligns, scale, dtype))
        x = _unless_same_size(x, axis, _to_bytes(_filtered(x, axis, size, taps), bits))
    return x


def _antialiased_axis(x: Tensor, axis: int, size: int | Expr, step: Expr, filter: int) -> Any:
    """The filter widens by the step. Taps outside of its window are left out, so that a NaN spreads no further."""
    scale = 1 / to_expr(step, "float64")
    picks, weights, is_in_window = apply_op_list("antialiasing_taps", *to_shape([x.shape[axis], size]), scale, filter)
    bits = _fraction_bits(weights) if x.dtype == "int32" else None
    weights = as_tensor(weights, x.dtype) if bits is None else _to_fixed_point(weights, bits)

    def element(*i: Expr) -> Any:
        tap = reduce_axis(picks.shape[0])
        position = elementwise.clip(picks[tap, i[axis]], 0, x.shape[axis] - 1)
        term = x[(*i[:axis], position, *i[axis + 1 :])] * weights[tap, i[axis]]
        return reduction.sum(term if bits is not None else choose(is_in_window[tap, i[axis]], term, 0), tap)

    sums = compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element)
    return sums if bits is None else _to_bytes(sums, bits)


def _antialiased(filter: int, x: Tensor, sizes: list[Any], aligns: bool, *scales: float | None) -> Tensor:
    dtype = "float64" if x.dtype in ("uint8", "float64") else "float32"
    x = as_tensor(x, "int32" if x.dtype == "uint8" else dtype)
    for axis, length, size, scale in _axes(x, sizes, scales):
        if aligns:
            step = choose(to_expr(size > 1), _step(length - 1, elementwise.maximum(size - 1, 1), None, dtype), 0)
        else:
            step = _step(length, size, scale, dtype)
        x = _unless_same_size(x, axis, _antialiased_axis(x, axis, size, step, filter))
    return x


for _names, _converter in [
    (_NEAREST, partial(_nearest, False)),
    (_NEAREST_EXACT, partial(_nearest, True)),
    (_LINEAR, partial(_interpolate, False)),
    (_CUBIC, partial(_interpolate, True)),
    *(([name], partial(_antialiased, filter)) for name, filter in _ANTIALIASED.items()),
]:
    converts(" ".join(f"{name}.default" for name in _names))(_converter)
