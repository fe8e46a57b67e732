"""Where the statements go that a kernel's Python code writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from treadle._error import Error
from treadle._graphs.expr import Expr, kernel_scope
from treadle._native import native


@dataclass
class Recording:
    stmts: list[native.Stmt] = field(default_factory=list)
    sources: set[object] = field(default_factory=set)
    last_condition: tuple[Expr, native.Stmt, native.Stmt] | None = None  # Of a `when`: its test, its body, and itself.


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def current_recording() -> Recording:
    if (recording := _recording.get()) is None:
        raise Error("statements can be written only inside td.loops, an intrinsic's code or td.ir.build")
    return recording


@contextmanager
def nested_recording() -> Iterator[Recording]:
    token = _recording.set(inner := Recording())
    try:
        with kernel_scope():
            yield inner
    finally:
        _recording.reset(token)


def emit_native(stmt: native.Stmt, parts: Iterable[Expr] = (), sources: Iterable[object] = ()) -> None:
    current_recording().stmts.append(stmt)
    current_recording().sources.update(sources, *(part._sources for part in parts))
