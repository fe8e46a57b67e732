"""Finding the nodes of a graph that Treadle cannot compile, and saying why."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from treadle._error import Error
from treadle._running.arrays import FreedStorageError
from treadle._torch.convert import Conversion, converter_for, is_supported, to_constant

_WRAPPERS = ("with_effects", "auto_functionalized", "auto_functionalized_v2")


def op_of(node: Node) -> Any:
    """The op that the user knows: not a wrapper that makes it functional, nor a piece of its decomposition."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        wrapped = [x for x in node.args if isinstance(x, torch._ops.OperatorBase)]
        return wrapped[0] if node.target.name() in _WRAPPERS else node.target
    return node.meta.get("original_aten") or node.target


def _why_unsupported(node: Node) -> str:
    op = op_of(node)
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return "random numbers come from PyTorch's generator"
    if isinstance(op, torch._ops.OpOverload) and op.namespace not in ("aten", "prims"):
        return "Treadle cannot see into a custom op"
    return "Treadle has no such op" + " for complex numbers" * (converter_for(node.target) is not None)


def unsupported_nodes(module: GraphModule) -> dict[Node, str]:
    """Those whose ops have no converter, each with the reason."""
    return {node: _why_unsupported(node) for node in module.graph.nodes if not is_supported(node)}


def _require_body(body: GraphModule) -> None:
    graphs = (part for part in body.modules() if isinstance(part, GraphModule))
    if ops := dict.fromkeys(str(op_of(node)) for graph in graphs for node in unsupported_nodes(graph)):
        raise Error(f"its body has {', '.join(ops)}")


def _reason(error: Exception) -> str:
    """Without the node's name, which a step puts before it, so that alike nodes have the same reason."""
    if not isinstance(error, Error):
        return f"its converter failed with {type(error).__name__}: {error}"
    return str(error.__context__ if isinstance(error.__context__, Error) else error)


@dataclass(frozen=True)
class _Unavailable:
    """In place of a value that a compiled part cannot take as an input."""

    reason: str


class TrialConversion(Conversion):
    """Goes on after a node that is refused, with an input in its place, so that one pass finds them all.

    Its graph is of use only if `refusals` stays empty.
    """

    def __init__(self, module: GraphModule) -> None:
        super().__init__()
        self._module = module
        self.refusals: dict[Node, str] = {}

    def refuse(self, node: Node, reason: str) -> None:
        """One of several results is refused with its op."""
        while node.target is operator.getitem:
            node = node.all_input_nodes[0]
        self.refusals.setdefault(node, reason)

    def try_input(self, node: Node) -> Any:
        example = node.meta.get("val")
        if not isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
            return example if isinstance(example, int | float) else _Unavailable("an operand is not a tensor")
        try:
            return self.add_input(node, {})
        except (Error, RuntimeError):
            kind = example.dtype if example.layout == torch.strided else example.layout
            return _Unavailable(f"Treadle cannot take a {kind} tensor on {example.device} from PyTorch")

    def try_constants(self) -> None:
        for node in self._module.graph.find_nodes(op="get_attr"):
            if isinstance(value := operator.attrgetter(node.target)(self._module), torch.Tensor):
                try:
                    to_constant(value, node.name)
                except Exception as error:
                    self.refuse(node, _reason(error))

    def _convert(self, node: Node) -> Any:
        if node.graph is not self._module.graph:
            return super()._convert(node)
        operands = [self.values[operand] for operand in node.all_input_nodes]
        if unavailable := [x for x in operands if isinstance(x, _Unavailable)]:
            self.refuse(node, unavailable[0].reason)
            return self.try_input(node)
        try:
            for body in (x for x in operands if isinstance(x, GraphModule)):
                _require_body(body)
            return super()._convert(node)
        except FreedStorageError:
            raise
        except Exception as error:
            self.refuse(node, _reason(error))
            return self.try_input(node)
