"""Ops on matching elements."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from treadle import _dtypes, _math, _ops, nn
from treadle._error import Error
from treadle._expr import Expr, apply
from treadle._tensor import Tensor
from treadle._torch.table import as_dtype, as_tensor, choose, converts, elementwise, onnx_op, result_dtype, widened


def _truncate(x: Expr) -> Expr:
    return choose(x < 0, _math.ceil(x), _math.floor(x))


def _is_negative(x: Expr) -> Any:
    """By the sign bit."""
    return _math.bitcast(x, f"int{np.dtype(x.dtype).itemsize * 8}") < 0


def _fmod(a: Expr, b: Expr) -> Expr:
    return apply("trunc_mod", a, b if a.dtype in _dtypes.FLOATS else _math._divisor(a, b))


def _power(a: Expr, b: Expr) -> Any:
    exponent = b._expr.value if b.op == "const" else None
    return _math.sqrt(a) if exponent == 0.5 else 1 / _math.sqrt(a) if exponent == -0.5 else _math.power(a, b)


def _hypotenuse(a: Expr, b: Expr) -> Expr:
    """No square overflows, and an infinite side wins over NaN."""
    long, short = _math.maximum(abs(a), abs(b)), _math.minimum(abs(a), abs(b))
    length = choose(long == 0, 0, long * _math.sqrt((short / long) ** 2 + 1))
    return choose((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x if x.dtype == "bool" else abs(x),
    "neg": operator.neg,
    "sign sgn": lambda x: x if x.dtype == "bool" else choose(x != x, 0, _math.sign(x)),
    "sigmoid": _math.sigmoid,
    "reciprocal": _math.reciprocal,
    "floor": _math.floor,
    "ceil": _math.ceil,
    "round.default prims.round": _math.round,
    "trunc": _truncate,
    "rsqrt": lambda x: 1 / _math.sqrt(x),
    "exp2": lambda x: _math.power(as_dtype(2, x.dtype), x),
    "log2": lambda x: _math.log(x) * (1 / math.log(2)),
    "log10": lambda x: _math.log(x) * (1 / math.log(10)),
    "relu": nn.relu,
    "silu": lambda x: x / (_math.exp(-x) + 1),
    "hardtanh": _math.clip,
    "leaky_relu": lambda x, slope: choose(x > 0, x, x * slope),
    "elu": lambda x, alpha, scale, inner: choose(x > 0, x, apply("expm1", x * inner) * alpha) * scale,
    "mul prims.mul": operator.mul,
    "div.Tensor div.Scalar true_divide prims.div": lambda a, b: a / b if a.dtype in _dtypes.FLOATS else _quotient(a, b),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": _fmod,
    "pow": _power,
    "maximum max.other clamp_min": _math.maximum,
    "minimum min.other clamp_max": _math.minimum,
    "fmax": lambda a, b: choose((a > b) | (b != b), a, b),
    "fmin": lambda a, b: choose((a < b) | (b != b), a, b),
    "hypot": _hypotenuse,
    "copysign": lambda a, b: choose(_is_negative(b), -abs(a), abs(a)),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_LIBRARY = "sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc lgamma"
_TESTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": _math.isnan,
    "isinf": lambda x: abs(x) == math.inf if x.dtype in _dtypes.FLOATS else x != x,
    "signbit": lambda x: _is_negative(as_dtype(x, "float64")),
}


def _quotient(a: Expr, b: Expr) -> Expr:
    return _truncate(a / b) if a.dtype in _dtypes.FLOATS else apply("trunc_div", a, _math._divisor(a, b))


def _test(function: Callable[..., Any], *operands: Any) -> Tensor:
    return elementwise(function, *operands, dtype=_math.common_dtype(operands))


def _register() -> None:
    for names, function in (_FUNCTIONS | {name: partial(apply, name) for name in _LIBRARY.split()}).items():
        converts(names)(partial(elementwise, function))
    for name, function in _TESTS.items():
        converts(name)(partial(_test, function))
    for name, own in {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}.items():
        converts(f"logical_{name}")(partial(elementwise, getattr(operator, own), dtype="bool"))
    converts("add")(partial(_add, operator.add))
    converts("sub")(partial(_add, operator.sub))
    converts("bitwise_left_shift __lshift__")(partial(_shift, "LEFT"))
    converts("bitwise_right_shift __rshift__")(partial(_shift, "RIGHT"))


def _add(combine: Callable[..., Any], a: Any, b: Any, alpha: Any) -> Tensor:
    if not isinstance(alpha, Expr) and alpha == 1:
        return elementwise(combine, a, b)
    return elementwise(lambda a, b, alpha: combine(a, b * alpha), a, b, alpha)


def _shift(direction: str, a: Any, b: Any) -> Any:
    return onnx_op("BitShift", widened(a), widened(b), direction=direction)


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(a: Any, b: Any, mode: str | None) -> Tensor:
    return elementwise({None: operator.truediv, "floor": operator.floordiv, "trunc": _quotient}[mode], a, b)


@converts("clamp")
def _clamp(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else elementwise(_math.maximum, x, low)
    return x if high is None else elementwise(_math.minimum, x, high)


@converts("where.self")
def _where(condition: Tensor, a: Any, b: Any) -> Any:
    return _math.where(condition, as_tensor(a, result_dtype()), as_tensor(b, result_dtype()))


@converts("gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return nn.gelu(x, approximate=approximate == "tanh")


@converts("native_dropout")
def _dropout(x: Tensor, chance: float, is_training: bool | None) -> Any:
    if is_training is not False and chance > 0:
        raise Error("dropout in training mode is not supported; call eval() on the module")
    return x, _ops.ones(x.shape, "bool")


_register()
