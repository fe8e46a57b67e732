"""Measures Treadle beside its peers, and writes the tables and the chart of docs/performance.md.

Name sections on the command line to run only those.
"""

import importlib
import os
import re
import sys
from importlib import metadata
from pathlib import Path

# By the module that has each. They are imported late, since every worker process starts by importing this file.
SECTIONS = {
    "suite": "suite",
    "tuned": "suite",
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
    "peak": "single_kernels",
    "overhead": "single_kernels",
    "tutorial": "single_kernels",
    "roi": "single_kernels",
}


def version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        raise SystemExit(f"unknown section {', '.join(unknown)}; the sections are {', '.join(SECTIONS)}")
    os.environ |= {"TREADLE_CACHE_MB": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    packages = ("onnxruntime", "openvino", "torch", "apache-tvm", "numpy", "scipy")
    print(f"{cpu[0]}, {len(os.sched_getaffinity(0))} cores;", ", ".join(f"{name} {version(name)}" for name in packages))
    for name in names or SECTIONS:
        getattr(importlib.import_module(SECTIONS[name]), name)()


if __name__ == "__main__":
    main(sys.argv[1:])
