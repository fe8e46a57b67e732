"""The threads that serve `run_async`."""

import collections
import os
import sys
import threading
from collections.abc import Callable


class _Queue:
    """Runs jobs in order, on at most a thread for each core. A thread ends when it finds no job, and the interpreter
    waits for that, so every callback is called before the program exits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._threads = 0

    def submit(self, job: Callable[[], object]) -> None:
        with self._lock:
            if self._threads < len(os.sched_getaffinity(0)):
                threading.Thread(target=self._serve, name="treadle-run-async", daemon=False).start()
                self._threads += 1
            self._jobs.append(job)

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._threads -= 1
                    return
                job = self._jobs.popleft()
            try:
                job()
            except BaseException:
                # A callback that fails is reported as any thread's failure is, and the other jobs go on.
                threading.excepthook(threading.ExceptHookArgs((*sys.exc_info(), threading.current_thread())))


_queue = _Queue()
os.register_at_fork(after_in_child=_queue.reset)
submit = _queue.submit
