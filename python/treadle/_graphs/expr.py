"""Scalar expressions of the loop IR."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.methods import Operators
from treadle._native import native

# Among an expression's sources: it holds a loop variable or a load, so it is no mere size.
VARIES = object()

_in_kernel: ContextVar[bool] = ContextVar("in_kernel", default=False)
_symbols: dict[str, native.Expr] = {}
_classes: dict[str, type[Expr]] = {}  # By the op of the expressions that have a class of their own.


@contextmanager
def kernel_scope() -> Iterator[None]:
    """Within it, indexing a tensor gives an element, not another tensor."""
    token = _in_kernel.set(True)
    try:
        yield
    finally:
        _in_kernel.reset(token)


def in_kernel() -> bool:
    return _in_kernel.get()


class Expr(Operators):
    """A scalar: an element of a tensor, a loop variable, a symbolic size, or arithmetic on those."""

    __module__ = "treadle.ir"
    _expr: native.Expr
    _sources: frozenset[object]  # The steps and reductions that it depends on.

    def __init_subclass__(cls, op: str | None = None) -> None:
        if op:
            _classes[op] = cls

    @property
    def op(self) -> str:
        """As the printed IR spells it: "+", "max", "load", "cast"."""
        return str(self._expr.op)

    @property
    def dtype(self) -> str:
        """The name of its type, such as "float32"."""
        return str(self._expr.dtype)

    @property
    def args(self) -> tuple[Expr, ...]:
        """Its operands, in order. Those of a load are its indices."""
        return tuple(wrap(arg, [self]) for arg in self._expr.args)

    def same_as(self, other: Expr) -> bool:
        """Whether the two are built alike from the same variables. (`==` builds a comparison.)"""
        return bool(self._expr.same(to_expr(other)._expr))

    def __bool__(self) -> bool:
        simple = self._expr.simplified()
        if simple.op != "const":
            raise Error(
                f"{self} is not known until the model runs, so Python cannot branch on it; use td.where, & or |"
            )
        return bool(simple.value)

    def __repr__(self) -> str:
        return str(self._expr)


class Var(Expr, op="var"):
    """A variable is an identity: a new one differs from every other, whatever its name."""

    __module__ = "treadle.ir"

    def __init__(self, name: str, dtype: DTypeLike = "int64") -> None:
        self._expr = native.variable(str(name), _dtypes.dtype_name(dtype), "int64")
        self._sources = frozenset([VARIES])

    @property
    def name(self) -> str:
        """The name that the printed IR shows."""
        return str(self._expr.text)


class Const(Expr, op="const"):
    """A number in the IR. By default, a Python float becomes float32 and an int becomes int64."""

    __module__ = "treadle.ir"

    def __init__(self, value: float, dtype: DTypeLike | None = None) -> None:
        self._expr = to_expr(value, None if dtype is None else _dtypes.dtype_name(dtype))._expr
        self._sources = frozenset()

    @property
    def value(self) -> float:
        """The number, as a Python value."""
        value: float = self._expr.value
        return value


class Call(Expr, op="call"):
    """An expression that calls a function. `td.call` makes one."""

    __module__ = "treadle.ir"


class HasElement(Protocol):
    """A tensor or a view, which stands for its element if it has no axes."""

    def _as_element(self) -> Expr: ...


Scalar: TypeAlias = "Expr | float | np.generic | NDArray[np.generic] | HasElement"
Size: TypeAlias = "int | np.integer[Any] | str | Expr"  # A string is the name of a symbol.
Shape: TypeAlias = "Size | Sequence[Size]"


def wrap(expr: native.Expr, parts: Iterable[Expr] = (), sources: Iterable[object] = ()) -> Expr:
    self = object.__new__(_classes.get(expr.op, Expr))
    self._expr = expr
    self._sources = frozenset(sources).union(*(part._sources for part in parts))
    return self


def loop_variable(name: str) -> Expr:
    return wrap(native.variable(name, "int64", "index"), sources=[VARIES])


def is_number(value: object) -> bool:
    return isinstance(value, bool | int | float) and not isinstance(value, np.generic)


def dtype_of_number(value: float) -> str:
    return "bool" if isinstance(value, bool) else "int64" if isinstance(value, int) else "float32"


def to_expr(value: object, dtype: str | None = None) -> Expr:
    """`value` as an expression, converted to `dtype` if one is given."""
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0):
        value = to_expr(value.item(), _dtypes.dtype_name(value.dtype))
    elif hasattr(value, "_as_element"):
        value = value._as_element()
    if isinstance(value, Expr):
        return value if dtype in (None, value.dtype) else wrap(native.cast(dtype, value._expr), [value])
    if not isinstance(value, numbers.Real):
        raise Error(f"expected a number or a scalar expression, but got {type(value).__name__}")
    number: Any = value
    dtype = dtype or dtype_of_number(number)
    if dtype in _dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        if not limits.min <= number <= limits.max:
            raise Error(f"{number} does not fit {dtype}")
        number = int(number)
    return wrap(native.constant(dtype, number))


def to_index(value: object) -> Expr:
    expr = to_expr(value)
    if expr.dtype not in _dtypes.INTEGERS:
        raise Error(f"an index or a size must be an integer, but {expr} is {expr.dtype}")
    if expr.op in ("min", "max") and expr.dtype not in ("int64", "uint64"):
        # Only bounds in int64 prove that a clipped index needs no check.
        return apply(expr.op, *map(to_index, expr.args))
    return to_expr(expr, "int64")


def to_size(size: object) -> Expr:
    """A dimension: an integer, a symbol's name, or an expression over other dimensions."""
    if isinstance(size, str):
        return wrap(_symbols.setdefault(size, native.variable(size, "int64", "size")))
    expr = to_index(size)
    if VARIES in expr._sources:
        raise Error(f"a dimension cannot depend on a loop variable or an element, as {expr} does")
    return expr


def to_shape(shape: object) -> list[Expr]:
    return [to_size(size) for size in (shape if isinstance(shape, tuple | list) else [shape])]


def from_size(size: native.Expr, sources: Iterable[object] = ()) -> Any:
    """A native dimension as an int, if it is one."""
    return size.value if size.op == "const" else wrap(size, sources=sources)


def apply(op: str, *args: Expr) -> Expr:
    return wrap(native.apply(op, [arg._expr for arg in args]), args)


def scalar_function(name: str, *args: Expr) -> Expr:
    """One of those in src/ops/scalar.h."""
    return wrap(native.scalar_function(name, natives(args)), args)


def natives(exprs: Iterable[Expr]) -> list[native.Expr]:
    return [expr._expr for expr in exprs]
