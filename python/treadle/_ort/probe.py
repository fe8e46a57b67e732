"""Reading ONNX Runtime's own option objects, which have no getters for most of what they are given.

ONNX Runtime applies them to a model with no nodes, whose inputs and outputs then show the settings. The numbers of
its fields are those of onnx.proto.
"""

from __future__ import annotations

import functools
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from treadle._error import Error
from treadle._ort.protobuf import field
from treadle._ort.replacement import real_onnxruntime

if TYPE_CHECKING:
    import onnxruntime

_FLOAT, _UINT8 = 1, 2
_OWN = "treadle.probe"  # What the probe's own values and its file are called.
_options_lock = threading.Lock()


def is_onnx_runtimes(options: object) -> bool:
    return any(kind.__module__.startswith("onnxruntime.capi.") for kind in type(options).__mro__)


def _value_info(name: str, element_type: int, *dimensions: bytes) -> bytes:
    shape = field(2, b"".join(field(1, dimension) for dimension in dimensions)) if dimensions else b""
    return field(1, name) + field(2, field(1, field(1, element_type) + shape))


def _empty_output(name: str) -> bytes:
    """The fields of a graph for an initializer with no elements, which is also an output."""
    return field(5, field(1, 0) + field(2, _FLOAT) + field(8, name)) + field(12, _value_info(name, _FLOAT))


def _model(graph: bytes) -> bytes:
    return field(1, 8) + field(7, field(2, _OWN) + graph) + field(8, field(2, 13))


def _open(source: str | bytes, options: onnxruntime.SessionOptions | None) -> onnxruntime.InferenceSession:
    real = real_onnxruntime()
    real.disable_telemetry_events()
    return real.InferenceSession(source, options, providers=["CPUExecutionProvider"], enable_fallback=0)


def _open_quietly(path: Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    """Without the settings by which ONNX Runtime would write the probe over the user's files."""
    with _options_lock:
        saved = options.optimized_model_filepath, options.enable_profiling
        options.optimized_model_filepath, options.enable_profiling = "", False
        try:
            return _open(str(path), options)
        finally:
            options.optimized_model_filepath, options.enable_profiling = saved


def read_overrides(
    options: onnxruntime.SessionOptions, initializers: Sequence[str], dimensions: Sequence[tuple[str, str]]
) -> tuple[dict[str, NDArray[np.generic]], dict[str, int]]:
    """The values that `options` has for these initializers, and its sizes for these names and denotations."""
    graph = b"".join(map(_empty_output, initializers))
    for i, (name, denotation) in enumerate(dimensions):
        graph += field(11, _value_info(f"{_OWN}.{i}", _FLOAT, field(2, name) + field(3, denotation), field(1, 0)))
    # If the options hold external files, ONNX Runtime looks for this tensor's among them, and fails.
    external = field(13, field(1, "location") + field(2, _OWN)) + field(14, 1)
    graph += field(5, field(2, _UINT8) + field(8, _OWN) + external) + field(12, _value_info(_OWN, _UINT8))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _OWN).write_bytes(b"\0")
        Path(folder, "probe.onnx").write_bytes(_model(graph))
        try:
            session = _open_quietly(Path(folder, "probe.onnx"), options)
            sizes = {value.name: value.shape[0] for value in session.get_inputs()}
            feeds = {name: np.empty((n if isinstance(n, int) else 0, 0), np.float32) for name, n in sizes.items()}
            values = session.run([*initializers, _OWN], feeds)
        except Exception as error:
            raise Error(
                "ONNX Runtime's SessionOptions hold a setting that cannot be read back, such as external initializers; "
                f"give the settings to a td.SessionOptions instead ({error})"
            ) from error
    return (
        {name: value for name, value in zip(initializers, values, strict=False) if value.shape != (0,)},
        {name: size for (name, _), size in zip(dimensions, sizes.values(), strict=True) if isinstance(size, int)},
    )


@functools.cache
def _session_without_inputs() -> onnxruntime.InferenceSession:
    return _open(_model(_empty_output(_OWN)), None)


def refuse_adapters(options: onnxruntime.RunOptions) -> None:
    """An active LoRA adapter feeds its parameters as inputs, which the probe does not have."""
    try:
        _session_without_inputs().run(None, {}, options)
    except Exception as error:
        if not options.terminate:
            raise Error(
                f"add_active_adapter is not supported; feed the adapter's parameters as inputs ({error})"
            ) from error
