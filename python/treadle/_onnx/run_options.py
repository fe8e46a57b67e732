"""The options of one call of an `InferenceSession`: Treadle's, or ONNX Runtime's own."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from treadle import _runtime
from treadle._error import Error

_POLL_SECONDS = 0.02


class RunOptions:
    """While `terminate` is set, which any thread may do, the calls that have these options end with an error."""

    __module__ = "treadle"
    terminate = False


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
        if options.terminate:
            raise Error("the call was cancelled: terminate is set in its options")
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
watching = _watcher.watching
