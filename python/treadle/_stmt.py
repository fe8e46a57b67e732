"""Statements of the loop IR, and the builder that writes them in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from treadle import _dtypes
from treadle._error import Error
from treadle._expr import VARIES, Expr, apply, kernel_scope, loop_variable, natives, to_expr, to_index, to_shape, wrap
from treadle._native import native
from treadle._view import View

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


def _variable(expr: Any) -> Any:
    if not isinstance(expr, Expr) or expr.op != "var":
        raise Error(f"expected a variable, but got {expr!r}")
    return expr._expr


def _loop(var: Any, extent: Any, kind: str, body: Any) -> Any:
    if kind not in get_args(LoopKind):
        raise Error(f"a loop is serial, parallel, vectorized, unrolled or bound, as to threadIdx.x, not {kind!r}")
    mark = "serial" if kind in ("serial", "unrolled") else ""
    return native.for_loop(var, extent, mark, "" if kind == "serial" else kind, body)


class Stmt:
    """Immutable. Wherever one is expected, a list of them, or an expression to evaluate, will do."""

    __module__ = "treadle.ir"
    _stmt: Any

    def substitute(self, var: Expr, value: Any) -> Stmt:
        return wrap_stmt(native.substitute(self._stmt, [_variable(var)], [to_expr(value, var.dtype)._expr]))

    def __repr__(self) -> str:
        return str(self._stmt)

    def _arg(self, position: int) -> Expr:
        return wrap(self._stmt.args[position], sources=[VARIES])


class Block(Stmt):
    __module__ = "treadle.ir"

    def __init__(self, stmts: Iterable[Any] = ()) -> None:
        self._stmt = to_stmt(list(stmts))

    @property
    def stmts(self) -> tuple[Stmt, ...]:
        return tuple(map(wrap_stmt, self._stmt.body if self._stmt.kind == "block" else [self._stmt]))


class For(Stmt):
    """`var` runs from 0 up to `extent`. A parallel, vectorized or bound loop promises independent iterations."""

    __module__ = "treadle.ir"

    def __init__(self, var: Expr, extent: Any, body: Any, kind: LoopKind = "serial") -> None:
        self._stmt = _loop(_variable(var), to_index(extent)._expr, kind, to_stmt(body))

    @property
    def var(self) -> Any:
        return wrap(self._stmt.var, sources=[VARIES])

    @property
    def name(self) -> str:
        return str(self._stmt.var.text)

    @property
    def extent(self) -> Any:
        extent = self._arg(0)
        return extent._expr.value if extent.op == "const" else extent

    @property
    def kind(self) -> str:
        return self._stmt.loop_kind or "serial"

    @property
    def body(self) -> Stmt:
        return wrap_stmt(self._stmt.body[0])


class If(Stmt):
    __module__ = "treadle.ir"

    def __init__(self, condition: Any, then: Any, otherwise: Any = None) -> None:
        self._stmt = native.if_then(to_expr(condition, "bool")._expr, to_stmt(then), to_stmt(otherwise))

    @property
    def condition(self) -> Expr:
        return self._arg(0)

    @property
    def then(self) -> Stmt:
        return wrap_stmt(self._stmt.body[0])

    @property
    def otherwise(self) -> Stmt | None:
        return wrap_stmt(self._stmt.body[1]) if len(self._stmt.body) > 1 else None


class _WithValue(Stmt):
    @property
    def value(self) -> Expr:
        return self._arg(0)


class Let(_WithValue):
    """Gives `var` its value for the rest of the block."""

    __module__ = "treadle.ir"

    def __init__(self, var: Expr, value: Any) -> None:
        self._stmt = native.let(_variable(var), to_expr(value, var.dtype)._expr)

    @property
    def var(self) -> Any:
        return wrap(self._stmt.var, sources=[VARIES])


class Store(_WithValue):
    __module__ = "treadle.ir"

    def __init__(self, buffer: View, indices: Iterable[Any], value: Any) -> None:
        if not isinstance(buffer, View):
            raise Error(f"a store needs a buffer, but got {type(buffer).__name__}")
        self._stmt = record(lambda: buffer.__setitem__(tuple(indices), value))[0]

    @property
    def buffer(self) -> View:
        return View(self._stmt.buffer, is_writable=True)

    @property
    def indices(self) -> tuple[Expr, ...]:
        return tuple(self._arg(i) for i in range(1, len(self._stmt.args)))


class Evaluate(_WithValue):
    """Runs an expression for the calls in it."""

    __module__ = "treadle.ir"

    def __init__(self, value: Any) -> None:
        self._stmt = native.evaluation(to_expr(value)._expr)


_CLASSES: dict[str, type[Stmt]] = {
    "block": Block,
    "for": For,
    "if": If,
    "let": Let,
    "store": Store,
    "evaluate": Evaluate,
}


def wrap_stmt(stmt: Any) -> Stmt:
    self = object.__new__(_CLASSES.get(stmt.kind, Stmt))
    self._stmt = stmt
    return self


def to_stmt(value: Any) -> Any:
    if isinstance(value, Stmt):
        return value._stmt
    if isinstance(value, Expr):
        return native.evaluation(value._expr)
    if value is None or isinstance(value, list | tuple):
        return native.block([to_stmt(item) for item in value or ()])
    raise Error(f"expected a statement, but got {type(value).__name__}")


@dataclass
class _Recording:
    stmts: list[Any] = field(default_factory=list)
    sources: set[object] = field(default_factory=set)
    last_condition: tuple[Expr, Any, Any] | None = None  # Of a `when`: its condition, its body, and what it added.


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def _current() -> _Recording:
    if (recording := _recording.get()) is None:
        raise Error("statements can be written only inside td.loops, an intrinsic's code or td.ir.build")
    return recording


@contextmanager
def _nested() -> Iterator[_Recording]:
    token = _recording.set(inner := _Recording())
    try:
        with kernel_scope():
            yield inner
    finally:
        _recording.reset(token)


def emit_native(stmt: Any, parts: Iterable[Expr] = (), sources: Iterable[object] = ()) -> None:
    _current().stmts.append(stmt)
    _current().sources.update(sources, *(part._sources for part in parts))


def record(function: Callable[[], Any]) -> tuple[Any, set[object]]:
    """What `function` writes and then returns, as one native statement; and what that depends on."""
    with _nested() as recording:
        if (returned := function()) is not None:
            emit(returned)
    return native.block(recording.stmts), recording.sources


def build(function: Callable[[], Any]) -> Stmt:
    """The statements that `function` writes with the builder."""
    return wrap_stmt(record(function)[0])


def emit(code: Any) -> None:
    """Adds a statement, or an expression to evaluate, such as a `td.call`."""
    for item in code if isinstance(code, list | tuple) else [code]:
        emit_native(to_stmt(item), [item] if isinstance(item, Expr) else [])


@contextmanager
def loop(start: Any, stop: Any = None, *, name: str = "i", kind: LoopKind = "serial") -> Iterator[Any]:
    """`with loop(n) as i:` is `for i in range(n):` in the generated code. The bounds may be loaded from tensors."""
    _current()
    first, end = (to_index(0), to_index(start)) if stop is None else (to_index(start), to_index(stop))
    var = loop_variable(name)
    # A loaded bound is read once, before the loop.
    first = let(first, name=f"{name}.start") if VARIES in first._sources else first
    index = apply("+", first, var)
    with _nested() as inner:
        yield index
    extent = apply("max", apply("-", end, first), to_index(0))
    emit_native(_loop(var._expr, extent._expr.simplified(), kind, native.block(inner.stmts)), [extent], inner.sources)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """`with when(c):` is `if c:` in the generated code."""
    _current()
    test = to_expr(condition, "bool")
    with _nested() as inner:
        yield
    body = native.block(inner.stmts)
    emit_native(native.if_then(test._expr, body, to_stmt(None)), [test], inner.sources)
    _current().last_condition = (test, body, _current().stmts[-1])


@contextmanager
def otherwise() -> Iterator[None]:
    """The `else:` of the `when` directly before it."""
    outer = _current()
    if outer.last_condition is None or outer.last_condition[2] is not outer.stmts[-1]:
        raise Error("otherwise() must directly follow a when()")
    test, then, _ = outer.last_condition
    with _nested() as inner:
        yield
    outer.stmts.pop()
    emit_native(native.if_then(test._expr, then, native.block(inner.stmts)), sources=inner.sources)


def let(value: Any, *, name: str = "t") -> Any:
    """Computes a value here, once. Without it, an element is read wherever its expression is used."""
    expr = to_expr(value)
    var = native.variable_for(name, expr._expr)
    emit_native(native.let(var, expr._expr), [expr])
    return wrap(var, sources=[VARIES])


def atomic(buffer: View, indices: Iterable[Any], value: Any, *, op: Literal["+", "min", "max"] = "+") -> None:
    """Folds a value into an element in one step, so iterations that run at once may share the element."""
    if op not in ("+", "min", "max"):
        raise Error(f'an atomic update is "+", "min" or "max", not {op!r}')
    if not isinstance(buffer, View):
        raise Error(f"an atomic update needs a buffer, but got {type(buffer).__name__}")
    store, sources = record(lambda: buffer.__setitem__(tuple(indices), value))
    emit_native(native.atomic(op, store.buffer, store.args[1:], store.args[0]), sources=sources)


def alloc(shape: Any, dtype: Any, *, name: str = "scratch") -> View:
    """Zeroed memory for the rest of the block, private to the iteration. The shape `()` makes a variable: `v[()] = x`.

    So between a GPU's block loops and its thread loops, it is shared by the threads.
    """
    sizes = to_shape(shape)
    buffer = native.buffer(name, _dtypes.dtype_name(dtype), natives(apply("max", size, to_index(0)) for size in sizes))
    emit_native(native.alloc(buffer), sizes)
    indices = [loop_variable("zero") for _ in sizes]
    fill = native.store(buffer, natives(indices), to_expr(0, buffer.dtype)._expr)
    for depth, (index, size) in enumerate(zip(reversed(indices), reversed(sizes), strict=True)):
        fill = _loop(index._expr, size._expr, "serial" if depth else "vectorized", fill)
    emit_native(fill)
    return View(buffer, is_writable=True)
