"""Running a module beside PyTorch, for `td.compare`."""

from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from treadle._compiling.graphs import compile_graph
from treadle._compiling.options import Options
from treadle._error import Error, quoted
from treadle._graphs.tensor import Tensor
from treadle._torch.complex_numbers import Complex
from treadle._torch.convert import is_supported
from treadle._torch.exported import convert, export, graph_of, placeholders, weight_of, written_buffers
from treadle._torch.sparse_tracing import SPARSE_INPUT
from treadle._torch.structure import Structure, as_real


def as_tensors(arguments: Any) -> Any:
    """With PyTorch's tensors in place of any other arrays."""
    return pytree.tree_map(lambda x: torch.as_tensor(x) if hasattr(x, "shape") else x, arguments)


def beside_pytorch(
    source: object, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
) -> list[tuple[str, str, str, object, object]]:
    """For each tensor that a node makes: the node's name and op, the tensor's name, and both results."""
    args, kwargs = as_tensors((args, kwargs))
    trace = export(source, args, kwargs, None)
    program = trace.program
    if written := written_buffers(program):
        raise Error(f"the module writes {quoted(written)}, which is state, so no one call can be compared")
    for node in program.graph.nodes:
        if node.target is SPARSE_INPUT or not is_supported(node):
            reason = "takes a sparse input" if node.target is SPARSE_INPUT else "draws random numbers"
            raise Error(f'node "{node.name}" {reason}, so the module cannot be compared node by node')
    conversion, leaves, results = convert(trace, {})
    graph = graph_of(trace, conversion, leaves, results)
    assert isinstance(graph._structure, Structure)
    given, feeds = graph._structure.leaves_of(args, kwargs), graph._structure.inputs(args, kwargs)
    nodes = [
        n
        for n in program.graph.nodes
        if n.op == "call_function" and isinstance(conversion.values[n], Tensor | Complex) and n.users
    ]
    ours = (
        compile_graph(conversion.graph({n.name: conversion.values[n] for n in nodes}), options).run(feeds)
        if nodes
        else {}
    )
    last = [node for node in program.graph.output_node().args[0] if isinstance(node, torch.fx.Node)]
    finals = dict(zip(last, compile_graph(graph, options).run(feeds).values(), strict=True))
    interpreter = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(
            *(
                weight_of(program, spec)
                if spec.kind != InputKind.USER_INPUT
                else given.get(node.name, node.meta.get("val"))
                for spec, node in placeholders(program)
            )
        )
    # Showing every tensor prevents some fusion, so the outputs of the model as it is are checked too.
    pairs = [*((node, ours[node.name]) for node in nodes), *finals.items()]
    return [(node.name, str(node.target), node.name, actual, as_real(interpreter.env[node])) for node, actual in pairs]
