"""Cutting a graph into the parts that Treadle compiles, around the nodes that are left to PyTorch.

Each node gets a stage. PyTorch runs the even stages, and each odd one is a compiled part. Every node first takes the
earliest stage that its operands allow, which gives the fewest parts. A compiled node then moves as late as its users
allow, so that a mask or a dequantized weight is computed in the part that reads it.

Views and arithmetic on sizes cost nothing, so they are repeated wherever they are needed. Only tensors that own their
storage come out of a part, and PyTorch makes the views of those, which keeps eager mode's aliasing.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from treadle._torch import sizes
from treadle._torch.boundary import in_order
from treadle._torch.memory import axis_order, base_of, is_view

aten = torch.ops.aten

_ALLOCATIONS = (aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default)
# Either side can do these at no cost, so they stay with their operands, and never start a stage.
_QUERIES_AND_CHECKS = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
    aten._local_scalar_dense.default,
    aten._assert_scalar.default,
    aten._assert_async.msg,
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
)


@dataclass(frozen=True)
class Part:
    """A graph of its own, whose results own their storage."""

    module: GraphModule
    originals: dict[Node, Node]  # For each of its nodes, that of the whole graph.


@dataclass(frozen=True)
class Partition:
    parts: list[Part]
    # Takes a list with a function for each part, and then the graph's arguments. It runs all that no part has.
    outer: Callable[..., Any]


def is_operation(target: object) -> bool:
    """Whether an op computes elements, unlike a view, an allocation, a check or arithmetic on sizes."""
    if isinstance(target, torch._ops.OpOverload):
        return not (target.is_view or target in (aten._unsafe_view.default, *_ALLOCATIONS, *_QUERIES_AND_CHECKS))
    return isinstance(target, torch._ops.HigherOrderOperator)


def has_effects(node: Node) -> bool:
    """Whether it may do more than give a result. Nothing tells what a custom op or a higher-order op does."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return isinstance(node.target, torch._ops.HigherOrderOperator)
    return node.target.namespace not in ("aten", "prims") or node.is_impure()


def _is_one_of_several(node: Node) -> bool:
    return node.target is operator.getitem


class _Stages:
    def __init__(self, graph: torch.fx.Graph, left: Collection[Node], relaid: Collection[Node]) -> None:
        self._nodes = [node for node in graph.nodes if node.op != "output"]
        self._left, self._relaid = left, relaid
        self.of: dict[Node, int] = {}
        self._place_early()
        self._place_late()

    def is_repeated(self, node: Node) -> bool:
        if node in self._left or node in self._relaid:
            return False
        if _is_one_of_several(node):
            return self.is_repeated(node.all_input_nodes[0])
        return node.op == "get_attr" or is_view(node) or node.target in sizes.FUNCTIONS or node.target in _ALLOCATIONS

    def _is_compiled(self, node: Node) -> bool:
        return node not in self._left and is_operation(node.target)

    def _of_operands(self, node: Node) -> int:
        return max((self.of[operand] for operand in node.all_input_nodes), default=0)

    def _place_early(self) -> None:
        last_effect = 0
        for node in self._nodes:
            stage = self._of_operands(node)
            if self._is_compiled(node):
                stage |= 1
            elif node in self._left:
                stage += stage % 2
                if has_effects(node):
                    stage = last_effect = max(stage, last_effect)
            self.of[node] = stage

    def _place_late(self) -> None:
        deadlines: dict[Node, int] = {}  # The first stage that reads each node.
        for node in reversed(self._nodes):
            deadline = deadlines.get(node)
            if self._is_compiled(node) and deadline is not None:
                self.of[node] = deadline - 1 + deadline % 2
            if not (self.is_repeated(node) or _is_one_of_several(node)):
                deadline = self.of[node]
            if deadline is not None:
                deadlines |= {x: min(deadlines.get(x, deadline), deadline) for x in node.all_input_nodes}
        for node in self._nodes:
            if self.is_repeated(node) or _is_one_of_several(node):
                self.of[node] = self._of_operands(node)


def _reach(start: Iterable[Node], goes_on: Callable[[Node], bool]) -> set[Node]:
    """These nodes, and the operands of each of them for which `goes_on` holds, and so on."""
    reached: set[Node] = set()
    pending = list(start)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += node.all_input_nodes if goes_on(node) else []
    return reached


def _symbols_of(nodes: Iterable[Node]) -> set[Any]:
    examples = (node.meta.get("val") for node in nodes)
    return {symbol for x in examples if isinstance(x, torch.Tensor) for symbol in free_symbols(x.shape)}


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(node.target)(module)


class _Cutter:
    def __init__(self, module: GraphModule, left: Collection[Node], relaid: Mapping[Node, torch.Tensor]) -> None:
        self._module, self._relaid = module, relaid
        self._stages = stages = _Stages(module.graph, left, relaid)
        self._positions = {node: i for i, node in enumerate(module.graph.nodes)}
        self._placeholders = module.graph.find_nodes(op="placeholder")
        own: dict[int, list[Node]] = defaultdict(list)
        for node, stage in stages.of.items():
            if not stages.is_repeated(node) and not _is_one_of_several(node):
                own[stage].append(node)
        self.part_stages = sorted(stage for stage in own if stage % 2)
        self._members: dict[int, list[Node]] = {}
        self._sources: dict[int, list[Node]] = {}
        for stage in self.part_stages:
            self._gather(stage, own[stage])
        wanted = [
            *module.graph.output_node().all_input_nodes,
            *(node for stage, nodes in own.items() if stage % 2 == 0 for node in nodes),
            *(node for nodes in self._sources.values() for node in nodes),
        ]
        reached = self._sorted(_reach(wanted, self._is_outer))
        self._outer = [node for node in reached if self._is_outer(node) and node.op != "placeholder"]
        self._results = {
            stage: [node for node in reached if not self._is_outer(node) and stages.of[node] == stage]
            for stage in self.part_stages
        }

    def _sorted(self, nodes: Iterable[Node]) -> list[Node]:
        return sorted(nodes, key=self._positions.__getitem__)

    def _is_outer(self, node: Node) -> bool:
        return self._stages.is_repeated(node) or self._stages.of[node] % 2 == 0

    def _gather(self, stage: int, own: list[Node]) -> None:
        def is_member(node: Node) -> bool:
            # `as_strided` may reach any part of a storage, and a part sees only the elements of its inputs.
            can_repeat = self._stages.is_repeated(node) and node.target is not aten.as_strided.default
            return can_repeat or self._stages.of[node] == stage

        several = [user for node in own for user in node.users if _is_one_of_several(user) and user.users]
        reached = _reach([*own, *several], is_member)
        # With the symbols of their shapes at hand, its results can be allocated before it runs.
        symbols = _symbols_of(reached)
        for node in self._placeholders:
            if isinstance(example := node.meta.get("val"), torch.SymInt) and example.node.expr in symbols:
                reached.add(node)
        self._members[stage] = self._sorted(filter(is_member, reached))
        self._sources[stage] = self._sorted(node for node in reached if not is_member(node))

    def part(self, stage: int) -> Part:
        graph, copies = torch.fx.Graph(), {}
        for node in self._sources[stage]:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node in self._members[stage]:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in self._results[stage]])
        attributes = {node.target: _attribute(self._module, node) for node in graph.find_nodes(op="get_attr")}
        return Part(GraphModule(attributes, graph), {copy: node for node, copy in copies.items()})

    def outer(self, replacements: Mapping[Node, object]) -> GraphModule:
        graph, stages = torch.fx.Graph(), self._stages.of
        parts = graph.placeholder("parts")
        copies = {node: graph.placeholder(node.name) for node in self._placeholders}
        for stage in range(max(stages.values(), default=0) + 1):
            if stage in self.part_stages:
                part = graph.call_function(operator.getitem, (parts, self.part_stages.index(stage)))
                results = graph.call_method("__call__", (part, [copies[node] for node in self._sources[stage]]))
                for i, node in enumerate(self._results[stage]):
                    copies[node] = graph.call_function(operator.getitem, (results, i))
            for node in (node for node in self._outer if stages[node] == stage):
                copies[node] = graph.node_copy(node, copies.__getitem__)
                # A kernel of PyTorch's may give other strides than its trace did.
                if node.target in (aten.view.default, aten._unsafe_view.default) and self._is_from_pytorch(node):
                    copies[node].target = aten.reshape.default
        for node in self._outer:
            if node in self._relaid:
                copies[node] = graph.call_function(in_order, (copies[node], axis_order(self._relaid[node])))
        graph.output(torch.fx.map_arg(self._module.graph.output_node().args[0], copies.__getitem__))
        attributes = {
            node.target: replacements.get(node, _attribute(self._module, node))
            for node in self._outer
            if node.op == "get_attr"
        }
        return GraphModule(attributes, graph)

    def _is_from_pytorch(self, view: Node) -> bool:
        base = base_of(view)
        return base.op != "placeholder" and self._is_outer(base)


def partition(
    module: GraphModule, left: Collection[Node], relaid: Mapping[Node, torch.Tensor], bodies: Mapping[Node, object]
) -> Partition:
    """`left` has the nodes that PyTorch must run, and `relaid` an example for each result with other strides than the
    graph's. The functions in `bodies` take the places of subgraphs that those nodes call."""
    cutter = _Cutter(module, left, relaid)
    return Partition([cutter.part(stage) for stage in cutter.part_stages], cutter.outer(bodies).forward)
