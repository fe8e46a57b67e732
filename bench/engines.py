"""Each engine at its best, in a process of its own, so that none shares threads or memory with another."""

import contextlib
import importlib
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from cases import Feeds, ort_session
from timing import sample_clients

Call = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    name: str  # Among the cases.
    path: Path
    feeds: Feeds
    dims: dict[str, int]  # Empty for symbolic shapes.
    threads: int
    options: dict[str, Any] = field(default_factory=dict)


# Each of these imports its engine, and returns the step whose time is the compile time.


def treadle(job: Job) -> Callable[[], Call]:
    import treadle as td

    is_saved = job.path.suffix == ".tdl"
    importlib.import_module("treadle._runtime" if is_saved else "treadle._compiler")

    def prepare() -> Call:
        model = (
            td.load(job.path, threads=job.threads, **job.options)
            if is_saved
            else td.compile(job.path, dims=job.dims, threads=job.threads, **job.options)
        )
        arrays = [job.feeds[info.name] for info in model.inputs]
        return lambda: model(*arrays)

    return prepare


def onnxruntime(job: Job) -> Callable[[], Call]:
    importlib.import_module("onnxruntime")

    def prepare() -> Call:
        session = ort_session(job.path, job.threads, job.dims)
        return lambda: session.run(None, job.feeds)

    return prepare


def openvino(job: Job) -> Callable[[], Call]:
    # Without this package, it sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = importlib.import_module("openvino").Core()

    def prepare() -> Call:
        model = core.read_model(job.path)
        model.reshape({name: list(array.shape) for name, array in job.feeds.items()})
        options = {
            "INFERENCE_NUM_THREADS": job.threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "PERFORMANCE_HINT": "LATENCY",
        }
        compiled, own = core.compile_model(model, "CPU", options | job.options), threading.local()

        def call() -> Any:
            if not hasattr(own, "request"):
                own.request = compiled.create_infer_request()
            return list(own.request.infer(job.feeds, share_inputs=True, share_outputs=True).values())

        return call

    return prepare


def torch_compile(job: Job) -> Callable[[], Call]:
    """With frozen weights, which lets it pack them and fuse into oneDNN's kernels. The first call compiles."""
    os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    import models
    import torch

    torch.set_num_threads(job.threads)
    torch.set_grad_enabled(False)
    importlib.import_module("torch._inductor.compile_fx")
    module = torch.compile(getattr(models, f"{job.name}_module")(), dynamic=False)
    tensors = {name: torch.from_numpy(array) for name, array in job.feeds.items()}

    def call() -> Any:
        # torchvision's detectors take a list of images, and give a dict for each.
        return [module([tensors["image"]])[0]["boxes"]] if "image" in tensors else [module(**tensors)[0]]

    def prepare() -> Call:
        call()
        return call

    return prepare


def _serve(engine: Callable[[Job], Callable[[], Call]], job: Job, environment: dict[str, str], pipe: Any) -> None:
    os.setsid()
    os.environ |= environment
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    try:
        prepare = engine(job)
        start = time.perf_counter()
        call = prepare()
        ready = time.perf_counter()
        result = call()
        first = result if isinstance(result, np.ndarray) else result[0]
        pipe.send((ready - start, np.array(first.numpy() if hasattr(first, "numpy") else first)))
        while order := pipe.recv():
            samples = sample_clients(call, *order)
            pipe.send((samples, int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".splitlines()[0][:80])


class Worker:
    """An engine that is ready to be timed, unless `failure` says why not. All its caches start empty."""

    def __init__(
        self, engine: Callable[[Job], Callable[[], Call]], job: Job, limit: float = 600, **environment: str
    ) -> None:
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        folders = dict.fromkeys(["TMPDIR", "TORCHINDUCTOR_CACHE_DIR", "TREADLE_CACHE_DIR"], self._folder.name)
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(engine, job, folders | environment, theirs))
        self._process.start()
        theirs.close()
        try:
            answer = self._pipe.recv() if self._pipe.poll(limit) else f"no result in {limit:.0f} s"
        except EOFError:
            answer = "crashed"
        self.failure = answer if isinstance(answer, str) else ""
        measured: tuple[float, Any] = (0.0, None) if isinstance(answer, str) else answer
        self.compile_seconds, self.result = measured
        self.peak_bytes = 0

    def sample(self, seconds: float, clients: int = 1) -> list[float]:
        self._pipe.send((seconds, clients))
        samples, self.peak_bytes = self._pipe.recv()
        return list(samples)

    def close(self) -> None:
        """Ends it, and any compilers that it started."""
        with contextlib.suppress(ProcessLookupError):
            assert self._process.pid
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        self._folder.cleanup()
