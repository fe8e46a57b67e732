"""`torch.compile(module, backend="treadle")`"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule, Node

from treadle._compiling.graphs import compile_graph
from treadle._compiling.options import Options
from treadle._error import Error
from treadle._model import Model
from treadle._ops import movement
from treadle._running.arrays import FreedStorageError, stored_bytes
from treadle._torch import weights
from treadle._torch.boundary import Layout, Replay, Symbols, relaid_results, strided_views_of_arguments
from treadle._torch.convert import Conversion, decompositions, require_supported, to_constant
from treadle._torch.guards import guard_storage
from treadle._torch.interpolate import keeping_interpolation_whole

# Weights that have changed this often become inputs, which is slower, but needs no more compiles.
_MOST_CHANGES = 2


def _warn(reason: object) -> None:
    warnings.warn(f"Treadle leaves a part of the model to PyTorch: {reason}", stacklevel=2)


class _CannotCompileError(Error):
    """Unlike an error in a run, it would be the same in every call."""


@dataclass(frozen=True)
class _Job:
    """A graph of ATen ops to compile."""

    module: GraphModule
    weights: list[int]  # The positions of those among its arguments that it does not change.
    relaid: dict[Node, torch.Tensor]  # Examples for the results whose strides are wrong in the graph.
    options: dict[str, Any]


class _Program:
    """A job, compiled with the arguments at the positions in `fixed` as constants."""

    def __init__(self, job: _Job, arguments: list[Any], fixed: set[int]) -> None:
        module, options = job.module, {"threads": torch.get_num_threads()} | job.options
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._threads = options["threads"] or torch.get_num_threads()
        self._fixed = [(self._placeholders[i].name, i) for i in sorted(fixed)]
        self._views = strided_views_of_arguments(module)
        self._before = Replay(module, self._views)
        self._after = Replay(module, module.graph.output_node().args[0], stops=job.relaid)
        self._computed = [node for node in self._after.sources if node.op != "placeholder"]
        examples = {node: job.relaid.get(node, node.meta["val"]) for node in self._computed}
        self._layouts = {node: Layout(x) for node, x in examples.items() if isinstance(x, torch.Tensor)}
        self._symbols = Symbols(self._placeholders)
        self._foreseen = {
            n: layout for n, layout in self._layouts.items() if self._symbols.determine(layout.expressions)
        }
        self._expressions = set().union(*(layout.expressions for layout in self._foreseen.values()))
        self._fed: list[Node] = []
        self._model = self._compile(module, arguments, fixed, options)
        self._fingerprint = self._hash_weights(arguments)

    def _compile(self, module: GraphModule, arguments: list[Any], fixed: set[int], options: dict[str, Any]) -> Model:
        conversion, values = Conversion(), {}
        # Tensors come first: most numbers among the arguments are their dimensions.
        for i, node in sorted(enumerate(self._placeholders), key=lambda item: not torch.is_tensor(arguments[item[0]])):
            example = node.meta.get("val")
            if i in fixed:
                values[node] = to_constant(arguments[i], node.name)
            elif isinstance(example, torch.SymInt) and conversion.symbol(example) is not None:
                values[node] = conversion.symbol(example)
            elif isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                values[node] = conversion.add_input(node, {})
                self._fed.append(node)
            else:
                values[node] = arguments[i]
        conversion.values |= {view: conversion.add_input(view, {}) for view in self._views}
        self._fed += self._views
        conversion.run(module, [values[node] for node in self._placeholders], given=self._views)
        values = {node: conversion.values[node] for node in self._computed}
        values |= {node: movement.transpose(values[node], layout.order) for node, layout in self._layouts.items()}
        outputs = {f"{node.name}.result": value for node, value in values.items()}
        # A graph needs an output, even if it is run only for its checks.
        return compile_graph(conversion.graph(outputs or {"nothing": 0}), Options(**options))

    def _hash_weights(self, arguments: list[Any]) -> int:
        return weights.fingerprint([(name, arguments[i]) for name, i in self._fixed], self._threads)

    def has_weights_of(self, arguments: list[Any]) -> bool:
        return not self._fixed or self._hash_weights(arguments) == self._fingerprint

    def __call__(self, arguments: list[Any]) -> list[Any]:
        values = dict(zip(self._placeholders, arguments, strict=True))
        values.update(zip(self._views, self._before.run(*map(values.get, self._before.sources)), strict=True))
        sizes = self._symbols.evaluate(self._expressions, arguments)
        out = {}
        for node, layout in self._foreseen.items():
            values[node] = layout.allocate(sizes)
            out[f"{node.name}.result"] = values[node].permute(layout.order)
        results = self._model.run({node.name: values[node] for node in self._fed}, out=out)
        for node in self._computed:
            if node not in self._layouts:
                values[node] = results[f"{node.name}.result"].item()
                continue
            if node not in self._foreseen:
                values[node] = self._layouts[node].copy(torch.as_tensor(results[f"{node.name}.result"]))
            values[node] = values[node].to(node.meta["val"].device)
        return self._after.run(*map(values.get, self._after.sources))


class _LazyProgram:
    """Compiles on its first call, when the weights are there, and again if they change."""

    _boxed_call = True

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._changes = 0
        self._program: _Program | None = None

    def __call__(self, arguments: list[Any]) -> list[Any]:
        program = self._program
        if program and not program.has_weights_of(arguments):
            self._changes += 1
            program = self._program = None
        if program is None:
            program = self._program = self._compile(arguments)
        return program(arguments)

    def _compile(self, arguments: list[Any]) -> _Program:
        nodes = self._job.module.graph.find_nodes(op="placeholder")
        fixed = {i for i in self._job.weights if self._is_fixed(nodes[i], arguments[i])}
        try:
            return _Program(self._job, arguments, fixed)
        except FreedStorageError:
            raise
        except Error as error:
            raise _CannotCompileError(error) from error

    def _is_fixed(self, node: Node, weight: object) -> bool:
        if self._changes >= _MOST_CHANGES or not isinstance(weight, torch.Tensor) or not weight.is_cpu:
            return False
        if not all(isinstance(size, int) for size in node.meta["val"].shape):
            return False
        # Only a constant can be sparse, or be quantized by the `weights` option.
        return (
            weight.layout != torch.strided
            or bool(self._job.options.get("weights"))
            or weights.is_worth_compiling_in(node)
        )


class _WithFallback:
    """Runs the graph that TorchDynamo captured, as it is, whenever Treadle cannot.

    A compiled graph changes its arguments only after the model has run, so nothing is done twice.
    """

    def __init__(self, compiled: Callable[..., Any], module: GraphModule) -> None:
        self._compiled: Callable[..., Any] | None = compiled
        self._module = module
        self._has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        if self._compiled is None:
            return self._module.forward(*arguments)
        try:
            return self._compiled(*arguments)
        except Error as error:
            reason = error
        for node, argument in zip(self._module.graph.find_nodes(op="placeholder"), arguments, strict=True):
            if isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
                stored_bytes(argument, f'"{node.name}"')
        if isinstance(reason, _CannotCompileError):
            self._compiled = None
        # If the arguments are at fault, this raises the exception that eager mode does.
        results = self._module.forward(*arguments)
        if not self._has_warned:
            self._has_warned = True
            _warn(reason)
        return results


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `td.compile`."""
    eager: Callable[..., Any] = module.forward
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs):
        _warn("it computes no gradients, and these are on. For inference, call the model under torch.no_grad()")
        return eager

    written: set[int] = set()

    def compile_forward(graph: GraphModule, _: object) -> _LazyProgram:
        require_supported(graph)
        metadata = torch._guards.TracingContext.get().fw_metadata
        changed = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
        # Arguments that share storage may have been merged into one. Then any of them may be the one that changes.
        written.update(changed if len(metadata.input_info) == len(example_inputs) else range(len(example_inputs)))
        # The new values of the arguments come first.
        results = graph.graph.output_node().args[0][metadata.num_mutated_inp_runtime_indices :][: metadata.num_outputs]
        unchanged = [i for i in metadata.static_input_indices if i not in changed]
        return _LazyProgram(_Job(graph, unchanged, relaid_results(module, results), dict(options or {})))

    try:
        with keeping_interpolation_whole():
            compiled = aot_autograd(fw_compiler=compile_forward, decompositions=decompositions())(
                module, example_inputs
            )
    except RestartAnalysis:
        raise
    except Exception as error:
        _warn(error if isinstance(error, Error) else f"it cannot be traced to ATen ops: {error}")
        return eager
    guard_storage(module, example_inputs, written)
    return _WithFallback(compiled, module)
