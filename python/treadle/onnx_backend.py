"""Treadle as an ONNX backend: the interface of `onnx.backend.base.Backend`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.backend.base import BackendRep, namedtupledict

import onnx
from treadle._compile import compile
from treadle._error import Error
from treadle._model import Model

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(self, inputs: Any, **kwargs: object) -> tuple[Any, ...]:
        """Takes one array, a list of them, or a dict."""
        names = [info.name for info in self._model.inputs]
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(names):
                raise Error(f"the model takes {len(names)} input(s), but got {len(given)}")
            inputs = dict(zip(names, given, strict=True))
        results = self._model.run(inputs)
        return namedtupledict("Outputs", list(results))(*results.values())


def supports_device(device: str) -> bool:
    """Whether `device` is "CPU", with or without a number after a colon."""
    return device.split(":")[0] == "CPU"


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **kwargs: object) -> bool:
    """Only the device counts. For a model that is not supported, `prepare` says why."""
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Compiles a model, and returns an object whose `run(inputs)` calls it. `options` are those of `td.compile`."""
    if not supports_device(device):
        raise Error(f'the only device is "CPU", not "{device}"')
    return _Prepared(compile(model, **options))


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Compiles a model as `prepare` does, runs it once, and returns its outputs."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
) -> tuple[Any, ...]:
    """Runs one node on arrays, and returns its outputs. The default opset is the newest that `onnx` knows."""
    helper = onnx.helper
    given = inputs.items() if isinstance(inputs, Mapping) else zip(filter(None, node.input), inputs, strict=True)
    feeds = {name: np.asarray(value) for name, value in given}
    graph = helper.make_graph(
        [node],
        node.op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
            for name, a in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device)
