"""Ops on matching elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.apply import apply_op
from treadle._graphs.expr import Expr, apply, scalar_function
from treadle._graphs.tensor import Tensor
from treadle._ops import creation, elementwise, layers
from treadle._torch.table import as_dtype, as_tensor, choose, converts, map_elements, result_dtype, widened


def _truncate(x: Expr) -> Expr:
    return choose(x < 0, elementwise.ceil(x), elementwise.floor(x))


def _is_negative(x: Expr) -> Any:
    """By the sign bit."""
    return elementwise.bitcast(x, f"int{np.dtype(x.dtype).itemsize * 8}") < 0


def _fmod(a: Expr, b: Expr) -> Expr:
    return apply("trunc_mod", a, b if a.dtype in _dtypes.FLOATS else elementwise.checked_divisor(a, b))


def _power(a: Expr, b: Expr) -> Any:
    exponent = b._expr.value if b.op == "const" else None
    return (
        elementwise.sqrt(a)
        if exponent == 0.5
        else 1 / elementwise.sqrt(a)
        if exponent == -0.5
        else elementwise.power(a, b)
    )


def hypotenuse(a: Expr, b: Expr) -> Expr:
    """No square overflows, and an infinite side wins over NaN."""
    long, short = elementwise.maximum(abs(a), abs(b)), elementwise.minimum(abs(a), abs(b))
    length = choose(long == 0, 0, long * elementwise.sqrt((short / long) ** 2 + 1))
    return choose((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, length)


def _polynomial(x: Expr, coefficients: list[float]) -> Any:
    """The lowest coefficient comes first."""
    return reduce(lambda rest, coefficient: rest * x + coefficient, reversed(coefficients), as_dtype(0, x.dtype))


def bessel_i0(x: Expr) -> Expr:
    """Its power series, and from 18 on its asymptotic one. With these many terms, both have float64's precision."""
    x = abs(as_dtype(x, "float64"))
    near = _polynomial(x * x / 4, [1 / math.factorial(k) ** 2 for k in range(36)])
    far = _polynomial(1 / x, [math.factorial(2 * k) ** 2 / (math.factorial(k) ** 3 * 32**k) for k in range(26)])
    return choose(x < 18, near, elementwise.exp(x) * far / elementwise.sqrt(x * (2 * math.pi)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: x if x.dtype == "bool" else abs(x),
    "neg _neg_view": operator.neg,
    "sign sgn": lambda x: x if x.dtype == "bool" else choose(x != x, 0, elementwise.sign(x)),
    "sigmoid": elementwise.sigmoid,
    "reciprocal": elementwise.reciprocal,
    "floor": elementwise.floor,
    "ceil": elementwise.ceil,
    "round.default prims.round": elementwise.round,
    "trunc": _truncate,
    "rsqrt": lambda x: 1 / elementwise.sqrt(x),
    "exp2": lambda x: elementwise.power(as_dtype(2, x.dtype), x),
    "log2": lambda x: elementwise.log(x) * (1 / math.log(2)),
    "log10": lambda x: elementwise.log(x) * (1 / math.log(10)),
    "relu": layers.relu,
    "silu": partial(scalar_function, "silu"),
    "hardtanh": elementwise.clip,
    "leaky_relu": partial(scalar_function, "leaky_relu"),
    "elu": partial(scalar_function, "elu"),
    "mul prims.mul": operator.mul,
    "div.Tensor div.Scalar true_divide prims.div": lambda a, b: a / b if a.dtype in _dtypes.FLOATS else _quotient(a, b),
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": _fmod,
    "pow": _power,
    "maximum max.other clamp_min": elementwise.maximum,
    "minimum min.other clamp_max": elementwise.minimum,
    "fmax": lambda a, b: choose((a > b) | (b != b), a, b),
    "fmin": lambda a, b: choose((a < b) | (b != b), a, b),
    "hypot": hypotenuse,
    "angle": lambda x: choose(x != x, x, choose(x < 0, as_dtype(math.pi, x.dtype), 0)),
    "conj_physical _conj_physical": lambda x: x,
    "i0": bessel_i0,
    "copysign": lambda a, b: choose(_is_negative(b), -abs(a), abs(a)),
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
}
_LIBRARY = "sqrt exp expm1 log log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc lgamma"
_TESTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "isnan": elementwise.isnan,
    "isinf": lambda x: abs(x) == math.inf if x.dtype in _dtypes.FLOATS else x != x,
    "signbit": lambda x: _is_negative(as_dtype(x, "float64")),
}


def _quotient(a: Expr, b: Expr) -> Expr:
    return _truncate(a / b) if a.dtype in _dtypes.FLOATS else apply("trunc_div", a, elementwise.checked_divisor(a, b))


def _test(function: Callable[..., Any], *operands: Tensor | float | Expr) -> Tensor:
    return map_elements(function, *operands, dtype=elementwise.common_dtype(operands))


def _register() -> None:
    for names, function in (_FUNCTIONS | {name: partial(apply, name) for name in _LIBRARY.split()}).items():
        converts(names)(partial(map_elements, function))
    for name, function in _TESTS.items():
        converts(name)(partial(_test, function))
    for name, own in {"and": "and_", "or": "or_", "xor": "xor", "not": "invert"}.items():
        converts(f"logical_{name}")(partial(map_elements, getattr(operator, own), dtype="bool"))
    converts("add")(partial(_add, operator.add))
    converts("sub")(partial(_add, operator.sub))
    converts("bitwise_left_shift __lshift__")(partial(_shift, True))
    converts("bitwise_right_shift __rshift__")(partial(_shift, False))


def _add(
    combine: Callable[..., Any], a: Tensor | float | Expr, b: Tensor | float | Expr, alpha: Tensor | float | Expr
) -> Tensor:
    if not isinstance(alpha, Expr) and alpha == 1:
        return map_elements(combine, a, b)
    return map_elements(lambda a, b, alpha: combine(a, b * alpha), a, b, alpha)


def _shift(goes_left: bool, a: Tensor | float | Expr, b: Tensor | float | Expr) -> Tensor:
    return apply_op("shift", widened(a), widened(b), goes_left)


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(a: Tensor | float | Expr, b: Tensor | float | Expr, mode: str | None) -> Tensor:
    return map_elements({None: operator.truediv, "floor": operator.floordiv, "trunc": _quotient}[mode], a, b)


@converts("clamp")
def _clamp(x: Tensor, low: Tensor | float | Expr | None, high: Tensor | float | Expr | None) -> Tensor:
    x = x if low is None else map_elements(elementwise.maximum, x, low)
    return x if high is None else map_elements(elementwise.minimum, x, high)


@converts("where.self")
def _where(condition: Tensor, a: Tensor | float | Expr, b: Tensor | float | Expr) -> Any:
    return elementwise.where(condition, as_tensor(a, result_dtype()), as_tensor(b, result_dtype()))


@converts("gelu")
def _gelu(x: Tensor, approximate: str) -> Tensor:
    return layers.gelu(x, approximate=approximate == "tanh")


@converts("native_dropout")
def _dropout(x: Tensor, chance: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    if is_training is not False and chance > 0:
        raise Error("dropout in training mode is not supported; call eval() on the module")
    return x, creation.ones(x.shape, "bool")


_register()
