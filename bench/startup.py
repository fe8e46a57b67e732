"""One engine in a process of its own: prints the seconds until it is ready, and its peak memory after some calls.

Usage: startup.py ENGINE CASE PATH THREADS. Importing the engine is not timed.
"""

import importlib
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cases import CASES, ort_session


def prepare(engine: str, name: str, path: str, threads: int) -> Callable[[], Callable[[Any], Any]]:
    """Imports an engine, and returns the step to time."""
    if engine == "onnxruntime":
        importlib.import_module("onnxruntime")
        return lambda: (lambda session: lambda feeds: session.run(None, feeds))(ort_session(path, threads, {}))
    if engine == "torch":
        import models
        import torch

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        importlib.import_module("torch._inductor.compile_fx")
        module = getattr(models, f"{name}_module")()
        tensors = {key: torch.from_numpy(array) for key, array in CASES[name].feeds().items()}

        def compile_by_calling() -> Callable[[Any], Any]:
            compiled = torch.compile(module)
            compiled(**tensors)
            return lambda _: compiled(**tensors)

        return compile_by_calling

    import treadle as td

    if engine == "load":
        return lambda: td.load(path, threads=threads).run
    importlib.import_module("treadle._compiler")
    return lambda: td.compile(path, threads=threads).run


def main(engine: str, name: str, path: str, threads: str) -> None:
    step = prepare(engine, name, path, int(threads))
    start = time.perf_counter()
    run = step()
    seconds = time.perf_counter() - start
    feeds = CASES[name].feeds()
    for _ in range(10):
        run(feeds)
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    print(seconds, int(kilobytes) * 1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
