"""What is being tuned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle._compile import as_graph, graph_of
from treadle._compiling.graphs import with_target_of
from treadle._compiling.options import Options
from treadle._model import Model, Resources, require_mapping
from treadle._native import native
from treadle._running.arrays import to_host
from treadle._running.devices import is_on_gpu


@dataclass(frozen=True)
class Job:
    """All that a machine needs to time candidates."""

    source: Any  # As `tune` takes it.
    options: Options
    inputs: Mapping[str, object] | None = None
    timeout: float | None = None

    def bench(self) -> native.Bench:
        is_builder = (
            callable(self.source) and not hasattr(self.source, "outputs") and not hasattr(self.source, "state_dict")
        )
        source = as_graph(self.source() if is_builder else self.source)
        graph = graph_of(source, self.options.pins())
        options, _ = with_target_of(source, self.options).for_compiler()
        arrays: list[object] = []
        if self.inputs is not None:
            require_mapping(self.inputs, "the inputs")
            image, functions = graph.compile(options)
            on_host = {name: to_host(x, name) if is_on_gpu(x) else x for name, x in self.inputs.items()}
            _, arrays = Model(image, functions, Resources())._prepare(on_host, 0)
        return native.Bench(graph, options, self.options.resources().threads, arrays, self.timeout)
