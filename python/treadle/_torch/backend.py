"""`torch.compile(module, backend="treadle")`"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd

from treadle._compile import compile
from treadle._error import Error
from treadle._expr import Expr
from treadle._tensor import Tensor
from treadle._torch.convert import Conversion, decompositions, require_supported, to_constant
from treadle._torch.weights import Watch

# Weights that have changed this often become inputs, which is slower, but needs no more compiles.
_MOST_CHANGES = 2


def _warn(reason: object) -> None:
    warnings.warn(f"Treadle leaves a part of the model to PyTorch: {reason}", stacklevel=2)


def _like(result: Any, example: Any) -> Any:
    """PyTorch's code after the graph may rely on the order of a result's axes in memory."""
    if not isinstance(example, torch.Tensor):
        return result.item()
    if not torch.is_tensor(result) and example.dtype == torch.bfloat16:
        result = torch.from_numpy(result.view("int16")).view(torch.bfloat16)
    result = torch.as_tensor(result)
    order = list(example.dim_order()) if result.ndim > 1 else []
    return (
        result
        if order == sorted(order)
        else torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)
    )


class _Compiled:
    """Compiles on its first call, when the weights are there, and again if they change."""

    _boxed_call = True

    def __init__(self, module: Any, weights: list[int], options: dict[str, Any]) -> None:
        self._module, self._weights, self._options = module, weights, options
        self._changes = 0
        self._call: Callable[[list[Any]], Any] | None = None
        self._watches: dict[int, Watch] = {}

    def __call__(self, arguments: list[Any]) -> Any:
        if not all(watch.holds(arguments[i]) for i, watch in self._watches.items()):
            self._changes += 1
            self._call = None
        if self._call is None:
            self._watches = {}
            try:
                self._call = self._compile(arguments)
            except Error as error:
                _warn(error)
                self._call = lambda arguments: self._module(*arguments)
        return self._call(arguments)

    def _compile(self, arguments: list[Any]) -> Callable[[list[Any]], Any]:
        require_supported(self._module)
        nodes = self._module.graph.find_nodes(op="placeholder")
        fixed = {i for i in self._weights if self._changes < _MOST_CHANGES and isinstance(arguments[i], torch.Tensor)}
        conversion, values, fed = Conversion(), {}, {}
        # Tensors come first: most numbers among the arguments are their dimensions.
        for i, node in sorted(enumerate(nodes), key=lambda item: not isinstance(arguments[item[0]], torch.Tensor)):
            example = node.meta.get("val")
            if i in fixed:
                values[i] = to_constant(arguments[i], node.name)
            elif isinstance(example, torch.SymInt) and conversion.symbol(example) is not None:
                values[i] = conversion.symbol(example)
            elif isinstance(example, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
                values[i], fed[node.name] = conversion.add_input(node.name, example, {}), i
            else:
                values[i] = arguments[i]
        results = conversion.run(self._module, [values[i] for i in range(len(nodes))])
        outputs = {f"output_{i}": x for i, x in enumerate(results) if isinstance(x, Tensor | Expr)}
        model = (
            compile(conversion.graph(outputs), **{"threads": torch.get_num_threads()} | self._options)
            if outputs
            else None
        )
        examples = [getattr(node, "meta", {}).get("val") for node in self._module.graph.output_node().args[0]]
        constants = [None if f"output_{i}" in outputs else x for i, x in enumerate(results)]
        self._watches = {i: Watch(arguments[i]) for i in fixed}

        def call(arguments: list[Any]) -> list[Any]:
            made = model.run({name: arguments[i] for name, i in fed.items()}) if model else {}
            return [
                _like(made[f"output_{i}"], examples[i]) if f"output_{i}" in made else x for i, x in enumerate(constants)
            ]

        return call


def backend(
    module: Any, example_inputs: list[Any], options: dict[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` are those of `td.compile`."""
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in example_inputs):
        _warn("it computes no gradients, and these are on. For inference, call the model under torch.no_grad()")
        return module.forward

    def compile_graph(graph: Any, _: Any) -> _Compiled:
        metadata = torch._guards.TracingContext.get().fw_metadata
        changed = {i for i, info in enumerate(metadata.input_info) if info.mutates_data}
        return _Compiled(graph, [i for i in metadata.static_input_indices if i not in changed], dict(options or {}))

    return aot_autograd(fw_compiler=compile_graph, decompositions=decompositions())(module, example_inputs)
