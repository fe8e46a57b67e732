"""The ops of models that PT2E or torchao has quantized."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from treadle._error import Error
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Expr, apply
from treadle._graphs.tensor import Tensor, constant
from treadle._ops import elementwise, movement, products, reduction
from treadle._torch.table import as_tensor, converts, fixed, map_elements

Parameter = Tensor | float


def _decomposed(names: str) -> Callable[[Any], Any]:
    return converts(" ".join(f"quantized_decomposed.{name}" for name in names.split()))


def _quantize(x: Tensor, inverse: Parameter, zero: Parameter, low: Parameter, high: Parameter) -> Tensor:
    def code(x: Expr, inverse: Expr, zero: Expr, low: Expr, high: Expr) -> Expr:
        return apply("min", apply("max", apply("round", x * inverse) + zero, low), high)

    return map_elements(code, x, inverse, zero, low, high, dtype="float32")


def _inverse(scale: Parameter) -> Parameter:
    """Of a scale for a whole tensor, which PyTorch inverts in float64."""
    return 1 / as_tensor(scale, "float64").reshape(()) if isinstance(scale, Tensor) else 1 / scale


def _one(parameter: Parameter) -> Parameter:
    return parameter.reshape(()) if isinstance(parameter, Tensor) else parameter


def _dequantize(x: Tensor, scale: Parameter, zero: Parameter | None, axis: int = 0, group: int = 0) -> Tensor:
    """By the op that the compiler knows, so that products of its result can run on integers."""
    parameters = as_tensor(scale, "float32"), None if zero is None else as_tensor(zero, x.dtype), axis, group
    return apply_op("dequantize", x, parameters, "float32")


@_decomposed("quantize_per_tensor")
def _quantize_per_tensor(
    x: Tensor, scale: Parameter, zero: Parameter, low: Parameter, high: Parameter, _: object
) -> Tensor:
    return _quantize(x, _inverse(scale), _one(zero), _one(low), _one(high))


@_decomposed("dequantize_per_tensor")
def _dequantize_per_tensor(x: Tensor, scale: Parameter, zero: Parameter, *_: object) -> Tensor:
    return _dequantize(x, scale, zero)


@_decomposed("quantize_per_channel")
def _quantize_per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, _: object
) -> Tensor:
    shape = [-1, *[1] * (x.ndim - 1 - axis % x.ndim)]
    return _quantize(x, 1 / scales.reshape(shape), zeros.reshape(shape), low, high)


@_decomposed("dequantize_per_channel")
def _dequantize_per_channel(x: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: object) -> Tensor:
    return _dequantize(x, scales, zeros, axis)


@_decomposed("dequantize_per_channel_group")
def _dequantize_per_group(
    x: Tensor, scales: Tensor, zeros: Tensor | None, _low: int, _high: int, _dtype: object, group: int, _: object
) -> Tensor:
    return _dequantize(x, scales, zeros, -1, group)


@_decomposed("choose_qparams")
def _choose_parameters(x: Tensor, low: int, high: int, least_scale: float, _: object) -> list[Tensor]:
    x = as_tensor(x, "float32")
    lowest, highest = elementwise.minimum(reduction.min(x), 0), elementwise.maximum(reduction.max(x), 0)
    scale = elementwise.maximum((highest - lowest) / (high - low), least_scale)
    zero = elementwise.clip(low - elementwise.round(lowest / scale), low, high)
    return [scale.reshape(1), zero.reshape(1)]


@converts("_int_mm")
def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    return products.matmul(a, b, out_dtype="int32")


@converts("_weight_int8pack_mm")
def _int8_product(x: Tensor, codes: Tensor, scales: Tensor) -> Any:
    return products.matmul(as_tensor(x, "float32"), as_tensor(codes, "float32").T) * as_tensor(scales, "float32")


@converts("_weight_int4pack_mm_for_cpu")
def _int4_product(x: Tensor, packed: Tensor, group: int, parameters: Tensor) -> Tensor:
    """PyTorch packs blocks of columns for the vectors of this CPU.

    `parameters` is (groups, columns, 2): a scale and an offset.
    """
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in ("AVX2", "AVX512"):
        raise Error(f"its weights are packed for {capability}, which is not supported")
    block = 64 if capability == "AVX512" else 32
    columns, k = fixed([packed.shape[0], packed.shape[1] * 2], "the weight's shape")
    whole = columns // block * block
    words, shifts = as_tensor(packed, "int32"), np.array([0, 4], np.int32)
    # In a whole block, the low halves of the bytes are the first half of its columns. In the rest, they alternate.
    parts = []
    if whole > 0:
        codes = words[:whole].reshape(-1, k, 1, block // 2) >> constant(shifts[:, None])
        parts.append((movement.transpose(codes, (1, 0, 2, 3)).reshape(k, whole), parameters[:, :whole]))
    if whole < columns:
        codes = words[whole:].reshape(k, -1, 1) >> constant(shifts)
        parts.append((codes.reshape(k, -1), parameters[:, whole:]))

    def product(codes: Tensor, own: Tensor) -> Tensor:
        own = as_tensor(own, "float32")[:, None]
        weights = as_tensor((codes & 15) - 8, "float32").reshape(k // group, group, -1) * own[..., 0] + own[..., 1]
        return products.matmul(as_tensor(x, "float32"), weights.reshape(k, -1))

    return movement.concatenate([product(*part) for part in parts], 1)
