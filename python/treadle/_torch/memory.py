"""What a trace says about memory: which tensors are views of which, and how their elements are laid out."""

import operator

import sympy
import torch
from torch.fx import Node

aten = torch.ops.aten

# A stand-in for a size that depends on data, where only the order of strides matters.
_SOME_SIZE = 1000


def is_view(node: Node) -> bool:
    """Whether its result shares the storage of its first argument."""
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and (
        node.target.is_view or node.target is aten._unsafe_view.default
    )


def base_of(node: Node) -> Node:
    """The node that owns the storage."""
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def addresses_storage(graph: torch.nn.Module) -> bool:
    """Whether a graph, before any decomposition, has an op whose result depends on where elements lie in memory."""
    return any(
        word in str(node.target)
        for part in graph.modules()
        if isinstance(part, torch.fx.GraphModule)
        for node in part.graph.nodes
        if node.op.startswith("call")
        for word in ("as_strided", "storage_offset")
    )


def expression_of(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def example_of(size: int | torch.SymInt) -> int:
    """Its value in the trace. Unlike `int(size)`, this does not fix it."""
    if isinstance(size, int):
        return size
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, sympy.Integer(_SOME_SIZE))))


def axis_order(tensor: torch.Tensor) -> list[int]:
    """From the outermost axis in memory to the innermost."""
    return sorted(range(tensor.ndim), key=lambda axis: -example_of(tensor.stride(axis)))


def is_dense(tensor: torch.Tensor, order: list[int]) -> bool:
    """Whether its elements follow one another without gaps, with the axes in this order."""
    step = 1
    for axis in reversed(order):
        size = example_of(tensor.shape[axis])
        if size > 1 and example_of(tensor.stride(axis)) != step:
            return example_of(tensor.numel()) == 0
        step *= size
    return True
