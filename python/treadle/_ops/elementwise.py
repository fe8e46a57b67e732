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


def _named(name: str, arity: int, body: Function) -> Function:
    """`body` with a signature of its own."""

    def unary(x: Operand, /) -> Any:
        return body(x)

    def binary(a: Operand, b: Operand, /) -> Any:
        return body(a, b)

    function: Function = unary if arity == 1 else binary
    function.__name__ = function.__qualname__ = name
    return function


def _primitive(name: str, op: str, *, floats: bool = False, on_bools: str | None = None) -> Function:
    def body(*operands: Expr) -> Expr:
        return apply(on_bools if on_bools and operands[0].dtype == "bool" else op, *operands)

    return _elementwise(floats=floats)(_named(name, 1 if op.isalpha() and op not in ("min", "max") else 2, body))


def _rounding(name: str) -> Function:
    def function(x: Expr) -> Expr:
        return apply(name, x) if x.dtype in _dtypes.FLOATS else x

    function.__name__ = function.__qualname__ = name
    return _elementwise()(function)


def _logical(name: str, op: str) -> Function:
    def body(*operands: Operand) -> Any:
        return map_operands(
            name, [_operand(x) for x in operands], lambda xs: apply(op, *(to_expr(x, "bool") for x in xs))
        )

    return _named(name, 1 if op == "not" else 2, body)


add = _primitive("add", "+", on_bools="|")
subtract = _primitive("subtract", "-")
multiply = _primitive("multiply", "*", on_bools="&")
divide = _primitive("divide", "/", floats=True)
minimum = _primitive("minimum", "min")
maximum = _primitive("maximum", "max")
bitwise_and = _primitive("bitwise_and", "&")
bitwise_or = _primitive("bitwise_or", "|")
bitwise_xor = _primitive("bitwise_xor", "^")
left_shift = _primitive("left_shift", "<<")
right_shift = _primitive("right_shift", ">>")
equal = _primitive("equal", "==")
not_equal = _primitive("not_equal", "!=")
less = _primitive("less", "<")
less_equal = _primitive("less_equal", "<=")
negative = _primitive("negative", "neg")
invert = _primitive("invert", "not")
abs = _primitive("abs", "abs")
sqrt = _primitive("sqrt", "sqrt", floats=True)
exp = _primitive("exp", "exp", floats=True)
log = _primitive("log", "log", floats=True)
tanh = _primitive("tanh", "tanh", floats=True)
erf = _primitive("erf", "erf", floats=True)
sin = _primitive("sin", "sin", floats=True)
cos = _primitive("cos", "cos", floats=True)
floor = _rounding("floor")
ceil = _rounding("ceil")
round = _rounding("round")  # Ties go to the even number.
logical_and = _logical("logical_and", "&")
logical_or = _logical("logical_or", "|")
logical_xor = _logical("logical_xor", "^")
logical_not = _logical("logical_not", "not")


def greater(a: Operand, b: Operand) -> Any:
    return less(b, a)


def greater_equal(a: Operand, b: Operand) -> Any:
    return less_equal(b, a)


def checked_divisor(dividend: Expr, divisor: Expr) -> Expr:
    if VARIES not in dividend._sources | divisor._sources and divisor.op != "const":
        return divisor  # Among sizes, 0 over 0 is an empty dimension.
    return wrap(native.checked((divisor != 0)._expr, divisor._expr, "integer division by zero"), [divisor])


def _choose(condition: Expr, a: Scalar, b: Expr) -> Expr:
    return apply("select", condition, to_expr(a, b.dtype), b)


@_elementwise()
def remainder(a: Expr, b: Expr) -> Expr:
    """Has the sign of `b`."""
    if a.dtype not in _dtypes.FLOATS:
        return apply("%", a, checked_divisor(a, b))
    return scalar_function("float_remainder", a, b)


@_elementwise()
def floor_divide(a: Expr, b: Expr) -> Expr:
    if a.dtype not in _dtypes.FLOATS:
        return apply("/", a, checked_divisor(a, b))
    # As in NumPy: the exact multiple of `b`, not the floor of a quotient that may have rounded up.
    rest = apply("trunc_mod", a, b)
    whole = apply("round", (a - rest) / b)
    return _choose(b == 0, a / b, _choose((rest != 0) & ((rest < 0) != (b < 0)), whole - 1, whole))


@_elementwise()
def power(a: Expr, b: Expr) -> Expr:
    return scalar_function("power", a, b)


@_elementwise(floats=True)
def sigmoid(x: Expr) -> Expr:
    return scalar_function("sigmoid", x)


@_elementwise()
def sign(x: Expr) -> Expr:
    return x if x.dtype == "bool" else scalar_function("sign", x)


@_elementwise()
def isnan(x: Expr) -> Any:
    return x != x


@_elementwise(floats=True)
def reciprocal(x: Expr) -> Any:
    return 1 / x


def isinf(x: Operand) -> Any:
    return abs(multiply(x, 1.0)) == float("inf")


def clip(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def astype(x: Operand, dtype: DTypeLike) -> Any:
    """Floats go to integers toward zero."""
    name = _dtypes.dtype_name(dtype)
    operand = _operand(x)
    if getattr(operand, "dtype", None) == name:
        return operand
    return map_operands(
        "astype", [operand], lambda xs: to_expr(to_expr(xs[0]) if not isinstance(xs[0], float) else xs[0], name)
    )


def where(condition: Operand, a: Operand, b: Operand) -> Any:
    """On scalar expressions, only the chosen side is evaluated, so the condition can guard an index."""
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
