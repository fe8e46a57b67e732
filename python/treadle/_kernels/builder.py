"""The builder, which writes loop IR in the order in which it runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.expr import (
    VARIES,
    Expr,
    Scalar,
    Shape,
    apply,
    loop_variable,
    natives,
    to_expr,
    to_index,
    to_shape,
    wrap,
)
from treadle._graphs.recording import current_recording, emit_native, nested_recording
from treadle._graphs.view import View
from treadle._kernels.stmt import Code, LoopKind, Stmt, native_loop, record, to_stmt, wrap_stmt
from treadle._native import native


def build(function: Callable[[], Code]) -> Stmt:
    """The statements that `function` writes with the builder."""
    return wrap_stmt(record(function)[0])


@contextmanager
def loop(start: Scalar, stop: Scalar | None = None, *, name: str = "i", kind: LoopKind = "serial") -> Iterator[Expr]:
    """`with loop(n) as i:` is `for i in range(n):` in the generated code. The bounds may be loaded from tensors."""
    current_recording()
    first, end = (to_index(0), to_index(start)) if stop is None else (to_index(start), to_index(stop))
    var = loop_variable(name)
    # A loaded bound is read once, before the loop.
    first = let(first, name=f"{name}.start") if VARIES in first._sources else first
    index = apply("+", first, var)
    with nested_recording() as inner:
        yield index
    extent = apply("max", apply("-", end, first), to_index(0))
    emit_native(
        native_loop(var._expr, extent._expr.simplified(), kind, native.block(inner.stmts)), [extent], inner.sources
    )


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    """`with when(c):` is `if c:` in the generated code."""
    current_recording()
    test = to_expr(condition, "bool")
    with nested_recording() as inner:
        yield
    body = native.block(inner.stmts)
    emit_native(native.if_then(test._expr, body, to_stmt(None)), [test], inner.sources)
    current_recording().last_condition = (test, body, current_recording().stmts[-1])


@contextmanager
def otherwise() -> Iterator[None]:
    """The `else:` of the `when` directly before it."""
    outer = current_recording()
    if outer.last_condition is None or outer.last_condition[2] is not outer.stmts[-1]:
        raise Error("otherwise() must directly follow a when()")
    test, then, _ = outer.last_condition
    with nested_recording() as inner:
        yield
    outer.stmts.pop()
    emit_native(native.if_then(test._expr, then, native.block(inner.stmts)), sources=inner.sources)


def let(value: Scalar, *, name: str = "t") -> Expr:
    """Computes a value here, once. Without it, an element is read wherever its expression is used."""
    expr = to_expr(value)
    var = native.variable_for(name, expr._expr)
    emit_native(native.let(var, expr._expr), [expr])
    return wrap(var, sources=[VARIES])


def atomic(buffer: View, indices: Iterable[Scalar], value: Scalar, *, op: Literal["+", "min", "max"] = "+") -> None:
    """Folds a value into an element in one step, so iterations that run at once may share the element."""
    if op not in ("+", "min", "max"):
        raise Error(f'an atomic update is "+", "min" or "max", not {op!r}')
    if not isinstance(buffer, View):
        raise Error(f"an atomic update needs a buffer, but got {type(buffer).__name__}")
    store, sources = record(lambda: buffer.__setitem__(tuple(indices), value))
    emit_native(native.atomic(op, store.buffer, store.args[1:], store.args[0]), sources=sources)


def alloc(shape: Shape, dtype: DTypeLike, *, name: str = "scratch") -> View:
    """Zeroed memory for the rest of the block, private to the iteration. The shape `()` makes a variable: `v[()] = x`.

    So between a GPU's block loops and its thread loops, it is shared by the threads.
    """
    sizes = to_shape(shape)
    buffer = native.buffer(name, _dtypes.dtype_name(dtype), natives(apply("max", size, to_index(0)) for size in sizes))
    emit_native(native.alloc(buffer), sizes)
    indices = [loop_variable("zero") for _ in sizes]
    fill = native.store(buffer, natives(indices), to_expr(0, buffer.dtype)._expr)
    for depth, (index, size) in enumerate(zip(reversed(indices), reversed(sizes), strict=True)):
        fill = native_loop(index._expr, size._expr, "serial" if depth else "vectorized", fill)
    emit_native(fill)
    return View(buffer, is_writable=True)
