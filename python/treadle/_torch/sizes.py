"""PyTorch's symbolic numbers as Treadle's expressions."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from treadle import _indexing, _math, _ops
from treadle._error import Error
from treadle._expr import Expr, to_expr


def _real(x: Any) -> Expr:
    return to_expr(x, "float64")


def _integer(x: Any) -> Any:
    """A size that comes from floats is held to the range of sizes."""
    return x if to_expr(x).dtype == "int64" else _indexing.size_from(_ops.full((), to_expr(x, "int64")))


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        raise Error("rounding a symbolic number to digits is not supported")
    return _integer(_math.round(x))


def _arithmetic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Python's floats are float64."""
    return lambda *operands: function(*(_real(x) if isinstance(x, float) else x for x in operands))


_OPERATORS = "add sub mul floordiv mod pow neg abs eq ne lt le gt ge and_ or_ lshift rshift"

# What a graph calls on numbers.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): _arithmetic(getattr(operator, name)) for name in _OPERATORS.split()},
    operator.truediv: lambda a, b: _real(a) / _real(b),
    operator.pos: lambda x: x,
    math.floor: lambda x: _integer(_math.floor(x)),
    math.ceil: lambda x: _integer(_math.ceil(x)),
    math.trunc: _integer,
    round: _round,
    torch.sym_int: _integer,
    torch.sym_float: _real,
    torch.sym_not: _math.logical_not,
    torch.sym_max: _arithmetic(_math.maximum),
    torch.sym_min: _arithmetic(_math.minimum),
    torch.sym_ite: _arithmetic(_math.where),
    torch.sym_sum: sum,
    torch._sym_sqrt: lambda x: _math.sqrt(_real(x)),
}

_SYMPY: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(["Pow", "PowByNatural"], operator.pow),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], FUNCTIONS[operator.truediv]),
    "FloatPow": operator.pow,
    "Max": _math.maximum,
    "Min": _math.minimum,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
}
_SYMPY_UNARY: dict[str, Callable[..., Any]] = {
    "Not": _math.logical_not,
    "Abs": abs,
    "ToFloat": _real,
    "TruncToInt": _integer,
    "FloorToInt": FUNCTIONS[math.floor],
    "CeilToInt": FUNCTIONS[math.ceil],
    "RoundToInt": _round,
}


def is_supported(expression: Any) -> bool:
    is_leaf = expression.is_Symbol or expression.is_Integer or expression.is_Float
    is_known = type(expression).__name__ in _SYMPY | _SYMPY_UNARY
    return bool(is_leaf or (is_known and all(map(is_supported, expression.args))))


def only_excludes_0_or_1(guard: Any) -> bool:
    """A trace takes every size for 2 or more, and may leave such a guard where its code needs none."""
    symbols = list(guard.free_symbols)
    return any(side in (0, 1, 2) for side in guard.args) and all(
        guard.subs(dict.fromkeys(symbols, 2) | {symbol: size}) for symbol in symbols for size in range(2, 10)
    )


def from_sympy(expression: Any, symbols: dict[Any, Any]) -> Any:
    if expression in symbols:
        return symbols[expression]
    if expression.is_Integer or expression.is_Float:
        return int(expression) if expression.is_Integer else _real(float(expression))
    if unary := _SYMPY_UNARY.get(type(expression).__name__):
        return unary(from_sympy(expression.args[0], symbols))
    if type(expression).__name__ not in _SYMPY:
        raise Error(f"the size {expression} is not supported")
    return reduce(_SYMPY[type(expression).__name__], [from_sympy(part, symbols) for part in expression.args])
