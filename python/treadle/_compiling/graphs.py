"""Compiling a `Graph`."""

from __future__ import annotations

from treadle._compiling.options import Options
from treadle._graphs.graph import Graph
from treadle._model import Model
from treadle._native import native


def compile_graph(graph: Graph, options: Options) -> Model:
    pins, resources = native.Pins(*options.pins()), options.resources()
    image, functions = graph._graph.pin(pins).compile(options.for_compiler()[0])
    if graph._sources:
        image.add_sources(graph._sources)
    model = Model(image, functions, resources)
    model._structure = graph._structure
    return model
