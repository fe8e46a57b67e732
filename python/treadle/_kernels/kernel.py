"""A kernel as a pass sees it, and the passes that Treadle offers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle._error import Error, as_integer
from treadle._graphs.attributes import decode_attributes
from treadle._graphs.expr import VARIES, Expr, kernel_scope, to_expr, wrap
from treadle._graphs.view import View
from treadle._kernels.loop_boxes import nested_boxes
from treadle._kernels.stmt import Code, For, Stmt, to_stmt, wrap_stmt
from treadle._native import native


class Kernel:
    """A kernel after scheduling, and before its buffers are flattened. Immutable."""

    __module__ = "treadle.ir"

    def __init__(self, kernel: native.Kernel) -> None:
        """Private: `td.compile` hands one to your pass."""
        self._kernel = kernel

    @property
    def name(self) -> str:
        """The name that profiles and the printed IR show."""
        return str(self._kernel.name)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that its ops carry, such as those from `with_attrs`."""
        return decode_attributes(self._kernel.attributes)

    @property
    def buffers(self) -> dict[str, View]:
        """Its inputs and results."""
        return {buffer.name: View(buffer) for buffer in self._kernel.buffers}

    @property
    def body(self) -> Stmt:
        """Its code, as one statement."""
        return wrap_stmt(self._kernel.body)

    def with_body(self, body: Code) -> Kernel:
        """A copy of the kernel with other code."""
        return Kernel(self._kernel.with_body(to_stmt(body)))

    def find(self, kind: type[Stmt] | type[Expr]) -> list[Any]:
        """Every statement or expression of a class, innermost first."""
        found: list[Any] = []
        self.rewrite(kind, found.append)
        return found

    def loop(self, name: str) -> For:
        """The loop of this name; the last one, if there are several."""
        loops: list[For] = self.find(For)
        for candidate in reversed(loops):
            if candidate.name == name:
                return candidate
        names = ", ".join(dict.fromkeys(candidate.name for candidate in reversed(loops)))
        raise Error(f'kernel "{self.name}" has no loop "{name}"; its loops are {names or "none"}')

    def rewrite(self, kind: type[Stmt] | type[Expr], function: Callable[[Any], object]) -> Kernel:
        """Replaces each statement or expression of a class, innermost first, by `function(node)`. `None` keeps it."""
        if not (isinstance(kind, type) and issubclass(kind, Stmt | Expr)):
            raise Error(f"expected a class of statements or expressions, such as td.ir.Store, but got {kind!r}")
        on_statements = issubclass(kind, Stmt)

        def visit(old: Any) -> Any:
            node = wrap_stmt(old) if on_statements else wrap(old, sources=[VARIES])
            new = function(node) if isinstance(node, kind) else None
            return old if new is None else to_stmt(new) if on_statements else to_expr(new, old.dtype)._expr

        with kernel_scope():
            return Kernel(
                self._kernel.with_body(
                    (native.rewrite_stmts if on_statements else native.rewrite_exprs)(self._kernel.body, visit)
                )
            )

    def text(self, *, checks: bool = False, exact: bool = False) -> str:
        """The loops as `print` shows them. `checks` adds the run-time checks; `exact` gives the IR unabridged."""
        return str(self._kernel) if exact else self._kernel.readable(bool(checks))

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return nested_boxes(self.text())


def partition_loops(kernel: Kernel) -> Kernel:
    """A pass that splits loops where their guards change value, so that the interior runs unguarded."""
    return Kernel(native.partition_loops(kernel._kernel))


def peel_loop(kernel: Kernel, name: str, *, first: int = 0, last: int = 0) -> Kernel:
    """Runs the first and last iterations of a loop as loops of their own, and simplifies what that decides."""
    var, counts = kernel.loop(name).var, (as_integer(first, "first"), as_integer(last, "last"))
    if not all(0 <= count < 2**47 for count in counts):
        raise Error(f"peel_loop: cannot peel {first} and {last} iterations")
    peeled = kernel.rewrite(
        For, lambda s: wrap_stmt(native.peel_loop(s._stmt, *counts)) if s.var.same_as(var) else None
    )
    return peeled.with_body(wrap_stmt(native.simplify(peeled._kernel.body)))
