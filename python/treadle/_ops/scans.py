"""Running folds, and recurrences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from treadle import _dtypes
from treadle._dtypes import DTypeLike
from treadle._error import Error
from treadle._graphs.apply import apply_op, apply_op_list
from treadle._graphs.expr import VARIES, Expr, Size, kernel_scope, natives, to_expr, to_size, wrap
from treadle._graphs.step import Step, needed_steps, open_step
from treadle._graphs.tensor import Tensor, TensorLike, to_tensor, use, use_exprs
from treadle._native import native
from treadle._ops import creation, elementwise, movement
from treadle._ops.indexing import along


def _accumulate(
    op: str, x: TensorLike, axis: int | None, exclusive: bool, reverse: bool, dtype: DTypeLike | None
) -> Tensor:
    with open_step(op):
        tensor, axis = along(x, axis)
        tensor = elementwise.astype(tensor, dtype or (tensor.dtype if tensor.dtype in _dtypes.FLOATS else "int64"))
        return apply_op(op, tensor, axis, bool(exclusive), bool(reverse))


def cumsum(
    x: TensorLike,
    axis: int | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Running sums. An exclusive one leaves out its own element. Integers and bools give int64, unless `dtype` says."""
    return _accumulate("cumsum", x, axis, exclusive, reverse, dtype)


def cumprod(
    x: TensorLike,
    axis: int | None = None,
    *,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Running products, with the options of `cumsum`."""
    return _accumulate("cumprod", x, axis, exclusive, reverse, dtype)


def _members(value: object) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, tuple | list) else [value]


def _shaped_like(model: object, members: list[Any]) -> Any:
    return None if model is None else tuple(members) if isinstance(model, tuple | list) else members[0]


def _on_elements(function: Callable[[Any, Any], Any], x: object, tensors: list[Tensor]) -> Any:
    """The function as a native reducer, or `None` if it needs more than one element of each operand."""
    if len({str(t.shape) for t in tensors}) > 1:
        return None
    a, b = ([wrap(native.variable(side, t.dtype, "int64"), sources=[VARIES]) for t in tensors] for side in "ab")
    try:
        with kernel_scope():
            results = _members(function(_shaped_like(x, a), _shaped_like(x, b)))
    except (Error, TypeError, AttributeError):
        return None
    is_plain = all(isinstance(r, Expr) and not (r._sources - {VARIES} or r._expr.has_call) for r in results)
    if not is_plain or len(results) != len(tensors):
        return None
    combined = [to_expr(result, t.dtype) for result, t in zip(results, tensors, strict=True)]
    return native.reducer(natives(a), natives(b), natives(combined), [])


def _on_slices(
    function: Callable[[Any, Any], Any], x: object, tensors: list[Tensor], axis: int, reverse: bool
) -> list[Tensor]:
    """One step after another. The function needs no identity, so the first step drops what it gives."""

    def step(carry: Any, slices: Any) -> Any:
        results = _members(function(_shaped_like(x, carry[1:]), _shaped_like(x, slices)))
        if len(results) != len(slices):
            raise Error(f"associative_scan: the function takes {len(slices)} values, but gives {len(results)}")
        kept = [
            elementwise.where(carry[0], own, elementwise.astype(r, own.dtype))
            for own, r in zip(slices, results, strict=True)
        ]
        return (False, *kept), kept

    axes = [along(t, axis)[1] for t in tensors]
    orders = [[a, *(i for i in range(t.ndim) if i != a)] for t, a in zip(tensors, axes, strict=True)]
    sequences = [movement.transpose(t, order) for t, order in zip(tensors, orders, strict=True)]
    first = (True, *(creation.ones(s.shape[1:], s.dtype) for s in sequences))
    stacks = scan(step, first, sequences, reverse=reverse)[1]
    return [
        movement.transpose(s, [order.index(i) for i in range(s.ndim)]) for s, order in zip(stacks, orders, strict=True)
    ]


def associative_scan(function: Callable[[Any, Any], Any], x: object, axis: int = 0, *, reverse: bool = False) -> Any:
    """The running fold of a tensor, or a tuple of them, by an associative `function(so_far, next)`.

    An elementwise function is vectorised and threaded. Any other, such as a matrix product, runs step by step.
    """
    tensors = [to_tensor(member) for member in (x if isinstance(x, tuple) else [x])]
    if not tensors or not callable(function):
        raise Error("associative_scan takes a function, and a tensor or a tuple of them")
    model = x if isinstance(x, tuple) else tensors[0]
    combine = _on_elements(function, model, tensors)
    if combine is None:
        return _shaped_like(model, _on_slices(function, model, tensors, axis, reverse))
    with open_step("associative_scan"):
        results = apply_op_list("associative_scan", tensors, combine, along(tensors[0], axis)[1], bool(reverse))
        return _shaped_like(model, results)


def _stand_in(root: Step, name: str, model: Tensor, first_axis: int) -> Tensor:
    return Tensor(native.Value(native.buffer(name, model.dtype, model._value.buffer.shape[first_axis:])), root)


def stand_ins(initial: list[Tensor], sequences: list[Tensor]) -> list[Tensor]:
    """What a loop's body is built on: the carried values, and then a slice of each sequence. They share one step."""
    root = Step(t._step for t in initial + sequences)
    return [*(_stand_in(root, "carry", t, 0) for t in initial), *(_stand_in(root, "x", t, 1) for t in sequences)]


def scan(
    step: Callable[[Any, Any], Any],
    first: object,
    xs: object = None,
    *,
    length: Size | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each slice of `xs` along its first axis, or with no `xs`, `length` times.

    Returns the last carry, and the `y`s stacked. Each of the three may be a tuple, or `None`. The carry keeps its
    dtypes and shapes. `step` is called once, to build the loop's body, and may use tensors from around it.
    """
    initial, sequences = ([to_tensor(member) for member in _members(value)] for value in (first, xs))
    if any(s.ndim == 0 for s in sequences) or (length is None and not sequences):
        raise Error("scan needs sequences with a first axis, or a length")
    inputs = stand_ins(initial, sequences)
    carried, slices = inputs[: len(initial)], inputs[len(initial) :]
    returned = step(_shaped_like(first, carried), _shaped_like(xs, slices))
    if not isinstance(returned, tuple | list) or len(returned) != 2 or len(_members(returned[0])) != len(initial):
        raise Error(f"scan: the step must return a carry of {len(initial)} value(s) and a result, not {returned!r}")
    outputs = [to_tensor(member) for value in returned for member in _members(value)]
    for before, after in zip(initial, outputs, strict=False):
        # Sizes that only the run can compare are checked then.
        differs = any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(before.shape, after.shape, strict=False)
        )
        if differs or (before.dtype, before.ndim) != (after.dtype, after.ndim):
            raise Error(
                f"scan: the carry must keep its dtype and shape, but goes from {before.dtype}{list(before.shape)} "
                f"to {after.dtype}{list(after.shape)}"
            )

    # What does not depend on the carry or a slice is computed once, before the loop.
    steps = needed_steps(t._step for t in outputs)
    body = {t._step for t in inputs}
    for candidate in steps:
        if candidate.needs & body:
            body.add(candidate)
    with open_step("scan") as outer:
        outer.depend_on(s for s in steps if s not in body)
        count = use_exprs(outer, [to_size(sequences[0].shape[0] if length is None else length)])[0]
        values = outer.builder.repeat(
            count,
            bool(reverse),
            [use(outer, t) for t in initial],
            [use(outer, t) for t in sequences],
            [t._value for t in inputs],
            [s.fragment for s in steps if s in body and s.fragment],
            [t._value for t in outputs],
            False,
        )
    results = [Tensor(value, outer) for value in values]
    return _shaped_like(first, results[: len(initial)]), _shaped_like(returned[1], results[len(initial) :])
