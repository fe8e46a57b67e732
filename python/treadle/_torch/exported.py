"""Importing by `torch.export`."""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.utils import _pytree as pytree

from treadle._error import Error, quoted
from treadle._graph import Graph
from treadle._torch.convert import Conversion, decompositions, require_supported, to_constant
from treadle._torch.structure import Leaf, Structure


def _as_module(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):
        return function
    if not callable(function):
        raise Error(f"expected a PyTorch module, a function or an ExportedProgram, but got {type(function).__name__}")
    module = torch.nn.Module()
    # torch.export reads the signature, which a built-in function lacks.
    module.forward = (lambda *args, **kwargs: function(*args, **kwargs)) if inspect.isbuiltin(function) else function
    return module


def export(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Any:
    """As a functional graph of the ops that have converters."""
    program = source
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore", FutureWarning)
            if not isinstance(source, torch.export.ExportedProgram):
                program = torch.export.export(
                    _as_module(source), args, kwargs, dynamic_shapes=dynamic_shapes, strict=False
                )
            program = program.run_decompositions(dict(decompositions()))
    except Error:
        raise
    except Exception as error:
        raise Error(f"torch.export cannot trace the module: {type(error).__name__}: {error}") from error
    require_supported(program.graph_module)
    if changed := [spec.target for spec in program.graph_signature.output_specs if spec.kind != OutputKind.USER_OUTPUT]:
        raise Error(
            f"the module changes {quoted(changed)} in place, which a compiled model cannot; call eval() on it, or clone"
        )
    return program


def placeholders(program: Any) -> Iterator[tuple[Any, Any]]:
    return zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)


def weight_of(program: Any, spec: Any) -> Any:
    weight = program.state_dict.get(spec.target, program.constants.get(spec.target))
    if not isinstance(weight, torch.Tensor):
        raise Error(f'"{spec.target}" is not a tensor, so it cannot be a part of a compiled model')
    return weight


def _symbol_names(program: Any, dynamic_shapes: Any) -> dict[str, str]:
    """The names of the `Dim`s, by those of their symbols."""
    if not isinstance(dynamic_shapes, dict | tuple | list) or not program.example_inputs:
        return {}
    args, kwargs = program.example_inputs
    arguments = dict(zip(_parameters(program), [*args, *kwargs.values()], strict=True))
    given = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(arguments, dynamic_shapes, strict=False))
    examples = iter(node.meta["val"] for spec, node in placeholders(program) if spec.kind == InputKind.USER_INPUT)
    names: dict[str, str] = {}
    for name, argument in arguments.items():
        own = [next(examples) for _ in pytree.tree_leaves(argument)]
        dims = given.get(name) or {}
        for axis, dim in (
            (dims.items() if isinstance(dims, dict) else enumerate(dims)) if isinstance(argument, torch.Tensor) else ()
        ):
            if hasattr(dim, "__name__"):
                names[str(own[0].shape[axis])] = dim.__name__
    return names


def _parameters(program: Any) -> list[str]:
    positional, named = program.call_spec.in_spec.children()
    known = program.module_call_graph[0].signature.forward_arg_names or []
    return [known[i] if i < len(known) else f"args[{i}]" for i in range(positional.num_children)] + list(named.context)


def convert(program: Any, symbol_names: dict[str, str]) -> tuple[Conversion, list[Leaf], list[Any]]:
    conversion, leaves, arguments = Conversion(), [], []
    for spec, node in placeholders(program):
        if spec.kind != InputKind.USER_INPUT:
            arguments.append(to_constant(weight_of(program, spec), spec.target) if node.users else None)
        elif isinstance(spec.arg, ConstantArgument):
            leaves.append(Leaf(None, spec.arg.value))
            arguments.append(spec.arg.value)
        else:
            leaves.append(Leaf(node.name))
            arguments.append(conversion.add_input(node.name, node.meta["val"], symbol_names))
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for _, node in placeholders(program)])
    guards = [guard.expr for guard in mode.shape_env.guards] if mode and mode.shape_env else []
    conversion.assume(program.range_constraints, guards)
    return conversion, leaves, conversion.run(program.graph_module, arguments)


def import_module(source: Any, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any) -> Graph:
    program = export(source, args, kwargs, dynamic_shapes)
    return graph_of(program, *convert(program, _symbol_names(program, dynamic_shapes)))


def graph_of(program: Any, conversion: Conversion, leaves: list[Leaf], results: list[Any]) -> Graph:
    specs = [spec.arg for spec in program.graph_signature.output_specs]
    outputs = [
        Leaf(None, arg.value)
        if isinstance(arg, ConstantArgument)
        else Leaf("output" if len(specs) == 1 else f"output_{i}", is_number=not isinstance(arg, TensorArgument))
        for i, arg in enumerate(specs)
    ]
    graph = conversion.graph({leaf.name: result for leaf, result in zip(outputs, results, strict=True) if leaf.name})
    trees = [tree for group in program.call_spec.in_spec.children() for tree in group.children()]
    graph._structure = Structure(
        tuple(_parameters(program)), tuple(trees), tuple(leaves), program.call_spec.out_spec, tuple(outputs)
    )
    return graph
