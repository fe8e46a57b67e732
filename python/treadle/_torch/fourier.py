"""Fourier transforms, their windows, and the overlapping sum of an inverse STFT."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from treadle import _dtypes
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Expr, to_size
from treadle._graphs.tensor import Tensor
from treadle._kernels.compute import compute, reduce_axis
from treadle._ops import creation, elementwise, movement, reduction
from treadle._torch import pointwise
from treadle._torch.complex_numbers import Complex, converts_complex
from treadle._torch.table import as_tensor, converts, map_elements, widened

# How PyTorch scales a transform of n points.
_UNSCALED, _BY_ROOT, _BY_LENGTH = range(3)


def _dft(pairs: Tensor, dim: int, length: int | Expr, is_inverse: bool, is_one_sided: bool) -> Tensor:
    return apply_op("dft", pairs, dim, to_size(length), is_inverse, is_one_sided, _dtypes.accumulator(pairs.dtype))


def _transform(pairs: Tensor, dims: list[int], goes_forward: bool) -> Tensor:
    for dim in dims:
        pairs = _dft(pairs, dim, pairs.shape[dim], not goes_forward, False)
    return pairs


def _scaled(x: Tensor, lengths: list[Any], scaling: int, goes_forward: bool) -> Any:
    """Treadle's inverse transform has divided by the length already."""
    half_powers = (0 if goes_forward else _BY_LENGTH) - scaling
    if half_powers == 0:
        return x
    return x * as_tensor(as_tensor(math.prod(lengths), "float64") ** (half_powers / 2), x.dtype)


@converts_complex("_fft_c2c")
def _complex_to_complex(z: Complex, dims: list[int], scaling: int, goes_forward: bool) -> Complex:
    dims = [dim % z.ndim for dim in dims]
    pairs = _transform(z.pairs(), dims, goes_forward)
    return Complex.from_pairs(_scaled(pairs, [z.shape[dim] for dim in dims], scaling, goes_forward))


@converts_complex("_fft_r2c")
def _real_to_complex(x: Tensor, dims: list[int], scaling: int, is_one_sided: bool) -> Complex:
    *others, last = dims = [dim % x.ndim for dim in dims]
    pairs = _dft(movement.expand_dims(x, -1), last, x.shape[last], False, bool(is_one_sided))
    return Complex.from_pairs(_scaled(_transform(pairs, others, True), [x.shape[dim] for dim in dims], scaling, True))


@converts_complex("_fft_c2r")
def _complex_to_real(z: Complex, dims: list[int], scaling: int, length: int | Expr) -> Any:
    *others, last = (dim % z.ndim for dim in dims)
    signal = _dft(_transform(z.pairs(), others, False), last, length, True, True)
    return _scaled(movement.squeeze(signal, -1), [length, *(z.shape[dim] for dim in others)], scaling, False)


@converts_complex("prims.fft_c2c")
def _unscaled_complex_to_complex(z: Complex, dims: list[int], goes_forward: bool) -> Complex:
    return _complex_to_complex(z, dims, _UNSCALED, goes_forward)


@converts_complex("prims.fft_r2c")
def _unscaled_real_to_complex(x: Tensor, dims: list[int], is_one_sided: bool) -> Complex:
    return _real_to_complex(x, dims, _UNSCALED, is_one_sided)


@converts_complex("prims.fft_c2r")
def _unscaled_complex_to_real(z: Complex, dims: list[int], length: int | Expr) -> Any:
    return _complex_to_real(z, dims, _UNSCALED, length)


def _cosine_window(size: int | Expr, is_periodic: bool, *coefficients: float) -> Tensor:
    return apply_op("cosine_window", to_size(size), bool(is_periodic), [*map(float, coefficients)], "float64")


def _from_centre(size: int | Expr, is_periodic: bool) -> Any:
    """From -1 at the start of a window to 1 at its end."""
    return as_tensor(creation.arange(size), "float64") * 2 / as_tensor(size - (not is_periodic), "float64") - 1


def _hamming(size: int | Expr, is_periodic: bool = True, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return _cosine_window(size, is_periodic, alpha, -beta)


def _blackman(size: int | Expr, is_periodic: bool = True) -> Tensor:
    return _cosine_window(size, is_periodic, 0.42, -0.5, 0.08)


def _bartlett(size: int | Expr, is_periodic: bool = True) -> Any:
    return 1 - abs(_from_centre(size, is_periodic))


def _kaiser(size: int | Expr, is_periodic: bool = True, beta: float = 12) -> Any:
    heights = elementwise.sqrt(1 - _from_centre(size, is_periodic) ** 2) * beta
    top, bottom = (map_elements(pointwise.bessel_i0, x, dtype="float64") for x in (heights, beta))
    return top / bottom


def _window(function: Callable[..., Tensor], size: int | Expr, *rest: Any) -> Any:
    """The last arguments say what kind of tensor to make. A window of one sample is 1."""
    *options, _dtype, _layout, _device, _is_pinned = rest
    return elementwise.where(size == 1, 1, function(size, *options))


for _name, _function in {"hamming": _hamming, "blackman": _blackman, "bartlett": _bartlett, "kaiser": _kaiser}.items():
    converts(f"{_name}_window")(partial(_window, _function))


@converts("unfold_backward")
def _overlap_add(frames: Tensor, shape: list[Any], dim: int, size: int | Expr, step: int | Expr) -> Any:
    """Each element is the sum over the frames that cover it."""
    if not shape:
        return reduction.sum(frames)
    dim = dim % len(shape)
    frames = movement.broadcast_to(widened(frames), [*shape[:dim], frames.shape[dim], *shape[dim + 1 :], size])

    def element(*i: Expr) -> Any:
        back = reduce_axis((size + step - 1) // step)
        frame, offset = i[dim] // step - back, i[dim] % step + back * step
        covers = (frame >= 0) & (frame < frames.shape[dim]) & (offset < size)
        return reduction.sum(elementwise.where(covers, frames[(*i[:dim], frame, *i[dim + 1 :], offset)], 0), back)

    return compute(shape, element)
