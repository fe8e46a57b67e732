"""Importing by `torch.export`."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.export import AdditionalInputs, ExportedProgram, ShapesCollection
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind, TensorArgument
from torch.fx import Node
from torch.utils import _pytree as pytree
from torch.utils._sympy.functions import IsNonOverlappingAndDenseIndicator

from treadle._error import Error, quoted
from treadle._graphs.graph import Graph
from treadle._running.arrays import stored_bytes
from treadle._torch import sizes, small_sizes, sparse_tracing
from treadle._torch.by_node import decompose_by_node
from treadle._torch.convert import Conversion, decompositions, require_supported, to_constant
from treadle._torch.linear_algebra import tracing_least_squares
from treadle._torch.memory import addresses_storage, axis_order, example_of, is_dense
from treadle._torch.structure import Leaf, Structure


@dataclass(frozen=True)
class Trace:
    """A functional graph of the ops that have converters, and what its calls must satisfy."""

    program: ExportedProgram
    guards: list[sympy.Basic]  # On sizes.
    least_size: int  # Of a dynamic dimension.
    positional: tuple[str, ...]  # The parameters after the traced positional ones that can be given by position too.
    twins: list[tuple[int, int]]  # Pairs of the flattened arguments that were one tensor.
    addresses_storage: bool


def _as_module(function: object) -> torch.nn.Module:
    if isinstance(function, torch.nn.Module):
        return function
    if not callable(function):
        raise Error(f"expected a PyTorch module, a function or an ExportedProgram, but got {type(function).__name__}")
    module = torch.nn.Module()
    # torch.export reads the signature, which a built-in function lacks.
    module.forward = (lambda *args, **kwargs: function(*args, **kwargs)) if inspect.isbuiltin(function) else function
    return module


def _keywords_by_position(module: torch.nn.Module, traced_by_position: int) -> tuple[str, ...]:
    parameters = inspect.signature(module.forward).parameters.values()
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return tuple(parameter.name for parameter in parameters if parameter.kind in kinds)[traced_by_position:]


def _separate(example: torch.Tensor) -> torch.Tensor:
    """A trace knows a tensor by its identity, so it would take an example for any other use of that tensor."""
    own = example.detach()
    vars(own).update(vars(example))
    return own


def _trace_module(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: object, by_node: bool
) -> tuple[ExportedProgram, ExportedProgram, list[sympy.Basic], int]:
    """The program before and after its decomposition, the conditions on sizes that it relies on, and the least size."""
    examples = [("an example", x) for x in pytree.tree_leaves((args, kwargs))]
    for name, x in [*module.named_parameters(), *module.named_buffers(), *examples]:
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            stored_bytes(x, f'"{name}"')
    # The graph's inputs follow the order of the keywords.
    kwargs = {name: kwargs[name] for name in inspect.signature(module.forward).parameters if name in kwargs} | kwargs
    if isinstance(dynamic_shapes, ShapesCollection | AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = pytree.tree_map_only(torch.Tensor, _separate, (args, kwargs))

    def attempt(least: int) -> tuple[ExportedProgram, ExportedProgram, list[sympy.Basic], int]:
        whole, conditions = small_sizes.trace(
            lambda: sparse_tracing.export(module, args, kwargs, dynamic_shapes), least
        )
        with small_sizes.sizes_from(least):
            if by_node and decompose_by_node(whole.graph_module):
                return whole, whole, conditions, least
            return whole, whole.run_decompositions(dict(decompositions())), conditions, least

    for least in (0, 1) if dynamic_shapes else ():
        with contextlib.suppress(Exception):
            return attempt(least)
    return attempt(2 if dynamic_shapes else 0)


def _twins(program: ExportedProgram) -> list[tuple[int, int]]:
    first: dict[int, int] = {}
    examples = enumerate(pytree.tree_leaves(program.example_inputs))
    pairs = [(first.setdefault(id(x), i), i) for i, x in examples if isinstance(x, torch.Tensor)]
    return [(a, b) for a, b in pairs if a != b]


def _shape_environment(program: ExportedProgram) -> Any:
    """What the trace knows about its symbols, if it has any."""
    mode = torch._guards.detect_fake_mode([node.meta.get("val") for _, node in placeholders(program)])
    return mode and mode.shape_env


def _guards(program: ExportedProgram, conditions: list[sympy.Basic], is_from_two: bool) -> list[sympy.Basic]:
    """`is_from_two` says that the trace may have taken each size for 2 or more."""
    if not (shapes := _shape_environment(program)):
        return []
    guards = [shapes.replace(test) for test in [*conditions, *(guard.expr for guard in shapes.guards)]]
    return [
        sympy.Or(guard, *(symbol <= 1 for symbol in guard.free_symbols))
        if is_from_two
        and all(symbol.is_positive for symbol in guard.free_symbols)
        and sizes.only_excludes_0_or_1(guard)
        else guard
        for guard in guards
        if guard.free_symbols and not guard.has(IsNonOverlappingAndDenseIndicator)
    ]


def export(
    source: object, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: object, by_node: bool = False
) -> Trace:
    """`by_node` saves time for a large module, but its nodes lose their names."""
    is_exported = isinstance(source, ExportedProgram)
    conditions: list[sympy.Basic] = []
    positional: tuple[str, ...] = ()
    least = 0
    try:
        with warnings.catch_warnings(), torch.no_grad(), tracing_least_squares():
            warnings.simplefilter("ignore", FutureWarning)
            if isinstance(source, ExportedProgram):
                whole = source
                program = whole.run_decompositions(dict(decompositions()))
            else:
                module = _as_module(source)
                whole, program, conditions, least = _trace_module(module, args, kwargs, dynamic_shapes, by_node)
                positional = _keywords_by_position(module, len(args))
    except Error:
        raise
    except Exception as error:
        raise Error(f"torch.export cannot trace the module: {type(error).__name__}: {error}") from error
    require_supported(program.graph_module, may_draw=True)
    allowed = (OutputKind.USER_OUTPUT, OutputKind.BUFFER_MUTATION)
    if changed := [spec.target for spec in program.graph_signature.output_specs if spec.kind not in allowed]:
        raise Error(f"the module changes {quoted(changed)} in place, which a compiled model can only do to a buffer")
    if statistics := [name for name in written_buffers(program) if name.endswith("running_mean")]:
        raise Error(f"the module changes {quoted(statistics)}, as it does in training; call eval() on it")
    guards = _guards(program, conditions, is_exported)
    return Trace(program, guards, least, positional, _twins(whole), addresses_storage(whole.graph_module))


def placeholders(program: ExportedProgram) -> Iterator[tuple[torch.export.graph_signature.InputSpec, Node]]:
    return zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)


def weight_of(program: ExportedProgram, spec: torch.export.graph_signature.InputSpec) -> torch.Tensor:
    weight = program.state_dict.get(spec.target, program.constants.get(spec.target))
    if not isinstance(weight, torch.Tensor):
        raise Error(f'"{spec.target}" is not a tensor, so it cannot be a part of a compiled model')
    return weight


def written_buffers(program: ExportedProgram) -> list[str]:
    """In the order of their next values, which are the program's first results."""
    return [spec.target for spec in program.graph_signature.output_specs if spec.kind == OutputKind.BUFFER_MUTATION]


def names_of_symbols(program: ExportedProgram) -> dict[str, str]:
    """The names of the `Dim`s, by the sizes that stand for them in the trace."""
    shapes = _shape_environment(program)
    names: dict[str, str] = {}
    for symbol, sources in shapes.var_to_sources.items() if shapes else ():
        for source in sources:
            # In a dimension such as 2 * n, the symbol for n has its name as a source.
            name = source.name if isinstance(source, ConstantSource) else None
            if name := shapes.source_name_to_debug_name.get(source.name, name):
                names.setdefault(str(shapes.replace(symbol)), name)
    return names


def _parameters(program: ExportedProgram) -> list[str]:
    positional, named = program.call_spec.in_spec.children()
    known = program.module_call_graph[0].signature.forward_arg_names or []
    return [known[i] if i < len(known) else f"args[{i}]" for i in range(positional.num_children)] + list(named.context)


def _input_leaf(node: Node, checks_layout: bool) -> Leaf:
    example = node.meta["val"]
    if not checks_layout or not isinstance(example, torch.Tensor):
        return Leaf(node.name)
    if not is_dense(example, order := axis_order(example)):
        raise Error(f'input "{node.name}": the module reads strides or storage, so its example must have no gaps')
    return Leaf(node.name, order=tuple(order), offset=example_of(example.storage_offset()))


def _output_leaf(name: str, argument: object, node: Node, is_on_cuda: bool) -> Leaf:
    if isinstance(argument, ConstantArgument):
        return Leaf(None, argument.value)
    if not isinstance(argument, TensorArgument):
        return Leaf(name, is_number=True)
    device = node.meta["val"].device
    return Leaf(
        name,
        device=None if device.type == "cpu" and not is_on_cuda else str(device),
        is_complex=node.meta["val"].is_complex(),
    )


def convert(trace: Trace, symbol_names: dict[str, str]) -> tuple[Conversion, list[Leaf], list[Any]]:
    program, conversion, leaves = trace.program, Conversion(), []
    arguments: list[Any] = []
    written = written_buffers(program)
    for spec, node in placeholders(program):
        if spec.kind == InputKind.BUFFER and spec.target in written:
            arguments.append(conversion.add_input(node, {}, spec.target))
        elif spec.kind != InputKind.USER_INPUT:
            arguments.append(to_constant(weight_of(program, spec), spec.target) if node.users else None)
        elif isinstance(spec.arg, ConstantArgument):
            leaves.append(Leaf(None, spec.arg.value))
            arguments.append(spec.arg.value)
        else:
            leaves.append(_input_leaf(node, trace.addresses_storage))
            arguments.append(conversion.add_input(node, symbol_names))
    conversion.assume(program.range_constraints, trace.guards, trace.least_size)
    given = arguments[len(arguments) - len(leaves) :]
    for first, second in trace.twins:
        conversion.assume_equal(given[first], given[second])
    return conversion, leaves, conversion.run(program.graph_module, arguments)


def import_module(source: object, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: object) -> Graph:
    trace = export(source, args, kwargs, dynamic_shapes)
    return graph_of(trace, *convert(trace, names_of_symbols(trace.program)))


def graph_with_state(trace: Trace, conversion: Conversion, names: list[str | None], results: list[Any]) -> Graph:
    """`names` has one for each of the module's own results, or None to leave that out."""
    written = written_buffers(trace.program)
    outputs = zip([*(f"{name}.next" for name in written), *names], results, strict=True)
    graph = conversion.graph({name: result for name, result in outputs if name})
    for spec, _ in placeholders(trace.program):
        if spec.kind == InputKind.BUFFER and spec.target in written:
            first = weight_of(trace.program, spec).detach().cpu().contiguous().flatten().view(torch.uint8)
            graph._state += ((spec.target, f"{spec.target}.next", first.numpy().tobytes() if first.any() else b""),)
    return graph


def graph_of(trace: Trace, conversion: Conversion, leaves: list[Leaf], results: list[Any]) -> Graph:
    program, first = trace.program, len(written_buffers(trace.program))
    specs, nodes = program.graph_signature.output_specs[first:], program.graph.output_node().args[0][first:]
    is_on_cuda = conversion.is_on_cuda()
    outputs = [
        _output_leaf("output" if len(specs) == 1 else f"output_{i}", spec.arg, node, is_on_cuda)
        for i, (spec, node) in enumerate(zip(specs, nodes, strict=True))
    ]
    graph = graph_with_state(trace, conversion, [leaf.name for leaf in outputs], results)
    by_position, by_name = program.call_spec.in_spec.children()
    parameters = tuple(_parameters(program))
    graph._structure = Structure(
        parameters,
        (*by_position.children(), *by_name.children()),
        tuple(leaves),
        program.call_spec.out_spec,
        tuple(outputs),
        parameters[: by_position.num_children] + trace.positional,
    )
    return graph
