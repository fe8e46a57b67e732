"""`torch.compile(module, backend="treadle")`"""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, NoReturn

import torch
import torch._inductor.config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from treadle._compiling.options import Options
from treadle._error import Error, quoted
from treadle._torch import encoder_layers, reports
from treadle._torch.boundary import relaid_results
from treadle._torch.convert import decompositions
from treadle._torch.guards import guard_storage
from treadle._torch.interpolate import keeping_interpolation_whole
from treadle._torch.program import Job, LazyProgram, LeftToEagerError, require_storages

_GRADIENTS = "it computes no gradients, and these are on. For inference, call the model under torch.no_grad()"


def _in_pytorch(module: GraphModule, reason: str) -> Callable[..., Any]:
    """The graph that TorchDynamo captured, as it is."""

    def run(*arguments: Any) -> Any:
        with reports.in_eager_mode(reason):
            results = module.forward(*arguments)
        reports.warn_of_graph(reason)
        return results

    return run


def _with_fallback(compiled: Callable[..., Any], module: GraphModule) -> Callable[..., Any]:
    """A compiled graph changes its arguments only after its program has run, so the fallback does nothing twice."""

    def run(*arguments: Any) -> Any:
        try:
            with reports.noting_its_own_ops():
                return compiled(*arguments)
        except LeftToEagerError as error:
            reason = str(error)
        require_storages(module.graph.find_nodes(op="placeholder"), arguments)
        # If the arguments are at fault, this raises the exception that eager mode does.
        return _in_pytorch(module, reason)(*arguments)

    return run


def _refuse_gradients(*_: object) -> NoReturn:
    raise Error(_GRADIENTS)


def _options_of(given: dict[str, Any]) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        raise Error(f"the back end has no option {quoted(unknown)}; its options are {quoted(known)}")
    return Options(**{"threads": torch.get_num_threads()} | given)


def backend(
    module: GraphModule, example_inputs: Sequence[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """`options` are those of `td.compile`."""
    checked = _options_of(options or {})
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs):
        return _in_pytorch(module, _GRADIENTS)
    # With nothing to compile, a decomposed graph would only be slower.
    devices = sorted({x.device.type for x in example_inputs if isinstance(x, torch.Tensor) and x.ndim})
    if devices and not {"cpu", "cuda"}.intersection(devices):
        return _in_pytorch(module, f"it takes tensors on the CPU or on CUDA, and these are on {' and '.join(devices)}")

    written: set[int] = set()

    def compile_forward(graph: GraphModule, _: object) -> LazyProgram:
        metadata = torch._guards.TracingContext.get().fw_metadata
        changed = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
        # Arguments that share storage may have been merged into one. Then any of them may be the one that changes.
        written.update(changed if len(metadata.input_info) == len(example_inputs) else range(len(example_inputs)))
        # Tokens, which order side effects, come first on both sides. The new values of the arguments follow them.
        tokens = len(metadata.tokens)
        first = tokens + metadata.num_mutated_inp_runtime_indices
        results = graph.graph.output_node().args[0][first:][: metadata.num_outputs]
        unchanged = {i for i in metadata.static_input_indices if i - tokens not in changed}
        return LazyProgram(Job(graph, checked, unchanged, relaid_results(module, results)))

    try:
        # Without `fallback_random`, a random op whose result is unused is dropped, and later ones draw other numbers.
        with keeping_interpolation_whole(), torch._inductor.config.patch(fallback_random=True):
            compiled = aot_autograd(
                inference_compiler=compile_forward, fw_compiler=_refuse_gradients, decompositions=decompositions()
            )(module, example_inputs)
    except RestartAnalysis:
        raise
    except Exception as error:
        return _in_pytorch(
            module, str(error) if isinstance(error, Error) else f"it cannot be traced to ATen ops: {error}"
        )
    guard_storage(module, example_inputs, written)
    return _with_fallback(compiled, module)


encoder_layers.keep_masks_from_breaking_the_graph()
# `torch.compiler.reset()` calls this.
vars(backend)["reset"] = reports.forget_warnings
