"""Integers of more than 64 bits, computed by the model with the schoolbook methods.

One is a vector of digits in two's complement, the least significant first. Its length follows from a bound on its
magnitude, so no operation overflows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle._error import Error
from treadle._graphs.expr import Expr, to_expr
from treadle._graphs.tensor import Tensor, constant
from treadle._graphs.view import View
from treadle._kernels.builder import alloc, let, loop, when
from treadle._kernels.compute import compute, loops, reduce_axis
from treadle._ops import creation, elementwise, reduction
from treadle._torch.table import element_of, require

_DIGIT_BITS = 16
_DIGIT_MASK = 2**_DIGIT_BITS - 1
_INT64_DIGITS = 64 // _DIGIT_BITS


def _digit_count(most: int) -> int:
    """There is room for a sign, and for a remainder to be doubled."""
    return max((most.bit_length() + 1) // _DIGIT_BITS + 1, _INT64_DIGITS)


def _carried(columns: Tensor) -> Tensor:
    """Digits, from sums for each place that may be negative or too large."""

    def body(digits: View) -> None:
        carry = alloc((), "int64")
        with loop(len(columns)) as i:
            total = let(columns[i] + carry[()])
            digits[i], carry[()] = total & _DIGIT_MASK, total >> _DIGIT_BITS

    result: Tensor = loops(columns.shape, "int64", body)
    return result


def _sign_bit(digits: Tensor) -> Any:
    return digits[len(digits) - 1] >> (_DIGIT_BITS - 1)


def _resized(digits: Tensor, count: int) -> Tensor:
    last = len(digits) - 1
    result: Tensor = compute(
        count,
        lambda i: elementwise.where(i <= last, digits[elementwise.minimum(i, last)], _sign_bit(digits) * _DIGIT_MASK),
    )
    return result


def _negated_if(condition: Tensor | Expr, digits: Tensor) -> Tensor:
    """`condition` is 0 or 1."""
    return _carried(digits * (1 - 2 * condition))


@dataclass(frozen=True)
class BigInteger:
    digits: Tensor
    most: int  # A bound on its magnitude.

    @staticmethod
    def of(value: int | Expr, most: int) -> BigInteger:
        count = _digit_count(most)
        if isinstance(value, int):
            return BigInteger(constant([value >> _DIGIT_BITS * i & _DIGIT_MASK for i in range(count)]), most)
        shifts = constant([min(_DIGIT_BITS * i, 63) for i in range(count)])
        return BigInteger((creation.full((), value, "int64") >> shifts) & _DIGIT_MASK, most)

    def sign(self) -> Expr:
        return element_of(elementwise.where(_sign_bit(self.digits) != 0, -1, elementwise.sign(self.digits.max())))

    def to_int64(self) -> Expr:
        low = self.digits[:_INT64_DIGITS]
        if self.most >= 2**63:
            fits = reduction.all(_resized(low, len(self.digits)) == self.digits)
            require(element_of(fits), "an integer that is given to a tensor, or returned, does not fit 64 bits")
        return element_of((low << constant([_DIGIT_BITS * i for i in range(_INT64_DIGITS)])).sum())

    def to_float64(self) -> Expr:
        if self.most.bit_length() > 1000:
            raise Error("an integer that may have more than 1000 bits cannot be converted to a float")
        is_negative = _sign_bit(self.digits)
        places = constant([2.0 ** (_DIGIT_BITS * i) for i in range(len(self.digits))], "float64")
        return to_expr(element_of((_negated_if(is_negative, self.digits) * places).sum() * (1 - 2 * is_negative)))


def _product(a: Tensor, b: Tensor) -> Tensor:
    def column(i: Expr) -> Any:
        k = reduce_axis(i + 1)
        return reduction.sum(a[k] * b[i - k], k)

    return _carried(compute(len(a), column))


def _divide_magnitudes(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Long division, a bit at a time: the quotient and the remainder."""
    count = len(a)

    def body(quotient: View, rest: View) -> None:
        with loop(count * _DIGIT_BITS) as step:
            place = count * _DIGIT_BITS - 1 - step
            digit, bit = let(place // _DIGIT_BITS), let(place % _DIGIT_BITS)
            carry, borrow, difference = alloc((), "int64"), alloc((), "int64"), alloc(count, "int64")
            carry[()] = (a[digit] >> bit) & 1
            with loop(count) as i:
                doubled = let(rest[i] * 2 + carry[()])
                rest[i], carry[()] = doubled & _DIGIT_MASK, doubled >> _DIGIT_BITS
                less = let(rest[i] - b[i] + borrow[()])
                difference[i], borrow[()] = less & _DIGIT_MASK, less >> _DIGIT_BITS
            with when(borrow[()] == 0):
                quotient[digit] = quotient[digit] | (1 << bit)
                with loop(count) as i:
                    rest[i] = difference[i]

    results: tuple[Tensor, Tensor] = loops([count, count], ["int64", "int64"], body)
    return results


def _floor_divide(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """As Python's `divmod`."""
    require(element_of(reduction.any(b)), "integer division by zero")
    a_sign, b_sign = _sign_bit(a), _sign_bit(b)
    quotient, rest = _divide_magnitudes(_negated_if(a_sign, a), _negated_if(b_sign, b))
    rounds_down = (a_sign ^ b_sign) * elementwise.sign(rest.max())
    one = constant([1] + [0] * (len(a) - 1))
    return (
        _negated_if(a_sign ^ b_sign, quotient + one * rounds_down),
        _carried(rest * (1 - 2 * a_sign) + b * rounds_down),
    )


_OPERATIONS: dict[Callable[..., Any], Callable[[Tensor, Tensor], Tensor]] = {
    operator.add: lambda a, b: _carried(a + b),
    operator.sub: lambda a, b: _carried(a - b),
    operator.mul: _product,
    operator.floordiv: lambda a, b: _floor_divide(a, b)[0],
    operator.mod: lambda a, b: _floor_divide(a, b)[1],
    operator.and_: operator.and_,
    operator.or_: operator.or_,
    operator.xor: operator.xor,
    elementwise.maximum: lambda a, b: elementwise.where(_sign_bit(_carried(a - b)) != 0, b, a),
    elementwise.minimum: lambda a, b: elementwise.where(_sign_bit(_carried(a - b)) != 0, a, b),
}


def combine(function: Callable[..., Any], a: BigInteger, b: BigInteger, most: int) -> BigInteger:
    """`most` bounds the result."""
    count = _digit_count(max(a.most, b.most, most))
    digits = _OPERATIONS[function](_resized(a.digits, count), _resized(b.digits, count))
    return BigInteger(digits[: _digit_count(most)], most)
