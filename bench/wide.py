"""Times many families of models beside ONNX Runtime and OpenVINO, and lists the kernels that lose most time.

python bench/wide.py [--target TARGET] [FAMILY ...]
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import engines
import treadle as td
from engines import Job, Worker
from peaks import bandwidth, peak_flops
from timing import Timing, print_table, relative_error, sample_side_by_side

THREADS = 2
PEERS = {"ONNX Runtime": engines.onnxruntime, "OpenVINO": engines.openvino}


@dataclass(frozen=True)
class Limits:
    flops: float
    bytes: float

    def seconds_for(self, kernel: td.KernelProfile) -> float:
        """What a kernel would take at the machine's peak, or at the bandwidth of its caches if that is longer."""
        return max(kernel.flops / self.flops, kernel.bytes / self.bytes)


@dataclass(frozen=True)
class Result:
    times: dict[str, Timing]
    compile_seconds: float
    kernels: list[td.KernelProfile]

    @property
    def speed_up(self) -> float:
        return min(self.times[peer].over(self.times["Treadle"]) for peer in PEERS if peer in self.times)


def measure(name: str, target: str) -> Result:
    # Imported late, since every worker process starts by importing this file.
    import torch
    from wide_models import FAMILIES, onnx_file

    family = FAMILIES[name]
    job = Job(name, onnx_file(name), family.feeds(), family.dims(), THREADS)
    source = (
        td.from_torch(family.module(), (torch.tensor(job.feeds["x"]),)) if family.route == "from_torch" else job.path
    )
    start = time.perf_counter()
    model = td.compile(source, target=target, threads=THREADS)
    compile_seconds = time.perf_counter() - start
    # OpenVINO can be held to AVX2. ONNX Runtime cannot.
    environment = {"ONEDNN_MAX_CPU_ISA": "AVX2"} if target == "x86-64-v3" else {}
    with tempfile.TemporaryDirectory() as folder:
        model.save(saved := Path(folder) / "model.tdl")
        workers = {"Treadle": Worker(engines.treadle, replace(job, path=saved))}
    try:
        workers |= {peer: Worker(engine, job, 600, **environment) for peer, engine in PEERS.items()}
        running = {engine: worker for engine, worker in workers.items() if not worker.failure}
        relative_error(running["Treadle"].result, running["ONNX Runtime"].result)
        times = sample_side_by_side({engine: worker.sample for engine, worker in running.items()}, 9, 0.1)
    finally:
        for worker in workers.values():
            worker.close()
    return Result(times, compile_seconds, model.profile(job.feeds, runs=5))


def kind_of(kernel: td.KernelProfile) -> str:
    """The first words of its name: its generator, if that shows, and its first op."""
    return "_".join(re.sub(r"^k\d+_", "", kernel.kernel).split("_")[:2])


def losses(results: dict[str, Result], limits: Limits) -> list[list[object]]:
    """Each model counts the same, so a loss is a share of its own model's time."""
    lost: dict[str, Counter[str]] = defaultdict(Counter)
    for name, result in results.items():
        total = sum(kernel.seconds for kernel in result.kernels)
        for kernel in result.kernels:
            share = max(kernel.seconds - limits.seconds_for(kernel), 0) / total
            lost[kind_of(kernel)].update({name: round(share * 1e6)})
    return [
        [
            f"`{kind}`",
            f"{lost[kind].total() / 1e6 / len(results):.1%}",
            ", ".join(f"{name} {share / 1e6:.0%}" for name, share in lost[kind].most_common(3)),
        ]
        for kind in sorted(lost, key=lambda kind: -lost[kind].total())[:12]
    ]


def cliffs(results: dict[str, Result], limits: Limits) -> list[list[object]]:
    """The code that takes over 3% of a model's time, in all its calls, and reaches under 30% of its limit."""
    rows: list[list[object]] = []
    for name, result in results.items():
        total = sum(kernel.seconds for kernel in result.kernels)
        calls = defaultdict(list)
        for kernel in result.kernels:
            calls[kernel.kernel].append(kernel)
        for code, kernels in calls.items():
            seconds = sum(kernel.seconds for kernel in kernels)
            reached = sum(map(limits.seconds_for, kernels)) / max(seconds, 1e-9)
            if seconds > 0.03 * total and reached < 0.3:
                rows.append([name, f"`{code}`", f"{seconds / total:.0%}", f"{reached:.0%}"])
    return rows


def wide(families: Sequence[str] = (), target: str = "native") -> None:
    from wide_models import FAMILIES

    results: dict[str, Result] = {}
    rows: list[list[object]] = []
    for name in families or FAMILIES:
        result = results[name] = measure(name, target)
        route = FAMILIES[name].route + ", symbolic" * bool(FAMILIES[name].symbols)
        times = [f"{result.times[e].median * 1e3:.3g}" if e in result.times else "failed" for e in ["Treadle", *PEERS]]
        rows.append([name, route, *times, f"{result.speed_up:.2f}", f"{result.compile_seconds:.1f}"])
        print(*rows[-1], sep="\t", flush=True)
    mean = statistics.geometric_mean(result.speed_up for result in results.values())
    rows.append(["**Geometric mean**", "", "", "", "", f"**{mean:.2f}**", ""])

    limits = Limits(peak_flops(THREADS, target), bandwidth(THREADS, 8 << 20, target))
    # The manual holds only the whole set on this machine's own target.
    is_published = not families and target == "native"
    header = ["Family", "Route", "Treadle", *PEERS, "Speed-up", "Compile (s)"]
    print_table("wide", header, rows, publish=is_published)
    header = ["Kernels", "Time lost, over all models", "Most in"]
    print_table("wide losses", header, losses(results, limits), publish=is_published)
    print_table("cliffs", ["Family", "Kernel", "Of the time", "Of its limit"], cliffs(results, limits), publish=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--target", default="native")
    os.environ["TREADLE_CACHE_MB"] = "0"
    wide(**vars(parser.parse_args()))
