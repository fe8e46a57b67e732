"""The options of one call of an `InferenceSession`: Treadle's, or ONNX Runtime's own."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from treadle import _runtime
from treadle._ort import errors
from treadle._ort.session_options import ConfigEntries

_POLL_SECONDS = 0.02


class RunOptions:
    """ONNX Runtime's settings for a call. Only `terminate` has an effect."""

    __module__ = "treadle"
    log_severity_level = -1
    log_verbosity_level = 0
    logid = ""
    only_execute_path_to_fetches = False

    def __init__(self) -> None:
        self._cancellation = _runtime.Cancellation()
        self._entries = ConfigEntries()

    @property
    def terminate(self) -> bool:
        """While it is set, which any thread may do, the calls that have these options end with an error."""
        return bool(self._cancellation.is_set)

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self._cancellation.is_set = bool(value)

    def add_run_config_entry(self, key: str, value: str) -> None:
        """No entry changes results, so all are ignored."""
        self._entries.add(key, value)

    def get_run_config_entry(self, key: str) -> str:
        """The value that `add_run_config_entry` gave this key."""
        return self._entries.get(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        """Raises an error, as adapters are not supported. Feed the adapter's parameters as inputs."""
        raise errors.NotImplemented("add_active_adapter is not supported; feed the adapter's parameters as inputs")


class _Watcher:
    """ONNX Runtime's options tell nobody when they change, so one thread looks at them while any call runs."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[_runtime.Cancellation, RunOptions] = {}
        self._is_running = False

    @contextlib.contextmanager
    def watching(self, options: RunOptions) -> Iterator[_runtime.Cancellation]:
        """Gives a cancellation that is set soon after `options.terminate` is."""
        cancellation = _runtime.Cancellation()
        try:
            with self._lock:
                self._calls[cancellation] = options
                if not self._is_running:
                    threading.Thread(target=self._poll, name="treadle-terminate", daemon=True).start()
                    self._is_running = True
            yield cancellation
        finally:
            with self._lock:
                self._calls.pop(cancellation, None)

    def _poll(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                for cancellation, options in self._calls.items():
                    if options.terminate:
                        cancellation.is_set = True
                if not self._calls:
                    self._is_running = False
                    return


_watcher = _Watcher()
os.register_at_fork(after_in_child=_watcher.reset)


def watching(options: RunOptions) -> contextlib.AbstractContextManager[_runtime.Cancellation]:
    """Gives the cancellation that `options.terminate` sets."""
    if not hasattr(options, "terminate"):
        raise errors.BadTypeError(f"run_options must be a RunOptions, not {type(options).__name__}")
    if options.terminate:
        raise errors.Fail("the call was cancelled: terminate is set in its options")
    if isinstance(options, RunOptions):
        return contextlib.nullcontext(options._cancellation)
    return _watcher.watching(options)
