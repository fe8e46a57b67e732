"""Statements of the loop IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias, get_args

from treadle._error import Error
from treadle._graphs.expr import VARIES, Expr, Scalar, to_expr, to_index, wrap
from treadle._graphs.recording import emit_native, nested_recording
from treadle._graphs.view import View
from treadle._native import native

LoopKind = Literal[
    "serial",
    "parallel",
    "vectorized",
    "unrolled",
    "blockIdx.x",
    "blockIdx.y",
    "blockIdx.z",
    "threadIdx.x",
    "threadIdx.y",
    "threadIdx.z",
]


def _variable(expr: object) -> native.Expr:
    if not isinstance(expr, Expr) or expr.op != "var":
        raise Error(f"expected a variable, but got {expr!r}")
    return expr._expr


def native_loop(var: native.Expr, extent: native.Expr, kind: str, body: native.Stmt) -> native.Stmt:
    if kind not in get_args(LoopKind):
        raise Error(f"a loop is serial, parallel, vectorized, unrolled or bound, as to threadIdx.x, not {kind!r}")
    mark = "serial" if kind in ("serial", "unrolled") else ""
    return native.for_loop(var, extent, mark, "" if kind == "serial" else kind, body)


class Stmt:
    """An immutable statement. Wherever one is expected, a list of them, or an expression to evaluate, will do."""

    __module__ = "treadle.ir"
    _stmt: native.Stmt

    def substitute(self, var: Expr, value: Scalar) -> Stmt:
        """A copy of the statement, with `value` in place of each use of `var`."""
        return wrap_stmt(native.substitute(self._stmt, [_variable(var)], [to_expr(value, var.dtype)._expr]))

    def __repr__(self) -> str:
        return str(self._stmt)

    def _arg(self, position: int) -> Expr:
        return wrap(self._stmt.args[position], sources=[VARIES])


Code: TypeAlias = "Stmt | Expr | Sequence[Code] | None"


class Block(Stmt):
    """Statements that run in order."""

    __module__ = "treadle.ir"

    def __init__(self, stmts: Iterable[Code] = ()) -> None:
        self._stmt = to_stmt(list(stmts))

    @property
    def stmts(self) -> tuple[Stmt, ...]:
        """The statements, in order."""
        return tuple(map(wrap_stmt, self._stmt.body if self._stmt.kind == "block" else [self._stmt]))


class For(Stmt):
    """`var` runs from 0 up to `extent`. A parallel, vectorized or bound loop promises independent iterations."""

    __module__ = "treadle.ir"

    def __init__(self, var: Expr, extent: Scalar, body: Code, kind: LoopKind = "serial") -> None:
        self._stmt = native_loop(_variable(var), to_index(extent)._expr, kind, to_stmt(body))

    @property
    def var(self) -> Expr:
        """The loop variable."""
        return wrap(self._stmt.var, sources=[VARIES])

    @property
    def name(self) -> str:
        """The name of the loop variable, by which `Kernel.loop` finds the loop."""
        return str(self._stmt.var.text)

    @property
    def extent(self) -> Any:
        """The number of iterations: an int if it is fixed, and otherwise an expression."""
        extent = self._arg(0)
        return extent._expr.value if extent.op == "const" else extent

    @property
    def kind(self) -> str:
        """Either "serial", "parallel", "vectorized", "unrolled", or a GPU axis such as "threadIdx.x"."""
        return self._stmt.loop_kind or "serial"

    @property
    def body(self) -> Stmt:
        """The statement that each iteration runs."""
        return wrap_stmt(self._stmt.body[0])


class If(Stmt):
    """A statement that runs `then` if `condition` is true, and `otherwise` if it is false."""

    __module__ = "treadle.ir"

    def __init__(self, condition: Scalar, then: Code, otherwise: Code | None = None) -> None:
        self._stmt = native.if_then(to_expr(condition, "bool")._expr, to_stmt(then), to_stmt(otherwise))

    @property
    def condition(self) -> Expr:
        """The expression that is tested, of dtype bool."""
        return self._arg(0)

    @property
    def then(self) -> Stmt:
        """The statement that runs if the condition is true."""
        return wrap_stmt(self._stmt.body[0])

    @property
    def otherwise(self) -> Stmt | None:
        """The statement that runs if the condition is false, or `None`."""
        return wrap_stmt(self._stmt.body[1]) if len(self._stmt.body) > 1 else None


class _WithValue(Stmt):
    @property
    def value(self) -> Expr:
        """The expression that the statement computes."""
        return self._arg(0)


class Let(_WithValue):
    """Gives `var` its value for the rest of the block."""

    __module__ = "treadle.ir"

    def __init__(self, var: Expr, value: Scalar) -> None:
        self._stmt = native.let(_variable(var), to_expr(value, var.dtype)._expr)

    @property
    def var(self) -> Expr:
        """The variable that gets the value."""
        return wrap(self._stmt.var, sources=[VARIES])


class Store(_WithValue):
    """A statement that writes `value` to the element of `buffer` at `indices`."""

    __module__ = "treadle.ir"

    def __init__(self, buffer: View, indices: Iterable[Scalar], value: Scalar) -> None:
        if not isinstance(buffer, View):
            raise Error(f"a store needs a buffer, but got {type(buffer).__name__}")
        self._stmt = record(lambda: buffer.__setitem__(tuple(indices), value))[0]

    @property
    def buffer(self) -> View:
        """A writable view of the whole buffer that it writes."""
        return View(self._stmt.buffer, is_writable=True)

    @property
    def indices(self) -> tuple[Expr, ...]:
        """The index on each axis of the buffer."""
        return tuple(self._arg(i) for i in range(1, len(self._stmt.args)))


class Evaluate(_WithValue):
    """Runs an expression for the calls in it."""

    __module__ = "treadle.ir"

    def __init__(self, value: Scalar) -> None:
        self._stmt = native.evaluation(to_expr(value)._expr)


_CLASSES: dict[str, type[Stmt]] = {
    "block": Block,
    "for": For,
    "if": If,
    "let": Let,
    "store": Store,
    "evaluate": Evaluate,
}


def wrap_stmt(stmt: native.Stmt) -> Stmt:
    self = object.__new__(_CLASSES.get(stmt.kind, Stmt))
    self._stmt = stmt
    return self


def to_stmt(value: object) -> native.Stmt:
    if isinstance(value, Stmt):
        return value._stmt
    if isinstance(value, Expr):
        return native.evaluation(value._expr)
    if value is None or isinstance(value, list | tuple):
        return native.block([to_stmt(item) for item in value or ()])
    raise Error(f"expected a statement, but got {type(value).__name__}")


def record(function: Callable[[], Any]) -> tuple[native.Stmt, set[object]]:
    """What `function` writes and then returns, as one native statement; and what that depends on."""
    with nested_recording() as recording:
        if (returned := function()) is not None:
            emit(returned)
    return native.block(recording.stmts), recording.sources


def emit(code: Code) -> None:
    """Adds a statement, or an expression to evaluate, such as a `td.call`."""
    for item in code if isinstance(code, list | tuple) else [code]:
        emit_native(to_stmt(item), [item] if isinstance(item, Expr) else [])
