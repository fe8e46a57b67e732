"""PyTorch's symbolic numbers as Treadle's expressions."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from treadle._error import Error
from treadle._graphs.expr import Expr, apply, to_expr
from treadle._ops import creation, elementwise, indexing
from treadle._torch import integers
from treadle._torch.integers import is_integer, to_float
from treadle._torch.table import current_node, require

Number: TypeAlias = integers.Integer | float


def _is_size_argument(user: Node, number: Node) -> bool:
    if user.target is torch.ops.aten.arange.start_step:
        return True
    arguments = user.target._schema.arguments
    values = dict(zip((argument.name for argument in arguments), user.args, strict=False)) | dict(user.kwargs)
    return any(
        "int" in str(argument.type) and any(x is number for x in torch.utils._pytree.tree_leaves(values[argument.name]))
        for argument in arguments
        if argument.name in values
    )


def _serves_as_size(number: Node) -> bool:
    """Whether an op takes it, or something that grows with it, for a size or a position."""
    growing = (operator.add, operator.sub, operator.mul, operator.neg, torch.sym_max, torch.sym_min, torch.sym_sum)
    seen: set[Node] = set()
    pending = [number]
    while pending:
        node = pending.pop()
        for user in node.users.keys() - seen:
            if user.target in growing:
                seen.add(user)
                pending.append(user)
            elif user.target is torch.ops.higher_order.cond or (
                isinstance(user.target, torch._ops.OpOverload) and _is_size_argument(user, node)
            ):
                return True
    return False


def new_integer(value: Expr, node: Node) -> Expr:
    """The value of `node`, an integer that comes from data or from a float. A size must be in the range of sizes."""
    if not _serves_as_size(node):
        return integers.with_bounds(to_expr(value, "int64"), integers.INT64_LIMIT, integers.INT64_LIMIT)
    require(abs(to_float(value)) <= indexing.FAR, "an integer that serves as a size must be within 2^47")
    return as_size(value)


def as_size(value: Expr) -> Expr:
    return indexing.size_from(creation.full((), to_expr(value, "int64")))


def _integer(rounding: Callable[[Expr], Expr], x: Any) -> Any:
    if is_integer(x):
        return to_expr(x, "int64") if isinstance(x, Expr) else x
    value = rounding(to_float(x))
    require(abs(value) < float(integers.INT64_LIMIT), "a float that is converted to an integer does not fit 64 bits")
    node = current_node.get(None)
    is_own = node is not None and node.target in FUNCTIONS
    return new_integer(value, node) if is_own else integers.with_bounds(to_expr(value, "int64"), 2**63, 2**63)


def _round(x: Any, digits: int | None = None) -> Any:
    if digits is not None:
        raise Error("rounding a symbolic number to digits is not supported")
    return _integer(elementwise.round, x)


def _binary(function: Callable[..., Any], on_integers: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Python's floats are float64."""

    def apply_to(a: Any, b: Any) -> Any:
        return on_integers(a, b) if is_integer(a) and is_integer(b) else function(to_float(a), to_float(b))

    return apply_to


def _arithmetic(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return _binary(function, partial(integers.combine, function))


def _bitwise(function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def apply_to(a: Any, b: Any) -> Any:
        are_bools = all(isinstance(x, bool) or getattr(x, "dtype", None) == "bool" for x in (a, b))
        return function(a, b) if are_bools else integers.combine(function, a, b)

    return apply_to


def _power(base: Any, exponent: Any) -> Any:
    is_exact = is_integer(base) and is_integer(exponent) and not (isinstance(exponent, int) and exponent < 0)
    return integers.power(base, exponent) if is_exact else to_float(base) ** to_float(exponent)


def _negative(x: Any) -> Any:
    return integers.combine(operator.sub, 0, x) if is_integer(x) else -to_float(x)


def _absolute(x: Any) -> Any:
    return integers.combine(elementwise.maximum, x, _negative(x)) if is_integer(x) else abs(to_float(x))


def _choose(condition: Any, a: Any, b: Any) -> Any:
    if not all(map(is_integer, (a, b))):
        return elementwise.where(condition, to_float(a), to_float(b))
    return integers.choose(condition, a, b)


_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)

# What a graph calls on numbers.
FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{function: _arithmetic(function) for function in _ARITHMETIC},
    **{function: _bitwise(function) for function in (operator.and_, operator.or_, operator.xor)},
    **{function: _binary(function, partial(integers.compare, function)) for function in _COMPARISONS},
    operator.pow: _power,
    operator.lshift: integers.shift_left,
    operator.rshift: integers.shift_right,
    operator.truediv: lambda a, b: to_float(a) / to_float(b),
    operator.neg: _negative,
    operator.abs: _absolute,
    operator.pos: lambda x: x,
    math.floor: partial(_integer, elementwise.floor),
    math.ceil: partial(_integer, elementwise.ceil),
    math.trunc: partial(_integer, to_expr),
    round: _round,
    torch.sym_int: partial(_integer, to_expr),
    torch.sym_float: to_float,
    torch.sym_not: elementwise.logical_not,
    torch.sym_max: _arithmetic(elementwise.maximum),
    torch.sym_min: _arithmetic(elementwise.minimum),
    torch.sym_ite: _choose,
    torch.sym_sum: lambda terms: reduce(FUNCTIONS[operator.add], terms),
    torch._sym_sqrt: lambda x: elementwise.sqrt(to_float(x)),
}

# By the name of a SymPy class. One that has more than two arguments is folded.
_SYMPY_NAMES: dict[Any, str] = {
    operator.add: "Add",
    operator.mul: "Mul",
    operator.pow: "Pow PowByNatural FloatPow",
    operator.floordiv: "FloorDiv CleanDiv",
    operator.mod: "Mod PythonMod",
    operator.truediv: "IntTrueDiv FloatTrueDiv",
    operator.and_: "And BitwiseFn_bitwise_and",
    operator.or_: "Or BitwiseFn_bitwise_or",
    operator.xor: "BitwiseFn_bitwise_xor",
    operator.eq: "Equality",
    operator.ne: "Unequality",
    operator.le: "LessThan",
    operator.lt: "StrictLessThan",
    operator.ge: "GreaterThan",
    operator.gt: "StrictGreaterThan",
    operator.abs: "Abs",
    operator.pos: "Identity",
    math.floor: "FloorToInt floor",
    math.ceil: "CeilToInt ceiling",
    math.trunc: "TruncToInt",
    round: "RoundToInt",
    torch.sym_max: "Max",
    torch.sym_min: "Min",
    torch.sym_not: "Not",
    torch.sym_float: "ToFloat",
}
_SYMPY: dict[str, Callable[..., Any]] = {
    **{name: FUNCTIONS[function] for function, names in _SYMPY_NAMES.items() for name in names.split()},
    **{f"OpaqueUnaryFn_{name}": lambda x, name=name: apply(name, to_float(x)) for name in ("sqrt", "exp", "log")},
}


def only_excludes_0_or_1(guard: sympy.Basic) -> bool:
    """A trace that takes every size for 2 or more may leave such a guard where its code needs none."""
    symbols = list(guard.free_symbols)
    try:
        return any(side in (0, 1, 2) for side in guard.args) and all(
            guard.subs(dict.fromkeys(symbols, 2) | {symbol: size}) for symbol in symbols for size in range(2, 10)
        )
    except ZeroDivisionError:
        return False


def describe(expression: sympy.Basic, names: dict[str, str]) -> str:
    """As Python source. `names` has those of some of its symbols."""
    renamed = expression.xreplace(
        {s: sympy.Symbol(names[s.name], **s.assumptions0) for s in expression.free_symbols if s.name in names}
    )
    return str(PythonPrinter().doprint(renamed))


def from_sympy(expression: sympy.Basic, symbols: dict[sympy.Basic, Any]) -> Any:
    if expression in symbols:
        return symbols[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression in (sympy.true, sympy.false):
        return bool(expression)
    if isinstance(expression, sympy.Piecewise):
        cases = [[from_sympy(part, symbols) for part in case] for case in reversed(expression.args)]
        return reduce(lambda rest, case: _choose(case[1], case[0], rest), cases[1:], cases[0][0])
    if (function := _SYMPY.get(type(expression).__name__)) is None:
        raise Error(f"the trace depends on {expression}, which Treadle cannot compute from the sizes of the inputs")
    operands = [from_sympy(part, symbols) for part in expression.args]
    return function(*operands) if len(operands) == 1 else reduce(function, operands)
