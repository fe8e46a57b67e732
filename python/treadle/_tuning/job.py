"""What is being tuned."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle._compile import graph_of
from treadle._compiling.options import Options
from treadle._model import Model, Resources
from treadle._native import native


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
        graph = graph_of(self.source() if is_builder else self.source, self.options.pins())
        options, _ = self.options.for_compiler()
        arrays: list[object] = []
        if self.inputs is not None:
            image, functions = graph.compile(options)
            _, arrays = Model(image, functions, Resources())._prepare(self.inputs, 0)
        return native.Bench(graph, options, self.options.resources().threads, arrays, self.timeout)
