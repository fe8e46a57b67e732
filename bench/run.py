"""Measures Treadle beside its peers, and writes the tables and the chart of docs/performance.md.

Name sections on the command line to run only those.
"""

import importlib
import multiprocessing
import os
import re
import sys
import time
from importlib import metadata
from pathlib import Path

# By the module that has each. They are imported late, since every worker process starts by importing this file.
SECTIONS = {
    "suite": "suite",
    "wide": "wide",
    "zoo": "zoo",
    "tuning": "tuning",
    "programs": "programs",
    "loading": "deploy",
    "growth": "deploy",
    "symbolic": "symbolic",
    "precision": "precision",
    "quantized_files": "precision",
    "wide_int16": "precision",
    "bfloat16": "precision",
    "irregular": "irregular",
    "scaling": "irregular",
    "padding": "skipping",
    "masks": "skipping",
    "segments": "skipping",
    "experts": "skipping",
    "generation": "generation",
    "divergences": "generation",
    "transcription": "generation",
    "starting": "generation",
    "clients": "serving",
    "many_shapes": "serving",
    "fleet": "serving",
    "recompiles": "recompiles",
    "many_cores": "many_cores",
    "tenfold": "tenfold",
    "stopping": "tenfold",
    "matmul": "single_kernels",
    "overhead": "single_kernels",
    "tutorial": "single_kernels",
    "by_hand": "single_kernels",
    "roi": "single_kernels",
}


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def run_section(name: str) -> None:
    getattr(importlib.import_module(SECTIONS[name]), name)()


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        raise SystemExit(f"unknown section {', '.join(unknown)}; the sections are {', '.join(SECTIONS)}")
    os.environ |= {"TREADLE_CACHE_MB": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    packages = ("onnxruntime", "openvino", "torch", "numpy", "scipy")
    print(f"{cpu[0]}, {len(os.sched_getaffinity(0))} cores;", ", ".join(f"{name} {version(name)}" for name in packages))
    failed = []
    for name in names or SECTIONS:
        # In a process of its own, a section does not see the memory, threads or settings that another left behind.
        process, start = multiprocessing.get_context("spawn").Process(target=run_section, args=(name,)), time.time()
        process.start()
        process.join()
        print(f"{name} took {time.time() - start:.0f} s", flush=True)
        failed += [name] * (process.exitcode != 0)
    if failed:
        raise SystemExit(f"these sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
