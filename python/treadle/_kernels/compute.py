"""Ops that users define: by an expression for each element, or by loops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from treadle import _dtypes
from treadle._error import Error
from treadle._graphs.expr import (
    VARIES,
    Expr,
    Scalar,
    Shape,
    Size,
    apply,
    kernel_scope,
    loop_variable,
    natives,
    to_expr,
    to_index,
    to_shape,
    to_size,
    wrap,
)
from treadle._graphs.step import Step, open_step
from treadle._graphs.tensor import Tensor, use_exprs, use_sources
from treadle._graphs.view import View
from treadle._kernels.stmt import record
from treadle._native import native


class ReduceAxis(Expr):
    """As an expression, it is the index, which runs from the start to the stop."""

    _var: Expr
    _extent: Expr


def reduce_axis(start: Size | tuple[Size, Size], stop: Size | None = None, *, name: str = "k") -> ReduceAxis:
    """An axis to reduce over, with the bounds of `range`. They may depend on the element's indices, and on tensors."""
    if isinstance(start, tuple | list) and len(start) == 2 and stop is None:
        start, stop = start
    first, end = (
        to_size(b) if isinstance(b, str) else to_index(b) for b in ((0, start) if stop is None else (start, stop))
    )
    axis = object.__new__(ReduceAxis)
    axis._var = loop_variable(str(name))
    extent = apply("max", apply("-", end, first), to_index(0))
    axis._extent = wrap(extent._expr.simplified(), [extent])
    index = apply("+", first, axis._var)
    axis._expr, axis._sources = index._expr, index._sources
    return axis


def are_reduce_axes(axis: object) -> bool:
    axes = axis if isinstance(axis, tuple | list) else [axis]
    return len(axes) > 0 and all(isinstance(item, ReduceAxis) for item in axes)


@dataclass(eq=False)
class _Reduction:
    """Among an expression's sources: `results` are variables that stand for this, until `compute` makes it a tensor."""

    reducer: str | native.Reducer
    terms: list[Expr]
    axes: list[ReduceAxis]
    init: Expr | None
    results: list[native.Expr]

    def uses(self, axis: ReduceAxis) -> bool:
        """Whether it depends on an axis that is not its own."""
        parts = [*self.terms, *(own._extent for own in self.axes), *([] if self.init is None else [self.init])]
        inner = {source for part in parts for source in part._sources if isinstance(source, _Reduction)}
        is_used = any(part._expr.uses(axis._var._expr) for part in parts) or any(other.uses(axis) for other in inner)
        return is_used and all(own is not axis for own in self.axes)


def _reduce(reducer: str | native.Reducer, terms: list[Expr], axis: object, init: Expr | None) -> list[Expr]:
    axes = list(axis) if isinstance(axis, tuple | list) else [cast("ReduceAxis", axis)]
    if not are_reduce_axes(axes) or len({id(item) for item in axes}) != len(axes):
        raise Error("an expression is reduced over different axes from td.reduce_axis")
    pending = _Reduction(
        reducer, terms, axes, init, [native.variable("reduction", term.dtype, "int64") for term in terms]
    )
    return [wrap(result, sources=[pending, VARIES]) for result in pending.results]


def reduce_expr(op: str, term: Scalar, axis: object, init: Scalar | None) -> Expr:
    """It keeps the term's dtype, but sums bools as int64, and 16-bit floats by way of float32."""
    expr = to_expr(term)
    dtype = "int64" if op in "+*" and expr.dtype == "bool" else expr.dtype
    working = _dtypes.accumulator(dtype) if op in "+*" else dtype
    return to_expr(
        _reduce(op, [to_expr(expr, working)], axis, None if init is None else to_expr(init, working))[0], dtype
    )


def reducer(combine: Callable[[Any, Any], Any], identity: Scalar | tuple[Scalar, ...]) -> Callable[..., Any]:
    """A reduction of your own, to call as `my_reducer(term, axis=k)`.

    `combine(a, b)` must be associative and commutative, and `identity` must leave the other operand unchanged. To carry
    several values, make the identity, the term and both operands tuples.
    """
    is_tuple = isinstance(identity, tuple)

    def members(value: object, dtypes: Sequence[str | None]) -> list[Expr]:
        values = value if is_tuple and isinstance(value, tuple | list) else [value]
        if len(values) != len(dtypes):
            raise Error(f"the reducer carries {len(dtypes)} values, but got {len(values)}")
        return [to_expr(item, dtype) for item, dtype in zip(values, dtypes, strict=True)]

    def reduce(term: object, axis: object) -> Any:
        terms = members(term, [None] * (len(identity) if isinstance(identity, tuple) else 1))
        dtypes = [item.dtype for item in terms]
        a, b = ([wrap(native.variable(side, dtype, "int64"), sources=[VARIES]) for dtype in dtypes] for side in "ab")
        with kernel_scope():
            combined = members(combine(tuple(a), tuple(b)) if is_tuple else combine(a[0], b[0]), dtypes)
        start = members(identity, dtypes)
        if any(item._sources - {VARIES} or item._expr.has_call for item in (*combined, *start)):
            raise Error("a reducer may use only its operands and constants")
        results = _reduce(native.reducer(natives(a), natives(b), natives(combined), natives(start)), terms, axis, None)
        return tuple(results) if is_tuple else results[0]

    return reduce


def _axis_names(function: Callable[..., Any], rank: int) -> list[str]:
    try:
        signature = inspect.signature(function)
        bound = signature.bind(*range(rank)).arguments
    except ValueError:
        bound = {"i": tuple(range(rank))}
    except TypeError:
        raise Error(f"the function must take {rank} indices, one for each dimension") from None
    return [
        f"{name}{i}" if isinstance(value, tuple) else name
        for name, value in bound.items()
        for i in (value if isinstance(value, tuple) else [0])
    ]


class _Definition:
    """Turns the expressions of one `compute` into nodes: one for each reduction, and one for what is around it."""

    def __init__(self, step: Step, axes: list[Expr], shape: list[Expr], name: str) -> None:
        self.step, self.axes, self.name = step, axes, name
        self.loops = list(zip(natives(axes), use_exprs(step, shape), strict=True))
        self.values: dict[_Reduction, list[native.Value]] = {}

    def resolve(self, expr: Expr, around: tuple[ReduceAxis, ...] = ()) -> native.Expr:
        """`around` has the axes of the reductions that `expr` is inside."""
        use_sources(self.step, expr._sources)
        result = expr._expr
        for pending in sorted((s for s in expr._sources if isinstance(s, _Reduction)), key=lambda r: r.results[0].hash):
            # An inner reduction is a tensor over the outer axes that it uses, too.
            outer = tuple(axis for axis in around if pending.uses(axis))
            indices = natives([*self.axes, *(axis._var for axis in outer)])
            values = self.reduce(pending, f"{self.name}.reduce", outer)
            result = result.substitute(pending.results, [native.load(value.buffer, indices) for value in values])
        return result

    def reduce(self, pending: _Reduction, name: str, outer: tuple[ReduceAxis, ...] = ()) -> list[native.Value]:
        if pending not in self.values:
            if any(VARIES in axis._extent._sources for axis in outer):
                raise Error("a reduction can be inside another only if that one has the same length for every element")
            axes = self.loops + [(axis._var._expr, self.resolve(axis._extent)) for axis in outer]
            loops = [(axis._var._expr, self.resolve(axis._extent, outer)) for axis in pending.axes]
            terms = [self.resolve(term, (*outer, *pending.axes)) for term in pending.terms]
            init = None if pending.init is None else self.resolve(pending.init, outer)
            self.values[pending] = self.named(
                self.step.builder.user_compute(axes, loops, terms, pending.reducer, init), name
            )
        return self.values[pending]

    def named(self, values: list[native.Value], name: str) -> list[native.Value]:
        return [
            self.step.builder.named(value, name if len(values) == 1 else f"{name}.{i}")
            for i, value in enumerate(values)
        ]

    def define(self, expr: Expr, name: str) -> native.Value:
        for pending in expr._sources:
            if isinstance(pending, _Reduction):
                for position, result in enumerate(pending.results):
                    if result.same(expr._expr):
                        return self.reduce(pending, self.name if len(pending.results) > 1 else name)[position]
        return self.named(self.step.builder.user_compute(self.loops, [], [self.resolve(expr)], None, None), name)[0]


def compute(shape: Shape, function: Callable[..., Any], *, name: str | None = None) -> Any:
    """A tensor whose element at each index is `function(*index)`. A function that returns a tuple gives a tuple.

    The loops take the names of the function's parameters. An index that may be out of range is checked at run time.
    """
    sizes = to_shape(shape)
    axes = [loop_variable(axis) for axis in _axis_names(function, len(sizes))]
    with kernel_scope():
        returned = function(*axes)
    label = str(name or "compute")
    with open_step("compute", name) as step:
        definition = _Definition(step, axes, sizes, label)
        if not isinstance(returned, tuple):
            return Tensor(definition.define(to_expr(returned), label), step, name)
        return tuple(Tensor(definition.define(to_expr(item), f"{label}.{i}"), step) for i, item in enumerate(returned))


def loops(shape: Any, dtype: Any, body: Callable[..., Any], *, name: str | None = None) -> Any:
    """A tensor that starts as zeros, and that `body(out)` then writes with `td.ir.loop`, `td.ir.when` and stores.

    For several tensors, give a list of shapes and a list of dtypes.
    """
    is_several = isinstance(dtype, list | tuple)
    label = str(name or "loops")
    if is_several and (not dtype or len(shape) != len(dtype)):
        raise Error(f"loops: {len(shape)} shapes are given for {len(dtype)} dtypes")
    specs = [
        (to_shape(s), _dtypes.dtype_name(d))
        for s, d in (zip(shape, dtype, strict=True) if is_several else [(shape, dtype)])
    ]
    buffers = [native.buffer(f"{label}.{i}" if is_several else label, d, natives(s)) for i, (s, d) in enumerate(specs)]
    code, sources = record(lambda: body(*(View(buffer, is_writable=True) for buffer in buffers)))
    with open_step("loops", name) as step:
        use_sources(step, sources)
        if any(isinstance(source, _Reduction) for source in sources):
            raise Error("a reduction over td.reduce_axis belongs in td.compute; here, write a loop")
        for sizes, _ in specs:
            use_exprs(step, sizes)
        values = [step.builder.remember(native.Value(buffer)) for buffer in buffers]
        step.builder.user_loops(values, code)
    return tuple(Tensor(value, step) for value in values) if is_several else Tensor(values[0], step, name)
