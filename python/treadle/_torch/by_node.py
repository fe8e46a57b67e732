"""Decomposing a program one node at a time.

`run_decompositions` traces the whole program again, which takes as long as the first trace. But most nodes have
converters, and the rest repeat from layer to layer.
"""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from treadle._torch.convert import converter_for, decompositions
from treadle._torch.memory import addresses_storage


def _needs_decomposing(node: Node) -> bool:
    return node.op == "call_function" and node.target is not operator.getitem and not converter_for(node.target)


def _description(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, *map(_description, (*value.shape, *value.stride(), value.storage_offset()))
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else repr(value)


def _trace(node: Node, mode: Any) -> GraphModule:
    """Its inputs are those of the node."""

    def call(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = pytree.tree_map_only(Node, given.__getitem__, (node.args, node.kwargs))
        return node.target(*args, **kwargs)

    with mode, enable_python_dispatcher():
        return make_fx(call, decompositions())(*(each.meta["val"] for each in node.all_input_nodes))


def _is_simple(node: Node) -> bool:
    """Whether it writes nothing, and gives one tensor whose sizes follow from those of its operands."""
    return (
        isinstance(node.target, torch._ops.OpOverload)
        and not node.target._schema.is_mutable
        and isinstance(node.meta.get("val"), torch.Tensor)
        and not node.meta.get("unbacked_bindings")
    )


def decompose_by_node(module: GraphModule) -> bool:
    """Returns false, and changes nothing, if the program needs more than that: if it writes to a tensor, say."""
    nodes = [node for node in module.graph.nodes if _needs_decomposing(node)]
    if addresses_storage(module) or not all(map(_is_simple, nodes)):
        return False
    mode = torch._guards.detect_fake_mode([node.meta["val"] for node in nodes])
    known: dict[Any, GraphModule] = {}
    parts = []
    for node in nodes:
        operands = node.all_input_nodes
        arguments = repr(torch.fx.map_arg((node.args, node.kwargs), lambda each, own=operands: [own.index(each)]))
        key = (node.target, arguments, *(_description(each.meta["val"]) for each in operands))
        if key not in known:
            known[key] = part = _trace(node, mode)
            if addresses_storage(part) or any(_needs_decomposing(x) or x.op == "get_attr" for x in part.graph.nodes):
                return False
        parts.append(known[key])
    if any(
        _needs_decomposing(x)
        for inner in module.children()
        if isinstance(inner, GraphModule)
        for x in inner.graph.nodes
    ):
        return False

    for node, part in zip(nodes, parts, strict=True):
        with module.graph.inserting_before(node):
            inputs = dict(zip(part.graph.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
            node.replace_all_uses_with(module.graph.graph_copy(part.graph, inputs))
        module.graph.erase_node(node)
    return True
