"""Calling the ops of the compiler's table."""

from __future__ import annotations

from treadle._graphs.expr import Expr
from treadle._graphs.step import Step, open_step
from treadle._graphs.tensor import Tensor, use, use_exprs


def _to_argument(step: Step, argument: object) -> object:
    if isinstance(argument, list | tuple):
        return [_to_argument(step, item) for item in argument]
    if isinstance(argument, Tensor):
        return use(step, argument)
    return use_exprs(step, [argument])[0] if isinstance(argument, Expr) else argument


def apply_op_list(op: str, *arguments: object, label: str | None = None) -> list[Tensor]:
    """Adds an op of the table in src/ops, and returns its results. `label` is what errors and rewrites call it.

    The arguments are those of its C++ function. `None` is an absent one, and a tuple is a struct of options.
    """
    with open_step(label or op) as step:
        result = step.builder.call_op(op, [_to_argument(step, argument) for argument in arguments])
        return [Tensor(value, step) for value in (result if isinstance(result, list) else [result])]


def apply_op(op: str, *arguments: object, label: str | None = None) -> Tensor:
    """The same for an op with one result, or when only the first is wanted."""
    return apply_op_list(op, *arguments, label=label)[0]
