"""Arithmetic on Python's integers, which never overflow.

Each result carries bounds on its magnitude. Sizes are small in practice, so ordinary arithmetic on them stays an int64
expression that the compiler can reason about, with a check where it could overflow. A result that is likely to
overflow, as a hash is, becomes a `BigInteger`.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from treadle._graphs.expr import Expr, to_expr
from treadle._graphs.step import open_step
from treadle._ops import elementwise, indexing
from treadle._torch import big_integers
from treadle._torch.big_integers import BigInteger
from treadle._torch.table import require

INT64_LIMIT = 2**63
# Four sizes like this can be multiplied in int64.
_LIKELY_SIZE = 2**15
# A float64 estimate below this proves that the exact value fits int64.
_SAFE_ESTIMATE = float(2**63 - 2**13)


Integer: TypeAlias = int | Expr | BigInteger


class Bounds(NamedTuple):
    """On a magnitude: one that holds for sizes of `_LIKELY_SIZE`, and one that always does."""

    likely: int
    most: int


class _Bounded(Expr):
    bounds: Bounds


def with_bounds(value: Expr, likely: int, most: int) -> Expr:
    """The result depends on the open step, and so keeps its checks."""
    with open_step("integer") as step:
        result = object.__new__(_Bounded)
        result._expr, result._sources, result.bounds = value._expr, value._sources | {step}, Bounds(likely, most)
        return result


def is_integer(x: object) -> bool:
    return isinstance(x, int | BigInteger) or (isinstance(x, Expr) and x.dtype in ("int64", "bool"))


def _bounds(x: Integer) -> Bounds:
    if isinstance(x, _Bounded):
        return x.bounds
    if isinstance(x, Expr):
        return Bounds(_LIKELY_SIZE, indexing.FAR)
    most = x.most if isinstance(x, BigInteger) else abs(x)
    return Bounds(most, most)


def narrowed(x: Integer) -> Any:
    """As an operand of a tensor op, where PyTorch too needs an integer to fit 64 bits."""
    return x.to_int64() if isinstance(x, BigInteger) else x


def to_float(x: Integer | float) -> Expr:
    return x.to_float64() if isinstance(x, BigInteger) else to_expr(x, "float64")


def _widened(x: Integer) -> BigInteger:
    return x if isinstance(x, BigInteger) else BigInteger.of(x, _bounds(x).most)


def _is_big(x: Integer) -> bool:
    return isinstance(x, BigInteger) or (isinstance(x, int) and not -INT64_LIMIT <= x < INT64_LIMIT)


def _bitwise_bound(a: int, b: int) -> int:
    return 1 << max(a, b).bit_length()


# The bound on each operator's result, from those on its operands.
_BOUNDS: dict[Callable[..., Any], Callable[[int, int], int]] = {
    operator.add: operator.add,
    operator.sub: operator.add,
    operator.mul: operator.mul,
    operator.floordiv: lambda a, _: a,
    operator.mod: lambda _, b: b,
    operator.and_: _bitwise_bound,
    operator.or_: _bitwise_bound,
    operator.xor: _bitwise_bound,
    elementwise.maximum: max,
    elementwise.minimum: max,
}


def _result_bound(function: Callable[..., Any], a: int, b: int, constant: int | None) -> int:
    """`constant` is the second operand, if that is known."""
    if function is operator.floordiv and constant:
        return a // b + 1
    if function is operator.and_ and constant is not None and constant >= 0:
        return constant
    return _BOUNDS[function](a, b)


def combine(function: Callable[..., Any], a: Integer, b: Integer) -> Any:
    """`function` is one of those in `_BOUNDS`."""
    if isinstance(a, int) and isinstance(b, int):
        return {elementwise.maximum: max, elementwise.minimum: min}.get(function, function)(a, b)
    a, b = (to_expr(x, "int64") if isinstance(x, Expr) else x for x in (a, b))
    constant = b if isinstance(b, int) else None
    likely, most = (_result_bound(function, *pair, constant) for pair in zip(_bounds(a), _bounds(b), strict=True))
    can_overflow = function in (operator.add, operator.sub, operator.mul)
    if _is_big(a) or _is_big(b) or (can_overflow and likely >= INT64_LIMIT):
        result = big_integers.combine(function, _widened(a), _widened(b), most)
        return result if most >= INT64_LIMIT else with_bounds(result.to_int64(), most, most)
    if can_overflow and most >= INT64_LIMIT:
        _require_int64(function(to_float(a), to_float(b)))
        most = INT64_LIMIT
    return with_bounds(function(a, b), likely, most)


def _require_int64(estimate: Expr) -> None:
    require(abs(estimate) < _SAFE_ESTIMATE, "an integer that is computed from sizes does not fit 64 bits")


def compare(function: Callable[..., Any], a: Integer, b: Integer) -> Any:
    if _is_big(a) or _is_big(b):
        return function(_widened(combine(operator.sub, a, b)).sign(), 0)
    return function(a, b)


def power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int):
        if exponent <= 1:
            return base if exponent else 1
        half = power(base, exponent // 2)
        square = combine(operator.mul, half, half)
        return combine(operator.mul, square, base) if exponent % 2 else square
    base, exponent = narrowed(base), narrowed(exponent)
    require(exponent >= 0, "an integer's exponent, or the count of a shift, is negative")
    _require_int64(to_float(base) ** to_float(exponent))
    return with_bounds(base**exponent, _LIKELY_SIZE, INT64_LIMIT)


def shift_left(a: Integer, count: Integer) -> Any:
    return combine(operator.mul, a, power(2, count))


def shift_right(a: Integer, count: Integer) -> Any:
    if isinstance(count, int) or _is_big(a):
        return combine(operator.floordiv, a, power(2, count))
    require(narrowed(count) >= 0, "the count of a shift is negative")
    return with_bounds(a >> elementwise.minimum(narrowed(count), 63), *_bounds(a))


def choose(condition: bool | Expr, a: Integer, b: Integer) -> Any:
    if _is_big(a) or _is_big(b):
        return combine(operator.add, b, combine(operator.mul, combine(operator.sub, a, b), condition))
    return with_bounds(elementwise.where(condition, narrowed(a), narrowed(b)), *map(max, _bounds(a), _bounds(b)))
