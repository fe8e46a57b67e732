"""Running a model beside its source framework, to find where the two part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from treadle._compiling.options import Options
from treadle._onnx.compare import beside_onnx_runtime
from treadle._running.arrays import torch_to_numpy
from treadle._running.devices import is_torch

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


def _error(actual: object, expected: object) -> float:
    """Infinite if the shapes differ, or what is not finite."""
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(_error, actual, expected), default=0)
    if actual is None or expected is None or isinstance(expected, list) or isinstance(actual, list):
        return 0 if actual is expected else np.inf
    a, b = (np.asarray(torch_to_numpy(x) if is_torch(x) else x).astype("f8") for x in (actual, expected))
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


def compare(source: Any, inputs: Any, *, tolerance: float = 1e-4, **options: Any) -> Comparison:
    """Runs an ONNX model beside ONNX Runtime, or a PyTorch module or `ExportedProgram` beside PyTorch.

    `inputs` is a dict by name, or a tuple. `options` are those of `compile`. A tensor differs if it is off by more than
    `tolerance` of its largest magnitude.
    """
    inputs = inputs if isinstance(inputs, Mapping | tuple | list) else (inputs,)
    if not callable(source) and type(source).__name__ != "ExportedProgram":
        return _verdict("ONNX Runtime", beside_onnx_runtime(source, inputs, Options(**options)), tolerance)
    from treadle._torch.compare import beside_pytorch

    args, kwargs = ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})
    return _verdict("PyTorch", beside_pytorch(source, args, kwargs, Options(**options)), tolerance)
