"""Running a model beside ONNX Runtime, for `td.compare`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle._compiling.options import Options
from treadle._error import Error
from treadle._onnx.source import OnnxModel
from treadle._onnx.variants import Variants
from treadle._ort.replacement import real_onnxruntime
from treadle._running.arrays import torch_to_numpy
from treadle._running.devices import is_torch

if TYPE_CHECKING:
    import onnx


def beside_onnx_runtime(
    source: OnnxModel, inputs: Mapping[str, Any] | Sequence[object], options: Options
) -> list[tuple[str, str, str, object, object]]:
    """For each tensor that a node makes: the node's name and op, the tensor's name, and both results."""
    try:
        import onnx

        onnxruntime = real_onnxruntime()
    except ImportError as error:
        raise Error(f"comparing an ONNX model needs the packages onnx and onnxruntime: {error}") from None
    plain = Variants(source, options).first()
    feeds = inputs if isinstance(inputs, Mapping) else dict(zip(plain._names, inputs, strict=False))
    finals = plain.run(feeds)
    if isinstance(source, str | os.PathLike):
        model = onnx.load(source)
    else:
        model = onnx.load_from_string(
            source.SerializeToString() if isinstance(source, onnx.ModelProto) else bytes(source)
        )
    read = {name for node in model.graph.node for name in node.input} | finals.keys()
    tensors = [(node, name) for node in _in_order(model.graph.node) for name in node.output if name and name in read]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for _, name in tensors if name not in finals)
    ours = Variants(model, options).first().run(feeds)
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
        arrays = {name: torch_to_numpy(x) if is_torch(x) else x for name, x in feeds.items()}
        theirs = dict(zip((output.name for output in model.graph.output), session.run(None, arrays), strict=True))
    except Exception as error:
        raise Error(f"ONNX Runtime cannot run the model: {error}") from error
    # Showing every tensor prevents some fusion, so the outputs of the model as it is are checked too.
    return [
        (node.name or node.output[0], node.op_type, name, results[name], theirs[name])
        for results in (ours, finals)
        for node, name in tensors
        if name in results
    ]


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Each after those that it reads from. The model has compiled, so there is no cycle."""
    waiting, ordered = list(nodes), []
    unmade = {name for node in nodes for name in node.output if name}
    while waiting:
        later = []
        for node in waiting:
            if unmade.isdisjoint(node.input):
                ordered.append(node)
                unmade.difference_update(node.output)
            else:
                later.append(node)
        waiting = later
    return ordered
