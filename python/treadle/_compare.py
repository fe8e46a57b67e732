"""Running a model beside its source framework, to find where the two part."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle import _arrays
from treadle._compile import compile
from treadle._error import Error

# A node's name and op, its tensor's name, Treadle's result and the other one.
Row = tuple[str, str, str, Any, Any]


@dataclass(frozen=True)
class Comparison:
    """True if all agrees. Otherwise `node`, `op` and `tensor` say what differs first, and `error` by how much."""

    __module__ = "treadle"
    peer: str
    error: float  # As a share of the tensor's largest magnitude; the greatest of all, if they agree.
    node: str | None = None
    op: str | None = None
    tensor: str | None = None

    def __bool__(self) -> bool:
        return self.node is None

    def __str__(self) -> str:
        if self:
            return f"every tensor agrees with {self.peer}, within {self.error:.1e} of its largest magnitude"
        return (
            f'node "{self.node}" ({self.op}) is the first that differs from {self.peer}: '
            f'"{self.tensor}" is off by {self.error:.1e} of its largest magnitude'
        )


def _error(actual: Any, expected: Any) -> float:
    """Infinite if the shapes differ, or what is not finite."""
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(_error, actual, expected), default=0)
    if actual is None or expected is None or isinstance(expected, list) or isinstance(actual, list):
        return 0 if actual is expected else np.inf
    a, b = (np.asarray(_arrays.from_torch(x) if _arrays.is_torch(x) else x).astype("f8") for x in (actual, expected))
    finite = np.isfinite(b)
    if (
        a.shape != b.shape
        or not np.array_equal(a[~finite], b[~finite], equal_nan=True)
        or not np.isfinite(a[finite]).all()
    ):
        return np.inf
    return float(np.abs(a[finite] - b[finite]).max(initial=0) / (np.abs(b[finite]).max(initial=0) or 1))


def _verdict(peer: str, rows: Iterable[Row], tolerance: float) -> Comparison:
    greatest = 0.0
    for node, op, tensor, actual, expected in rows:
        if (error := _error(actual, expected)) > tolerance:
            return Comparison(peer, error, node, op, tensor)
        greatest = max(greatest, error)
    return Comparison(peer, greatest)


def _beside_onnx_runtime(source: Any, inputs: Any, options: dict[str, Any]) -> list[Row]:
    try:
        import onnxruntime

        import onnx
    except ImportError as error:
        raise Error(f"comparing an ONNX model needs the packages onnx and onnxruntime: {error}") from None
    plain = compile(source, **options)
    feeds = inputs if isinstance(inputs, Mapping) else dict(zip(plain._names, inputs, strict=False))
    finals = plain.run(feeds)
    is_path = isinstance(source, str | os.PathLike)
    model = (
        onnx.load(source) if is_path else onnx.load_from_string(getattr(source, "SerializeToString", lambda: source)())
    )
    read = {name for node in model.graph.node for name in node.input} | finals.keys()
    tensors = [(node, name) for node in _in_order(model.graph.node) for name in node.output if name and name in read]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for _, name in tensors if name not in finals)
    ours = compile(model, **options).run(feeds)
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
        arrays = {name: _arrays.from_torch(x) if _arrays.is_torch(x) else x for name, x in feeds.items()}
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


def _in_order(nodes: Any) -> list[Any]:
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


def compare(source: Any, inputs: Any, *, tolerance: float = 1e-4, **options: Any) -> Comparison:
    """Runs an ONNX model beside ONNX Runtime, or a PyTorch module or `ExportedProgram` beside PyTorch.

    `inputs` is a dict by name, or a tuple. `options` are those of `compile`. A tensor differs if it is off by more than
    `tolerance` of its largest magnitude.
    """
    inputs = inputs if isinstance(inputs, Mapping | tuple | list) else (inputs,)
    if not callable(source) and type(source).__name__ != "ExportedProgram":
        return _verdict("ONNX Runtime", _beside_onnx_runtime(source, inputs, options), tolerance)
    from treadle._torch.compare import beside_pytorch

    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    return _verdict("PyTorch", beside_pytorch(source, args, kwargs, options), tolerance)
