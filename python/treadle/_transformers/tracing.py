"""From a function of a transformers model to a compiled one, by way of the disk cache."""

from __future__ import annotations

import contextlib
import copy
import inspect
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import sympy
import torch
from torch.fx.experimental import proxy_tensor

from treadle._compiling.graphs import compile_graph
from treadle._compiling.options import Options
from treadle._error import Error
from treadle._model import Model
from treadle._native import native
from treadle._torch import exported
from treadle._transformers.attention import plain_attention
from treadle._transformers.identity import identity_of

Tensors = dict[str, torch.Tensor]
_TRACING = threading.Lock()  # A trace changes settings of the whole process.


@dataclass
class Function:
    """What to trace. `run` takes and gives tensors by name."""

    run: Callable[[Tensors], Tensors]
    examples: Tensors
    dynamic: dict[str, dict[int, Any]]  # As `dynamic_shapes`.
    # An input that only goes through ops on single rows, which hold for any length. Its axis 1 may be 0 or 1 long.
    rows: str | None = None
    state: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)  # `run` may add to it.


def copy_of(model: Any, convert: Callable[[torch.Tensor], torch.Tensor] = lambda weight: weight) -> Any:
    """A model for inference, which has modules and a configuration of its own, but shares the weights' memory."""
    memo: dict[int, Any] = {id(x): convert(x.detach()) for x in model.buffers()}
    memo |= {id(x): torch.nn.Parameter(convert(x.detach()), requires_grad=False) for x in model.parameters()}
    return copy.deepcopy(model, memo).eval()


def widened(x: torch.Tensor) -> torch.Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def _module_of(model: Any, function: Function) -> torch.nn.Module:
    def forward(**inputs: torch.Tensor) -> Tensors:
        return function.run(inputs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in function.examples]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    module = torch.nn.Module()
    module.model, module.forward = model, forward
    return module


def _nothing(*_: object, **__: object) -> None:
    return None


@contextlib.contextmanager
def _without_annotations() -> Iterator[None]:
    """A part of a trace's time goes into notes on its nodes that nothing here reads."""
    with (
        mock.patch.object(torch.fx.config, "do_not_emit_stack_traces", True),
        mock.patch.object(proxy_tensor, "_extract_tensor_metadata", _nothing),
    ):
        yield


def _for_any_length(trace: exported.Trace, name: str) -> exported.Trace:
    """A reshape with a size of -1 assumes that its tensor is not empty, though Treadle's needs no such thing."""
    example = next(node.meta["val"] for _, node in exported.placeholders(trace.program) if node.name == name)
    batch, length = (size.node.expr for size in example.shape[:2])
    guards = [
        sympy.Or(guard, length <= 1) if guard.has(length) and guard.free_symbols <= {batch, length} else guard
        for guard in trace.guards
    ]
    return replace(trace, guards=guards)


def compile_function(model: Any, options: Options, form: object, make: Callable[[Any], Function]) -> Model:
    """`make` gets a copy of the model in float32. `form` tells its function from the others of the same model."""
    for_compiler, has_user_code = options.for_compiler()
    source = None if has_user_code else identity_of(model, options.threads or torch.get_num_threads())
    key = native.cache_key(for_compiler, repr((source, form, options.pins()))) if source else ""
    if key and (image := native.find_in_cache(key)):
        return Model(image, [], options.resources())

    own = copy_of(model, widened)
    try:
        with _TRACING, torch.no_grad(), plain_attention(), _without_annotations():
            function = make(own)
            trace = exported.export(_module_of(own, function), (), function.examples, function.dynamic, by_node=True)
    except Error as error:
        raise Error(f"{type(model).__name__}: {error}") from error
    if function.rows:
        trace = _for_any_length(trace, function.rows)
    conversion, _, results = exported.convert(trace, exported.names_of_symbols(trace.program))
    graph = exported.graph_with_state(trace, conversion, list(trace.program.call_spec.out_spec.context), results)
    graph._graph.metadata = function.metadata
    del own, trace, conversion, results
    padding = options.padding if not function.state and options.padding in function.examples else None
    compiled = compile_graph(graph, replace(options, state=function.state, padding=padding))
    if key:
        native.store_in_cache(key, compiled._image)
    return compiled
