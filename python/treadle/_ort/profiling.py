"""The file that `enable_profiling` asks for: Chrome's trace events, as ONNX Runtime writes them."""

import json
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle._error import Error
from treadle._model import Model
from treadle._ort.environment import CPU_PROVIDER

_MOST_EVENTS = 1_000_000


class Profiler:
    """Times each call as a whole. Kernels are timed once, at the end, on the inputs of the last call."""

    def __init__(self, prefix: str) -> None:
        self.start_ns, self._origin = time.time_ns(), time.perf_counter()
        milliseconds = self.start_ns // 1_000_000 % 1000
        self._path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{milliseconds:03}.json"
        self._events: list[dict[str, Any]] = []
        self._last_inputs: Mapping[str, Any] | None = None

    def _add(self, category: str, name: str, start: float, seconds: float, **args: object) -> None:
        times = {"ts": round((start - self._origin) * 1e6), "dur": round(seconds * 1e6)}
        place = {"pid": os.getpid(), "tid": threading.get_native_id()}
        self._events.append({"cat": category, "name": name, "ph": "X", **times, **place, "args": args})

    def end_initialization(self) -> None:
        self._add("Session", "session_initialization", self._origin, time.perf_counter() - self._origin)

    def begin_call(self, inputs: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
        """The inputs are copied, since the caller may free or overwrite memory that it has bound."""
        return {name: x.copy() if isinstance(x, np.ndarray) else x for name, x in inputs.items()}, time.perf_counter()

    def end_call(self, begun: tuple[dict[str, Any], float]) -> None:
        self._last_inputs, start = begun
        if len(self._events) < _MOST_EVENTS:
            self._add("Session", "model_run", start, time.perf_counter() - start)

    def write(self, model: Model) -> str:
        start = time.perf_counter()
        for row in [] if self._last_inputs is None else model.profile(self._last_inputs, runs=1):
            details = {"op_name": row.kernel, "nodes": row.nodes, "provider": CPU_PROVIDER}
            self._add("Node", f"{row.kernel}_kernel_time", start, row.seconds, **details)
            start += row.seconds
        try:
            with open(self._path, "w") as file:
                json.dump(self._events, file)
        except OSError as error:
            raise Error(f"cannot write the profile {self._path}: {error.strerror}") from None
        return self._path
