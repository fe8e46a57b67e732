"""Measures Treadle beside its peers in one run, and prints the tables of docs/performance.md.

Name sections on the command line to run only those.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx.numpy_helper
import onnx.parser
import treadle as td
from cases import CASES, ort_session
from irregular import irregular, scaling
from single_kernels import roi, tutorial
from timing import print_table, race, relative_error
from treadle import _compiler

THREADS = (1, 2)


def latency() -> None:
    rows: list[list[object]] = []
    for name, case in CASES.items():
        path, feeds = getattr(models, name)(), case.feeds()
        for threads in THREADS:
            engines: dict[str, Any] = {}
            for mode, dims in {"pinned": case.dims, "symbolic": {}}.items():
                engines[mode] = partial(td.compile(path, dims=dims, threads=threads), **feeds)
                engines[f"peer {mode}"] = partial(ort_session(path, threads, dims).run, None, feeds)
            error = max(relative_error(engines[mode](), engines["peer pinned"]()[0]) for mode in ("pinned", "symbolic"))
            times = race(engines)
            pinned, symbolic = times["pinned"], times["symbolic"]
            peer = min(times["peer pinned"], times["peer symbolic"], key=lambda timing: timing.median)
            ratios = [
                f"{max(peer.over(pinned), peer.over(symbolic)):.2f}x",
                f"{symbolic.over(pinned) - 1:+.1%}",
            ]
            rows.append([case.title, threads, pinned, symbolic, peer, *ratios, f"{error:.0e}"])
    header = ["Model", "Threads", "Pinned", "Symbolic", "ONNX Runtime", "Speed-up", "Cost of symbols", "Error"]
    print_table("Latency, in ms", header, rows)


def matmul() -> None:
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((128, 768), np.float32), rng.standard_normal((768, 3072), np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[128, 768] x) => (float[128, 3072] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    rows: list[list[object]] = []
    for threads in THREADS:
        ours = partial(td.compile(model, threads=threads), x)
        peer = partial(ort_session(model.SerializeToString(), threads, {}).run, None, {"x": x})
        relative_error(ours(), peer()[0])
        # The peak moves with the clock and with other tenants, so each round is held to the peak measured just before.
        rounds = [
            (_compiler.measure_peak_flops("native", threads), race({"ours": ours, "peer": peer}, 1)) for _ in range(21)
        ]
        bandwidth = _compiler.measure_bandwidth("native", threads, 512 << 20)
        row: list[object] = [
            threads,
            f"{statistics.median(peak for peak, _ in rounds) / 1e9:.0f}",
            f"{bandwidth / 1e9:.0f}",
        ]
        row.append(f"{statistics.median(times['ours'].median for _, times in rounds) * 1e3:.2f}")
        for engine in ("ours", "peer"):
            shares = [2 * 128 * 768 * 3072 / times[engine].median / peak for peak, times in rounds]
            row.append(f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})")
        rows.append(row)
    header = ["Threads", "FMA peak, GFLOP/s", "DRAM, GB/s", "Treadle, ms", "Share of peak", "ONNX Runtime's share"]
    print_table("A 128 x 768 x 3072 matrix product", header, rows)


def in_new_process(engine: str, name: str, path: Path, repeats: int, **environment: object) -> tuple[float, float]:
    """The median seconds until the engine is ready, and the median of its peak memory in MB."""
    command = [sys.executable, str(Path(__file__).with_name("startup.py")), engine, name, str(path), str(THREADS[-1])]
    variables = os.environ | {key: str(value) for key, value in environment.items()}
    runs = [subprocess.check_output(command, env=variables, text=True).split() for _ in range(repeats)]
    return statistics.median(float(run[-2]) for run in runs), statistics.median(int(run[-1]) for run in runs) / 1e6


def startup() -> None:
    compiles: list[list[object]] = []
    memory: list[list[object]] = []
    for name, case in CASES.items():
        path = getattr(models, name)()
        with tempfile.TemporaryDirectory() as folder:
            measure = partial(in_new_process, name=name, path=path, TREADLE_CACHE_MB=4096)
            cold = statistics.median(
                measure("compile", repeats=1, TREADLE_CACHE_DIR=f"{folder}/{i}")[0] for i in range(3)
            )
            cached, _ = measure("compile", repeats=5, TREADLE_CACHE_DIR=f"{folder}/0")
            session, peer_memory = measure("onnxruntime", repeats=5)
            torch, _ = measure("torch", repeats=1, TORCHINDUCTOR_CACHE_DIR=f"{folder}/torch")
            td.compile(path).save(f"{folder}/model.tdl")
            load, own_memory = measure("load", path=Path(folder, "model.tdl"), repeats=5)
        compiles.append(
            [
                case.title,
                f"{cold:.2f}",
                f"{torch:.1f}",
                f"{torch / cold:.0f}x",
                f"{cached:.3f}",
                f"{load:.3f}",
                f"{session:.3f}",
                f"{session / cached:.1f}x",
            ]
        )
        memory.append([case.title, f"{own_memory:.0f}", f"{peer_memory:.0f}", f"{own_memory / peer_memory:.2f}"])
    header = [
        "Model",
        "Cold compile",
        "torch.compile",
        "Speed-up",
        "Cached compile",
        "Load",
        "ONNX Runtime session",
        "Cached speed-up",
    ]
    print_table("Time until ready, in seconds", header, compiles)
    print_table("Peak resident memory, in MB", ["Model", "Treadle, saved model", "ONNX Runtime", "Ratio"], memory)


SECTIONS = {
    "latency": latency,
    "matmul": matmul,
    "tutorial": tutorial,
    "roi": roi,
    "irregular": irregular,
    "scaling": scaling,
    "startup": startup,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        raise SystemExit(f"unknown section {', '.join(unknown)}; the sections are {', '.join(SECTIONS)}")
    os.environ |= {"TREADLE_CACHE_MB": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [os.uname().machine]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("onnxruntime", "torch"))
    print(f"{cpu[0]}, {len(os.sched_getaffinity(0))} cores; {versions}")
    for name in names or SECTIONS:
        SECTIONS[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
