"""A graph of ATen ops as compiled parts, with PyTorch between them."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from treadle import _runtime
from treadle._compiling.options import Options
from treadle._error import Error
from treadle._running.arrays import FreedStorageError, stored_bytes
from treadle._torch import reports, weights
from treadle._torch.convert import to_constant
from treadle._torch.partition import Part, has_effects, is_operation, partition
from treadle._torch.parts import CompiledPart, ConvertedPart
from treadle._torch.refusals import op_of, unsupported_nodes

# Weights that have changed this often become inputs, which is slower, but needs no more compiles.
_MOST_CHANGES = 2
# The higher-order ops that only call their subgraphs on plain tensors, so that those can be compiled by themselves.
_CONTROL_FLOW = ("cond", "while_loop", "map_impl", "scan", "invoke_subgraph")


class LeftToEagerError(Error):
    """The call has had no effect so far, and the graph as TorchDynamo captured it should take over."""


@dataclass(frozen=True)
class Job:
    """A graph of ATen ops to compile."""

    module: GraphModule
    options: Options
    weights: Collection[int] = ()  # The positions of those among its arguments that it does not change.
    # Examples for the results whose strides are wrong in the graph.
    relaid: Mapping[Node, torch.Tensor] = field(default_factory=dict)


def require_storages(placeholders: Sequence[Node], arguments: Sequence[Any]) -> None:
    """Before PyTorch's own kernels get the arguments of a call that has failed."""
    for node, argument in zip(placeholders, arguments, strict=True):
        if isinstance(argument, torch.Tensor) and argument.layout == torch.strided:
            stored_bytes(argument, f'"{node.name}"')


def _left(node: Node, reason: str) -> reports.LeftOp:
    op = op_of(node)
    name = str(op) if isinstance(op, torch._ops.OperatorBase) else getattr(op, "__name__", str(op))
    return reports.LeftOp(name, reason, reports.place_in_trace(node.stack_trace))


class _PartWithFallback:
    """Runs a part in PyTorch if the compiler refuses it, or if its compiled code refuses a call."""

    def __init__(self, converted: ConvertedPart, relaid: Mapping[Node, torch.Tensor], options: Options) -> None:
        self._module, self._placeholders = converted.part.module, converted.placeholders
        self._operations = [node for node in self._module.graph.nodes if is_operation(node.target)]
        self._compiled: CompiledPart | None = None
        self._reason = ""
        try:
            self._compiled = CompiledPart(converted, relaid, options)
        except Error as error:
            self._reason = str(error)

    def __call__(self, arguments: list[Any]) -> Any:
        reason = self._reason
        if self._compiled:
            try:
                results = self._compiled(arguments)
            except Error as error:
                reason = str(error)
            else:
                reports.note_compiled(self, len(self._operations))
                return results
        require_storages(self._placeholders, arguments)
        results = self._module.forward(*arguments)
        left = [_left(node, reason) for node in self._operations]
        reports.note_left(left)
        reports.warn_of_ops(left)
        return results


class _Program:
    """A job, compiled for the weights of one call."""

    def __init__(self, job: Job, arguments: Sequence[Any], fixes_weights: bool) -> None:
        self._job, self._fixes_weights = job, fixes_weights
        self._positions = {node: i for i, node in enumerate(job.module.graph.find_nodes(op="placeholder"))}
        self._threads = job.options.threads or torch.get_num_threads()

        # Each round leaves more to PyTorch, as a new cut may put a value at an edge that cannot cross it.
        left, converted_weights = unsupported_nodes(job.module), dict[int, Any]()
        while True:
            cut = partition(job.module, left, job.relaid, self._bodies(left))
            constants = [self._constants(part, arguments, converted_weights) for part in cut.parts]
            converted = [ConvertedPart(*pair) for pair in zip(cut.parts, constants, strict=True)]
            if not (refusals := {node: why for part in converted for node, why in part.refusals.items()}):
                break
            left |= refusals

        self._outer = cut.outer
        self._parts = [_PartWithFallback(part, job.relaid, job.options) for part in converted]
        self._has_effects = any(map(has_effects, left))
        self.left = [_left(node, left[node]) for node in job.module.graph.nodes if node in left and _is_told(node)]
        fixed = {part.originals[node] for part, own in zip(cut.parts, constants, strict=True) for node in own}
        self._fixed = [(node.name, i) for node, i in self._positions.items() if node in fixed and i in job.weights]
        self._fingerprint = self._hash_weights(arguments)

    def _bodies(self, left: Collection[Node]) -> dict[Node, object]:
        """PyTorch runs a branch or a loop that has an op which Treadle lacks, but the rest of its body is compiled."""
        return {
            operand: _Body(Job(body, self._job.options))
            for node in left
            if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _CONTROL_FLOW
            for operand in node.all_input_nodes
            if operand.op == "get_attr" and isinstance(body := getattr(self._job.module, operand.target), GraphModule)
        }

    def _constants(self, part: Part, arguments: Sequence[Any], converted: dict[int, Any]) -> dict[Node, Any]:
        """The values of the placeholders that are compiled in. `converted` keeps them, so each is copied once."""
        constants = {}
        for node in part.module.graph.find_nodes(op="placeholder"):
            if (i := self._positions.get(part.originals[node])) is None:
                continue
            if "val" not in node.meta:
                constants[node] = arguments[i]
            elif i in self._job.weights and self._is_fixed(node, arguments[i]):
                if i not in converted:
                    converted[i] = _try_constant(arguments[i], node.name)
                if converted[i] is not None:
                    constants[node] = converted[i]
        return constants

    def _is_fixed(self, node: Node, weight: object) -> bool:
        if not self._fixes_weights or not isinstance(weight, torch.Tensor) or not weight.is_cpu:
            return False
        if not all(isinstance(size, int) for size in node.meta["val"].shape):
            return False
        # Only a constant can be sparse, or be quantized by the `weights` option.
        return weight.layout != torch.strided or bool(self._job.options.weights) or weights.is_worth_compiling_in(node)

    def _hash_weights(self, arguments: Sequence[Any]) -> int:
        return weights.fingerprint([(name, arguments[i]) for name, i in self._fixed], self._threads)

    def has_weights_of(self, arguments: Sequence[Any]) -> bool:
        return not self._fixed or self._hash_weights(arguments) == self._fingerprint

    def __call__(self, arguments: Sequence[Any]) -> Any:
        try:
            results = self._outer(self._parts, *arguments)
        except (FreedStorageError, Warning):
            raise
        except Exception as error:
            if self._has_effects:
                raise
            raise LeftToEagerError(f"its decomposition failed with {type(error).__name__}: {error}") from error
        reports.note_left(self.left)
        return results


def _is_told(node: Node) -> bool:
    """Not a constant, nor the check that follows a factorization. A view that is refused may be why a graph is cut."""
    return node.op != "get_attr" and op_of(node) is not torch.ops.aten._linalg_check_errors.default


def _try_constant(weight: torch.Tensor, name: str) -> Any:
    """None for a weight that cannot be one."""
    if weight.layout == torch.strided:
        stored_bytes(weight, f'"{name}"')
    with contextlib.suppress(Error, TypeError, RuntimeError, BufferError):
        return to_constant(weight, name)
    return None


class LazyProgram:
    """Compiles on its first call, when the weights are there, and again if they change."""

    _boxed_call = True

    def __init__(self, job: Job) -> None:
        self._job = job
        self._changes = 0
        self._program: _Program | None = None
        self._failure: str | None = None

    def __call__(self, arguments: Sequence[Any]) -> Any:
        program = self._program
        if program and not program.has_weights_of(arguments):
            self._changes += 1
            program = self._program = None
        if program is None:
            program = self._program = self._compile(arguments)
            # The compile's copies of the weights are gone, but the C library would keep the pages of the smaller ones.
            _runtime.release_free_memory()
            reports.warn_of_ops(program.left)
        return program(arguments)

    def _compile(self, arguments: Sequence[Any]) -> _Program:
        if self._failure is None:
            try:
                return _Program(self._job, arguments, self._changes < _MOST_CHANGES)
            except FreedStorageError:
                raise
            except Exception as error:
                self._failure = f"compiling it failed with {type(error).__name__}: {error}"
        raise LeftToEagerError(self._failure)


class _Body:
    """A subgraph of a branch or a loop, as a function for PyTorch to call."""

    def __init__(self, job: Job) -> None:
        self._module, self._program = job.module, LazyProgram(job)

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._program(arguments)
        except LeftToEagerError:
            return self._module.forward(*arguments)
