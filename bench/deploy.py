"""What it costs to load a saved model, and how compiling grows with the size of a model."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import engines
import models
import torch
import transformers
import treadle as td
from cases import CASES
from engines import Call, Job, Worker
from timing import print_table

import onnx


def start_three_times(engine: Callable[[Job], Callable[[], Call]], job: Job, **environment: str) -> tuple[str, str]:
    """The least milliseconds until a new process is ready, and its least peak of megabytes after some calls."""
    workers = []
    for _ in range(3):
        worker = Worker(engine, job, 600, **environment)
        if worker.failure:
            raise SystemExit(f"{job.name} does not start: {worker.failure}")
        worker.sample(0.01)
        worker.close()
        workers.append(worker)
    seconds, peak = min(each.compile_seconds for each in workers), min(each.peak_bytes for each in workers)
    return f"{seconds * 1e3:.0f}", f"{peak / 1e6:.0f}"


def loading() -> None:
    rows: list[list[object]] = []
    for name, case in CASES.items():
        job = Job(name, getattr(models, name)(), case.feeds(), case.dims(), threads=2)
        with tempfile.TemporaryDirectory() as folder:
            td.compile(job.path, dims=job.dims).save(path := Path(folder, "model.tdl"))
            # The first of the three fills the cache.
            cached, _ = start_three_times(engines.treadle, job, TREADLE_CACHE_DIR=folder, TREADLE_CACHE_MB="4096")
            (copied, memory), (mapped, _), (unchecked, _) = (
                start_three_times(engines.treadle, replace(job, path=path, options=options))
                for options in ({}, {"mmap": True}, {"mmap": True, "check_weights": False})
            )
        session, peer_memory = start_three_times(engines.onnxruntime, job)
        rows.append([case.title, cached, copied, mapped, unchecked, session, memory, peer_memory])
    times = ["Cached compile", "`td.load`", "Mapped", "Mapped, unchecked", "ONNX Runtime session"]
    print_table("loading", ["Model", *times, "Memory, MB", "ONNX Runtime's"], rows)


def deep_bert(layers: int) -> Path:
    """Narrow, so that the time goes into the graph and not the weights."""

    def write(path: Path) -> None:
        torch.manual_seed(0)
        sizes = {"hidden_size": 96, "intermediate_size": 384, "vocab_size": 30522, "num_hidden_layers": layers}
        models.export_text_model(transformers.BertModel(transformers.BertConfig(**sizes)).eval(), path)

    return models.exported(f"bert-{layers}-layers", write)


def cold_compile(path: Path) -> tuple[float, float]:
    """The command's CPU seconds and peak megabytes."""
    command = [str(Path(sys.prefix) / "bin" / "treadle"), "compile", str(path), "-o", os.devnull]
    # A child's peak starts at its parent's, so a small process has to be the parent.
    report = "u = resource.getrusage(resource.RUSAGE_CHILDREN); print(u.ru_utime + u.ru_stime, u.ru_maxrss / 1e3)"
    program = f"import resource, subprocess; subprocess.run({command}, check=True, capture_output=True); {report}"
    seconds, megabytes = map(float, subprocess.check_output([sys.executable, "-c", program]).split())
    return seconds, megabytes


def growth() -> None:
    rows: list[list[object]] = []
    for layers in (12, 36, 72, 132):
        nodes = len(onnx.load(deep_bert(layers)).graph.node)
        seconds, megabytes = min(cold_compile(deep_bert(layers)) for _ in range(3))
        rows.append([layers, nodes, f"{seconds:.2f}", f"{seconds / nodes * 1e3:.2f}", f"{megabytes:.0f}"])
    print_table("growth", ["Layers", "Nodes", "CPU seconds", "ms for each node", "Peak memory, MB"], rows)
