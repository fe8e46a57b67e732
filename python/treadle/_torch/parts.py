"""Converting, compiling and running one part of a graph under `torch.compile`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from treadle._compiling.graphs import compile_graph
from treadle._compiling.options import Options
from treadle._ops import movement
from treadle._torch.boundary import Layout, Symbols, as_pairs
from treadle._torch.complex_numbers import Complex
from treadle._torch.partition import Part
from treadle._torch.refusals import TrialConversion


def _result_name(node: Node) -> str:
    return f"{node.name}.result"


def _transposed(x: Any, order: list[int]) -> Any:
    return x.map(lambda part: _transposed(part, order)) if isinstance(x, Complex) else movement.transpose(x, order)


class ConvertedPart:
    """A part as Treadle's tensors, unless it has `refusals`."""

    def __init__(self, part: Part, constants: Mapping[Node, Any]) -> None:
        """`constants` has the values of the placeholders that are not inputs."""
        self.part = part
        self.placeholders = part.module.graph.find_nodes(op="placeholder")
        self.results: list[Node] = list(part.module.graph.output_node().args[0])
        self.fed: list[Node] = []
        self.conversion = conversion = TrialConversion(part.module)
        conversion.try_constants()
        for node in self.results:
            example = node.meta["val"]
            if isinstance(example, torch.Tensor) and example.layout != torch.strided:
                conversion.refuse(node, f"Treadle cannot give a {example.layout} result to PyTorch")
        if not conversion.refusals:
            self._convert(constants)
        # Of the whole graph's nodes.
        self.refusals = {part.originals[node]: reason for node, reason in conversion.refusals.items()}

    def _convert(self, constants: Mapping[Node, Any]) -> None:
        conversion, values = self.conversion, dict(constants)
        inputs = [node for node in self.placeholders if node not in constants]
        # Tensors come first: most numbers among the arguments are their dimensions.
        for node in sorted(inputs, key=lambda node: not torch.is_tensor(node.meta.get("val"))):
            example = node.meta.get("val")
            if isinstance(example, torch.SymInt) and conversion.symbol(example) is not None:
                values[node] = conversion.symbol(example)
            else:
                values[node] = conversion.try_input(node)
                self.fed += [] if isinstance(example, int | float) else [node]
        conversion.run(self.part.module, [values[node] for node in self.placeholders])


class CompiledPart:
    """Takes the values of a part's placeholders, and gives its results with the strides of eager mode."""

    def __init__(self, converted: ConvertedPart, relaid: Mapping[Node, torch.Tensor], options: Options) -> None:
        self._results = converted.results
        self._fed = [(node.name, converted.placeholders.index(node)) for node in converted.fed]
        examples = {node: relaid.get(converted.part.originals[node], node.meta["val"]) for node in self._results}
        self._layouts = {node: Layout(x) for node, x in examples.items() if isinstance(x, torch.Tensor)}
        self._symbols = Symbols(converted.placeholders)
        self._foreseen = {
            node: layout for node, layout in self._layouts.items() if self._symbols.determine(layout.expressions)
        }
        self._expressions = set().union(*(layout.expressions for layout in self._foreseen.values()))

        values = {node: converted.conversion.values[node] for node in self._results}
        values |= {node: _transposed(values[node], layout.order) for node, layout in self._layouts.items()}
        outputs = {_result_name(node): value for node, value in values.items()}
        # A graph needs an output, even if it is run only for its checks.
        self._model = compile_graph(converted.conversion.graph(outputs or {"nothing": 0}), options)

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        sizes = self._symbols.evaluate(self._expressions, arguments)
        values = {node: layout.allocate(sizes) for node, layout in self._foreseen.items()}
        out = {_result_name(node): as_pairs(values[node].permute(self._layouts[node].order)) for node in values}
        results = self._model.run({name: as_pairs(arguments[i]) for name, i in self._fed}, out=out)
        for node in self._results:
            if node not in self._layouts:
                values[node] = results[_result_name(node)].item()
                continue
            if node not in self._foreseen:
                values[node] = self._layouts[node].copy(torch.as_tensor(results[_result_name(node)]))
            values[node] = values[node].to(node.meta["val"].device)
        return [values[node] for node in self._results]
