"""PyTorch's ops that take graphs: branches, loops and scans.

Their converters run outside any step, so that each node of a subgraph is a step of its own. Those steps then become
the arm or the body.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from treadle._error import Error
from treadle._graphs.expr import Expr, Size, to_expr, to_size
from treadle._graphs.step import Step, needed_steps, open_step
from treadle._graphs.tensor import Tensor, use, use_exprs
from treadle._ops import creation, elementwise, indexing, scans
from treadle._torch import integers, sizes
from treadle._torch.complex_numbers import Complex
from treadle._torch.table import converts, current_conversion, current_node, element_of, number


def _boxed(value: Any) -> Tensor:
    """Only real tensors go in and out of a subgraph."""
    if isinstance(value, Tensor | Complex):
        return value.pairs() if isinstance(value, Complex) else value
    return creation.full((), number(integers.narrowed(value)))


def _unboxed(x: Tensor, node: Any, example: Any) -> Any:
    """The reverse, for a value like `example` that `node` stands for."""
    if hasattr(example, "is_complex"):
        return Complex.from_pairs(x) if example.is_complex() else x
    with open_step("item", node.name):
        return sizes.new_integer(element_of(x), node) if x.dtype == "int64" else element_of(x)


def _results(tensors: Sequence[Tensor]) -> list[Any]:
    node = current_node.get()
    users = {user.args[1]: user for user in node.users if len(user.args) > 1}
    pairs = enumerate(zip(tensors, node.meta["val"], strict=True))
    return [_unboxed(x, users.get(i, node), example) for i, (x, example) in pairs]


def _call(module: GraphModule, boxed: Sequence[Tensor], others: Sequence[Any]) -> list[Tensor]:
    """Runs a subgraph, whose first arguments are boxed."""
    nodes = module.graph.find_nodes(op="placeholder")
    first = [_unboxed(x, node, node.meta["val"]) for x, node in zip(boxed, nodes, strict=False)]
    return [*map(_boxed, current_conversion.get().run(module, [*first, *others]))]


class _Subgraph:
    """The steps that `build` adds, with the checks among them, apart from the older steps that they need."""

    def __init__(self, build: Callable[[], list[Tensor]]) -> None:
        first = Step().serial
        with current_conversion.get().own_checks() as checks:
            results = build()
        steps = needed_steps([*(x._step for x in results), *checks])
        self.needs = [step for step in steps if step.serial < first]
        self.fragments = [step.fragment for step in steps if step.serial > first and step.fragment]
        self.results = [x._value for x in results]


def _as_flag(x: Tensor) -> Tensor:
    flag: Tensor = elementwise.astype(x, "bool").reshape(())
    return flag


def branch(condition: Expr, then: Callable[[], list[Tensor]], otherwise: Callable[[], list[Tensor]]) -> list[Tensor]:
    arms, node = [_Subgraph(then), _Subgraph(otherwise)], current_node.get()
    with open_step(node.target.name(), node.name) as step:
        step.depend_on(need for arm in arms for need in arm.needs)
        values = step.builder.branch(use_exprs(step, [condition])[0], *((arm.fragments, arm.results) for arm in arms))
        return [Tensor(value, step) for value in values]


@converts("higher_order.cond")
def _cond(condition: Tensor | Expr | bool, then: GraphModule, otherwise: GraphModule, operands: list[Any]) -> Any:
    test = element_of(_as_flag(condition)) if isinstance(condition, Tensor) else to_expr(condition)
    return _results(branch(test, lambda: _call(then, [], operands), lambda: _call(otherwise, [], operands)))


def _loop(
    count: Size,
    initial: list[Tensor],
    sequences: list[Tensor],
    body: Callable[[list[Tensor]], list[Tensor]],
    stops_early: bool = False,
) -> list[Tensor]:
    """`body` takes the carried values and a slice of each sequence. It gives the next ones, and then those to stack.

    With `stops_early`, the first carried value says whether to go on.
    """
    inputs = scans.stand_ins(initial, sequences)
    subgraph = _Subgraph(lambda: body(inputs))
    node = current_node.get()
    with open_step(node.target.name(), node.name) as step:
        step.depend_on(subgraph.needs)
        values = step.builder.repeat(
            use_exprs(step, [to_size(count)])[0],
            False,
            [use(step, x) for x in initial],
            [use(step, x) for x in sequences],
            [x._value for x in inputs],
            subgraph.fragments,
            subgraph.results,
            stops_early,
        )
        return [Tensor(value, step) for value in values]


@converts("higher_order.while_loop")
def _while_loop(condition: GraphModule, body: GraphModule, carried: list[Any], others: list[Any]) -> list[Any]:
    def with_flag(values: list[Tensor]) -> list[Tensor]:
        return [_as_flag(_call(condition, values, others)[0]), *values]

    first = with_flag([*map(_boxed, carried)])
    limit = indexing.size_from(elementwise.where(first[0], indexing.FAR, 0))
    return _results(_loop(limit, first, [], lambda values: with_flag(_call(body, values[1:], others)), True)[1:])


@converts("higher_order.scan")
def _scan(combine: GraphModule, first: list[Any], xs: list[Any], others: list[Any]) -> list[Any]:
    initial, sequences = [*map(_boxed, first)], [*map(_boxed, xs)]
    if not sequences:
        raise Error(f'scan "{current_node.get().name}": it needs a tensor to scan')
    return _results(_loop(sequences[0].shape[0], initial, sequences, lambda values: _call(combine, values, others)))


@converts("higher_order.map_impl")
def _map(function: GraphModule, xs: list[Any], others: list[Any]) -> list[Any]:
    return _scan(function, [], xs, others)


@converts("higher_order.associative_scan")
def _associative_scan(combine: GraphModule, xs: list[Any], others: list[Any]) -> list[Any]:
    """The function has no identity, so the first step drops what it gives."""
    sequences = [*map(_boxed, xs)]

    def body(values: list[Tensor]) -> list[Tensor]:
        is_first, slices = values[0], values[1 + len(xs) :]
        combined = _call(combine, values[1:], others)
        kept = [elementwise.where(is_first, own, new) for own, new in zip(slices, combined, strict=True)]
        return [creation.full((), False), *kept, *kept]

    initial = [creation.full((), True), *(creation.ones(x.shape[1:], x.dtype) for x in sequences)]
    return _results(_loop(sequences[0].shape[0], initial, sequences, body)[len(initial) :])
