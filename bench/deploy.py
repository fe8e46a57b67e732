"""How long a saved model takes to load, and how compiling grows with the size of a model."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import torch
import transformers
import treadle as td
from timing import print_table, time_side_by_side

import onnx


def loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        td.compile(models.bert()).save(path := Path(folder) / "bert.tdl")
        engines = {
            "`td.load`": partial(td.load, path),
            "`mmap=True`": partial(td.load, path, mmap=True),
            "And `check_weights=False`": partial(td.load, path, mmap=True, check_weights=False),
        }
        times = time_side_by_side(engines, rounds=5)
    plain = times.pop("`td.load`")
    print_table("loading", [*times], [[f"{plain.over(timing):.1f}x" for timing in times.values()]])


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
