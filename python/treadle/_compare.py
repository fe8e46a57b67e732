"""Running a model beside its source framework, to find where the two part, or beside itself in float32."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from treadle._compile import compile, from_torch
from treadle._compiling.options import Options
from treadle._graphs.graph import Graph
from treadle._onnx.compare import beside_onnx_runtime
from treadle._running.arrays import torch_to_numpy
from treadle._running.devices import is_torch

# A node's name and op, its tensor's name, Treadle's result and the other one.
Row = tuple[str, str, str, Any, Any]


@dataclass(frozen=True)
class Comparison:
    """True if all agrees. Otherwise `node`, `op` and `tensor` say what differs first, and `error` by how much.

    With a `precision` or `weights`, `norm_error`, `cosine` and `speed_up` set the model beside itself without them.
    """

    __module__ = "treadle"
    peer: str
    error: float  # As a share of the tensor's largest magnitude; the greatest of all, if they agree.
    node: str | None = None
    op: str | None = None
    tensor: str | None = None
    norm_error: float | None = None  # Of the worst output, as a share of its Euclidean norm.
    cosine: float | None = None  # The least of any row of an output.
    speed_up: float | None = None

    def __bool__(self) -> bool:
        return self.node is None

    def __str__(self) -> str:
        if self.speed_up is None:
            return self._verdict()
        trade = (
            f"{self.speed_up:.2f} times as fast as float32, with an error of {self.norm_error:.1e} of an output's norm "
            f"and a least cosine of {self.cosine:.5f}"
        )
        return trade if self and self.peer == "float32" else f"{trade}; {self._verdict()}"

    def _verdict(self) -> str:
        if self:
            return f"every tensor agrees with {self.peer}, within {self.error:.1e} of its largest magnitude"
        return (
            f'node "{self.node}" ({self.op}) is the first that differs from {self.peer}: '
            f'"{self.tensor}" is off by {self.error:.1e} of its largest magnitude'
        )


def _as_float64(x: Any) -> Any:
    return np.asarray(torch_to_numpy(x) if is_torch(x) else x).astype("f8")


def _error(actual: object, expected: object) -> float:
    """Infinite if the shapes differ, or what is not finite."""
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return max(map(_error, actual, expected), default=0)
    if actual is None or expected is None or isinstance(expected, list) or isinstance(actual, list):
        return 0 if actual is expected else np.inf
    a, b = _as_float64(actual), _as_float64(expected)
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


def _distance(actual: object, expected: object) -> tuple[float, float]:
    """The error as a share of the norm, and the least cosine along the last axis."""
    if _error(actual, expected) == np.inf:
        return np.inf, -1
    if isinstance(actual, list) and isinstance(expected, list):
        return _worst(map(_distance, actual, expected))
    if expected is None:
        return 0, 1
    a, b = (np.nan_to_num(np.atleast_1d(_as_float64(x)), posinf=0, neginf=0) for x in (actual, expected))
    norms = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
    cosines = (a * b).sum(-1)[norms > 0] / norms[norms > 0]
    return float(np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)), float(cosines.min(initial=1))


def _worst(distances: Iterable[tuple[float, float]]) -> tuple[float, float]:
    errors, cosines = zip((0, 1), *distances, strict=True)
    return max(errors), min(cosines)


def _speed_up(plain: Callable[[], Any], narrow: Callable[[], Any]) -> float:
    """The two take turns for about a second, so that a busy machine slows both alike."""

    def seconds(call: Callable[[], Any]) -> float:
        call()  # It brings its own weights back into the caches.
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    ratios: list[float] = []
    end = time.perf_counter() + 1
    while len(ratios) < 3 or (time.perf_counter() < end and len(ratios) < 1000):
        ratios.append(seconds(plain) / seconds(narrow))
    return statistics.median(ratios)


def _is_pytorch(source: object) -> bool:
    return (callable(source) and not isinstance(source, Graph)) or type(source).__name__ == "ExportedProgram"


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), dict(inputs)) if isinstance(inputs, Mapping) else (tuple(inputs), {})


def _beside_float32(source: Any, inputs: Any, options: dict[str, Any]) -> Comparison:
    args, kwargs = _arguments(inputs)
    if _is_pytorch(source):
        from treadle._torch.compare import as_tensors

        args, kwargs = as_tensors((args, kwargs))
        source = from_torch(source, args, kwargs) if callable(source) else source
    plain = compile(source, **{key: options[key] for key in options.keys() - {"precision", "weights"}})
    narrow = compile(source, **options)
    if plain._structure:
        feeds = plain._structure.inputs(args, kwargs)
    else:
        feeds = kwargs or dict(zip(plain._names, args, strict=False))
    expected, actual = plain.run(feeds), narrow.run(feeds)
    norm_error, cosine = _worst(_distance(actual[name], expected[name]) for name in expected)
    rows = [(name, "output", name, actual[name], expected[name]) for name in expected]
    speed_up = _speed_up(partial(plain.run, feeds), partial(narrow.run, feeds))
    return replace(
        _verdict("float32", rows, sys.float_info.max), norm_error=norm_error, cosine=cosine, speed_up=speed_up
    )


def _beside_peer(source: Any, inputs: Any, tolerance: float, options: Options) -> Comparison:
    # The other framework computes the padded tokens, and so has no zeros for them.
    options = replace(options, padding=None)
    if not _is_pytorch(source):
        return _verdict("ONNX Runtime", beside_onnx_runtime(source, inputs, options), tolerance)
    from treadle._torch.compare import beside_pytorch

    return _verdict("PyTorch", beside_pytorch(source, *_arguments(inputs), options), tolerance)


def compare(source: Any, inputs: Any, *, tolerance: float | None = None, **options: Any) -> Comparison:
    """Runs an ONNX model beside ONNX Runtime, or a PyTorch module or `ExportedProgram` beside PyTorch.

    `inputs` is a dict by name, or a tuple. `options` are those of `compile`. A tensor differs if it is off by more than
    `tolerance` of its largest magnitude, by default 1e-4.

    With a `precision` or `weights`, it reports their error and their speed-up on these inputs, beside the model without
    them. The other framework then runs only if a `tolerance` is given.
    """
    inputs = inputs if isinstance(inputs, Mapping | tuple | list) else (inputs,)
    chosen = Options(**options)
    if chosen.precision == "float32" and chosen.weights is None:
        return _beside_peer(source, inputs, 1e-4 if tolerance is None else tolerance, chosen)
    trade = _beside_float32(source, inputs, options)
    if tolerance is None:
        return trade
    verdict = _beside_peer(source, inputs, tolerance, chosen)
    return replace(verdict, norm_error=trade.norm_error, cosine=trade.cosine, speed_up=trade.speed_up)
