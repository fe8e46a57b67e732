"""Compiling a `Graph`."""

from __future__ import annotations

from dataclasses import replace

from treadle._compiling.options import Options
from treadle._graphs.graph import Graph
from treadle._model import Model
from treadle._native import native


def with_target_of(source: object, options: Options) -> Options:
    is_on_cuda = isinstance(source, Graph) and source._is_on_cuda
    return replace(options, target="cuda") if is_on_cuda and options.target is None else options


def options_for(source: object, options: Options) -> native.Options:
    """With the state and the default target that a PyTorch module's graph brings."""
    for_compiler, _ = with_target_of(source, options).for_compiler()
    for pair in source._state if isinstance(source, Graph) else ():
        for_compiler.add_state(*pair)
    return for_compiler


def compile_graph(graph: Graph, options: Options) -> Model:
    pins, resources = native.Pins(*options.pins()), options.resources()
    image, functions = graph._graph.pin(pins).compile(options_for(graph, options))
    if graph._sources:
        image.add_sources(graph._sources)
    model = Model(image, functions, resources)
    model._structure = graph._structure
    return model
