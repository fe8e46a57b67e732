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
    round: lambda x: _integer(_math.round(x)),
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


def is_supported(expression: Any) -> bool:
    is_leaf = expression.is_Symbol or getattr(expression, "is_Integer", False)
    return bool(is_leaf or (type(expression).__name__ in _SYMPY and all(map(is_supported, expression.args))))


def from_sympy(expression: Any, symbols: dict[Any, Any]) -> Any:
    if expression in symbols:
        return symbols[expression]
    if getattr(expression, "is_Integer", False):
        return int(expression)
    if type(expression).__name__ not in _SYMPY:
        raise Error(f"the size {expression} is not supported")
    return reduce(_SYMPY[type(expression).__name__], [from_sympy(part, symbols) for part in expression.args])
