"""Elementwise functions. Each takes tensors, which broadcast, or scalar expressions. Types promote as in PyTorch."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.expr import (
    VARIES,
    Expr,
    Scalar,
    apply,
    dtype_of_number,
    in_kernel,
    is_number,
    scalar_function,
    to_expr,
    wrap,
)
from treadle._graphs.methods import register_methods
from treadle._graphs.step import open_step
from treadle._graphs.tensor import Tensor, TensorLike, to_tensor, use, use_exprs
from treadle._graphs.view import View
from treadle._native import native

Function = Callable[..., Any]
Operand: TypeAlias = "TensorLike | View"


def common_dtype(operands: Iterable[Any]) -> str:
    tiers: list[list[str]] = [[], [], []]
    for x in operands:
        if is_number(x):
            tiers[2].append(dtype_of_number(x))
        else:
            is_weak = (isinstance(x, Expr) and VARIES not in x._sources) or getattr(x, "ndim", 1) == 0
            tiers[int(is_weak)].append(x.dtype)
    return _dtypes.result_dtype(tiers)


def _operand(x: Operand) -> Any:
    if is_number(x) or isinstance(x, Tensor | Expr):
        return x
    return to_expr(x) if isinstance(x, View | np.generic) else to_tensor(x)


def map_operands(name: str, operands: list[Any], function: Callable[[list[Any]], Expr]) -> Any:
    """Applies `function` to scalars, or to the elements of tensors."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    exprs = [x for x in operands if isinstance(x, Expr)]
    if not tensors or any(VARIES in x._sources for x in exprs) or (in_kernel() and all(x.ndim == 0 for x in tensors)):
        return function(operands)
    with open_step(name) as step:
        use_exprs(step, exprs)

        def on_elements(elements: list[native.Expr]) -> native.Expr:
            wrapped = (wrap(element, sources=[VARIES]) for element in elements)
            return function([next(wrapped) if isinstance(x, Tensor) else x for x in operands])._expr

        return Tensor(step.builder.elementwise(name, [use(step, x) for x in tensors], on_elements), step)


def _elementwise(*, floats: bool = False) -> Callable[[Function], Function]:
    """Lifts a function of expressions of one dtype. With `floats`, others become float32, and halves are widened."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def lifted(*given: Operand) -> Any:
            operands = [_operand(x) for x in given]
            dtype = common_dtype(operands)
            if not floats:
                return map_operands(function.__name__, operands, lambda xs: function(*(to_expr(x, dtype) for x in xs)))
            dtype = dtype if dtype in _dtypes.FLOATS else "float32"
            working = _dtypes.accumulator(dtype)
            return map_operands(
                function.__name__, operands, lambda xs: to_expr(function(*(to_expr(x, working) for x in xs)), dtype)
            )

        signature = inspect.signature(function)
        parameters = [each.replace(kind=each.POSITIONAL_ONLY) for each in signature.parameters.values()]
        vars(lifted)["__signature__"] = signature.replace(parameters=parameters)
        return lifted

    return decorate


def _named(name: str, doc: str, arity: int, body: Function) -> Function:
    """`body` with a signature and a docstring of its own."""

    def unary(x: Operand, /) -> Any:
        return body(x)

    def binary(a: Operand, b: Operand, /) -> Any:
        return body(a, b)

    function: Function = unary if arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _primitive(name: str, op: str, doc: str, *, floats: bool = False, on_bools: str | None = None) -> Function:
    def body(*operands: Expr) -> Expr:
        return apply(on_bools if on_bools and operands[0].dtype == "bool" else op, *operands)

    return _elementwise(floats=floats)(_named(name, doc, 1 if op.isalpha() and op not in ("min", "max") else 2, body))


def _rounding(name: str, doc: str) -> Function:
    def function(x: Expr) -> Expr:
        return apply(name, x) if x.dtype in _dtypes.FLOATS else x

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return _elementwise()(function)


def _logical(name: str, op: str, doc: str) -> Function:
    def body(*operands: Operand) -> Any:
        return map_operands(
            name, [_operand(x) for x in operands], lambda xs: apply(op, *(to_expr(x, "bool") for x in xs))
        )

    return _named(name, doc, 1 if op == "not" else 2, body)


add = _primitive("add", "+", "`a + b` for each pair of elements. On bools it is `or`.", on_bools="|")
subtract = _primitive("subtract", "-", "`a - b` for each pair of elements.")
multiply = _primitive("multiply", "*", "`a * b` for each pair of elements. On bools it is `and`.", on_bools="&")
divide = _primitive("divide", "/", "`a / b` for each pair of elements. Integers give float32.", floats=True)
minimum = _primitive("minimum", "min", "The lesser of each pair of elements, or NaN if either is NaN.")
maximum = _primitive("maximum", "max", "The greater of each pair of elements, or NaN if either is NaN.")
bitwise_and = _primitive("bitwise_and", "&", "`a & b` for each pair of integers or bools.")
bitwise_or = _primitive("bitwise_or", "|", "`a | b` for each pair of integers or bools.")
bitwise_xor = _primitive("bitwise_xor", "^", "`a ^ b` for each pair of integers or bools.")
left_shift = _primitive("left_shift", "<<", "`a << b` for each pair of integers.")
right_shift = _primitive("right_shift", ">>", "`a >> b` for each pair of integers. A signed one keeps its sign.")
equal = _primitive("equal", "==", "`a == b` for each pair of elements, as bools.")
not_equal = _primitive("not_equal", "!=", "`a != b` for each pair of elements, as bools.")
less = _primitive("less", "<", "`a < b` for each pair of elements, as bools.")
less_equal = _primitive("less_equal", "<=", "`a <= b` for each pair of elements, as bools.")
negative = _primitive("negative", "neg", "`-x` for each element.")
invert = _primitive("invert", "not", "`~x`: flips every bit of each integer, or negates each bool.")
abs = _primitive("abs", "abs", "The absolute value of each element.")
sqrt = _primitive("sqrt", "sqrt", "The square root of each element.", floats=True)
exp = _primitive("exp", "exp", "e to the power of each element.", floats=True)
log = _primitive("log", "log", "The natural logarithm of each element.", floats=True)
tanh = _primitive("tanh", "tanh", "The hyperbolic tangent of each element.", floats=True)
erf = _primitive("erf", "erf", "The Gauss error function of each element.", floats=True)
sin = _primitive("sin", "sin", "The sine of each element, which is in radians.", floats=True)
cos = _primitive("cos", "cos", "The cosine of each element, which is in radians.", floats=True)
floor = _rounding("floor", "Rounds each element down to a whole number, in the same dtype.")
ceil = _rounding("ceil", "Rounds each element up to a whole number, in the same dtype.")
round = _rounding("round", "Rounds each element to the nearest whole number, in the same dtype. Ties go to even.")
logical_and = _logical("logical_and", "&", "Whether both of each pair of elements are not zero.")
logical_or = _logical("logical_or", "|", "Whether either of each pair of elements is not zero.")
logical_xor = _logical("logical_xor", "^", "Whether exactly one of each pair of elements is not zero.")
logical_not = _logical("logical_not", "not", "Whether each element is zero.")


def greater(a: Operand, b: Operand) -> Any:
    """`a > b` for each pair of elements, as bools."""
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Any:
    """`a >= b` for each pair of elements, as bools."""
    return less_equal(b, a)


def checked_divisor(dividend: Expr, divisor: Expr) -> Expr:
    if VARIES not in dividend._sources | divisor._sources and divisor.op != "const":
        return divisor  # Among sizes, 0 over 0 is an empty dimension.
    return wrap(native.checked((divisor != 0)._expr, divisor._expr, "integer division by zero"), [divisor])


def _choose(condition: Expr, a: Scalar, b: Expr) -> Expr:
    return apply("select", condition, to_expr(a, b.dtype), b)


@_elementwise()
def remainder(a: Expr, b: Expr) -> Expr:
    """`a % b` for each pair of elements. The result has the sign of `b`, as in Python."""
    if a.dtype not in _dtypes.FLOATS:
        return apply("%", a, checked_divisor(a, b))
    return scalar_function("float_remainder", a, b)


@_elementwise()
def floor_divide(a: Expr, b: Expr) -> Expr:
    """`a // b` for each pair of elements, rounded toward minus infinity. Integer division by zero is an error."""
    if a.dtype not in _dtypes.FLOATS:
        return apply("/", a, checked_divisor(a, b))
    # As in NumPy: the exact multiple of `b`, not the floor of a quotient that may have rounded up.
    rest = apply("trunc_mod", a, b)
    whole = apply("round", (a - rest) / b)
    return _choose(b == 0, a / b, _choose((rest != 0) & ((rest < 0) != (b < 0)), whole - 1, whole))


@_elementwise()
def power(a: Expr, b: Expr) -> Expr:
    """`a ** b` for each pair of elements."""
    return scalar_function("power", a, b)


@_elementwise(floats=True)
def sigmoid(x: Expr) -> Expr:
    """`1 / (1 + exp(-x))` for each element."""
    return scalar_function("sigmoid", x)


@_elementwise()
def sign(x: Expr) -> Expr:
    """-1, 0 or 1 for each element, by its sign."""
    return x if x.dtype == "bool" else scalar_function("sign", x)


@_elementwise()
def isnan(x: Expr) -> Any:
    """Whether each element is NaN."""
    return x != x


@_elementwise(floats=True)
def reciprocal(x: Expr) -> Any:
    """`1 / x` for each element. Integers give float32."""
    return 1 / x


def isinf(x: Operand) -> Any:
    """Whether each element is plus or minus infinity."""
    return abs(multiply(x, 1.0)) == float("inf")


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Any:
    """Limits each element to the range from `min` to `max`. Either bound may be left out."""
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def astype(x: Operand, dtype: DTypeLike) -> Any:
    """Converts each element to `dtype`. Floats go to integers by rounding toward zero."""
    name = _dtypes.dtype_name(dtype)
    operand = _operand(x)
    if getattr(operand, "dtype", None) == name:
        return operand
    return map_operands(
        "astype", [operand], lambda xs: to_expr(to_expr(xs[0]) if not isinstance(xs[0], float) else xs[0], name)
    )


def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """`a` where `condition` is true, and `b` elsewhere. On scalar expressions only the chosen side is evaluated, so the
    condition can guard an index.
    """
    operands = [_operand(x) for x in (condition, a, b)]
    dtype = common_dtype(operands[1:])
    op = "select" if any(isinstance(x, Tensor) for x in operands) and not in_kernel() else "if_else"
    return map_operands(
        "where", operands, lambda xs: apply(op, to_expr(xs[0], "bool"), to_expr(xs[1], dtype), to_expr(xs[2], dtype))
    )


def bitcast(x: Scalar, dtype: DTypeLike) -> Expr:
    """The bits of a scalar or vector expression, as another dtype."""
    expr = to_expr(x)
    name = _dtypes.dtype_name(dtype)
    if "bool" in (name, expr.dtype):
        raise Error("bool has no bits to reinterpret; use astype")
    return wrap(native.bitcast(name, expr._expr), [expr])


def promoted(*operands: object) -> list[Tensor]:
    tensors = [to_tensor(x) for x in operands]
    dtype = common_dtype(tensors) if tensors else ""
    return [astype(x, dtype) for x in tensors]


register_methods(add, subtract, multiply, divide, floor_divide, remainder, power, negative, abs, astype)
register_methods(bitwise_and, bitwise_or, bitwise_xor, left_shift, right_shift, invert)
register_methods(less, less_equal, equal, not_equal)
