"""The pass that changes each element of a named tensor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from treadle._error import Error
from treadle._graphs.expr import VARIES, Expr, Scalar, is_number, kernel_scope, to_expr, wrap
from treadle._graphs.tensor import Tensor
from treadle._native import native

Change = Callable[[Expr, tuple[Expr, ...]], Scalar]


@dataclass(frozen=True)
class FinalStores:
    tensor: str
    function: Change

    def change(self, value: native.Expr, index: list[native.Expr]) -> native.Expr:
        place = f'final_stores("{self.tensor}"): the function'
        old = wrap(value, sources=[VARIES])
        try:
            with kernel_scope():
                returned = self.function(old, tuple(wrap(i, sources=[VARIES]) for i in index))
        except Exception as error:
            raise Error(f"{place} raised {type(error).__name__}: {error}") from error
        try:
            new = to_expr(returned, old.dtype if is_number(returned) else None)
        except Error as error:
            raise Error(f"{place} must return the value to store: {error}") from None
        # A conversion would let a `td.call` with no dtype, whose value is 0, wipe the tensor.
        if new.dtype != old.dtype or new._expr.lanes != 1:
            raise Error(f"{place} must return one {old.dtype}, not {new.dtype}; convert it, or give td.call a dtype")
        return new._expr


def final_stores(tensor: Tensor | str, function: Change) -> FinalStores:
    """A pass that stores `function(value, index)` in place of each element of a tensor, exactly once for each.

    `value` is the finished element, and `index` is its position in the tensor's logical shape. Both are expressions, so
    `function` runs at compile time; use `td.call` in it to reach Python or C at run time. It works through fusion and
    under a schedule. Where it cannot, the compile fails.
    """
    if not isinstance(tensor, Tensor | str) or not callable(function):
        raise Error(f"final_stores takes a tensor or its name, and a function, but got {tensor!r} and {function!r}")
    return FinalStores(tensor.name if isinstance(tensor, Tensor) else tensor, function)
