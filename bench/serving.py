"""A model in a server: with several clients, with inputs of many shapes, and from a file for a fleet."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import engines
import models
import numpy as np
import treadle as td
from cases import CASES
from engines import Job, Worker
from timing import print_table, relative_error, resident_bytes, time_side_by_side

THREADS = 2
FLEET = ["x86-64-v4+avx512vnni", "x86-64-v3", "aarch64-linux+dotprod"]


def clients() -> None:
    case = CASES["minilm"]
    job = Job("minilm", models.minilm(), case.feeds(), case.dims(), THREADS)
    workers = {
        ("Treadle", ""): Worker(engines.treadle, replace(job, dims={})),
        ("ONNX Runtime", "2 threads"): Worker(engines.onnxruntime, job),
        ("ONNX Runtime", "1 thread"): Worker(engines.onnxruntime, replace(job, threads=1)),
        ("OpenVINO", "latency"): Worker(engines.openvino, job),
        ("OpenVINO", "throughput"): Worker(engines.openvino, replace(job, options={"PERFORMANCE_HINT": "THROUGHPUT"})),
    }
    own, *peers = workers
    for name, worker in workers.items():
        if worker.failure:
            raise SystemExit(f"{name[0]} failed: {worker.failure}")
        relative_error(worker.result, workers[peers[0]].result)
    rows: list[list[object]] = []
    for count in (1, 2, 8):
        rounds: dict[tuple[str, str], list[list[float]]] = {name: [] for name in workers}
        for _ in range(5):
            for name, worker in workers.items():
                time.sleep(0.08)
                rounds[name].append(worker.sample(1, count))
        # Each client always has one request under way, so the rate follows from the mean latency.
        rates = {name: np.array([count / statistics.mean(r) for r in runs]) for name, runs in rounds.items()}
        tails = {name: float(np.quantile(np.concatenate(runs), 0.99)) for name, runs in rounds.items()}
        best = [
            max((name for name in peers if name[0] == engine), key=lambda name: np.median(rates[name]))
            for engine in ("ONNX Runtime", "OpenVINO")
        ]
        better = max(best, key=lambda name: np.median(rates[name]))
        cells = [
            f"{np.median(rates[name]):.0f}/s, {tails[name] * 1e3:.1f} ms" + (f" ({name[1]})" if name[1] else "")
            for name in (own, *best)
        ]
        rows.append(
            [count, *cells, f"{np.median(rates[own] / rates[better]):.2f}x", f"{tails[own] / tails[better]:.2f}"]
        )
    for worker in workers.values():
        worker.close()
    print_table("clients", ["Clients", "Treadle", "ONNX Runtime", "OpenVINO", "Rate", "p99"], rows)


def many_shapes() -> None:
    model = td.compile(models.minilm(), threads=THREADS)

    def call(shape: tuple[int, int]) -> None:
        ones = np.ones(shape, np.int64)
        model(input_ids=ones * 1000, attention_mask=ones, token_type_ids=ones * 0)

    rng, row = np.random.default_rng(0), list[object]()
    with ThreadPoolExecutor(4) as pool:
        for _ in range(5):
            # Mostly short texts, and now and then a long one.
            lengths = np.minimum(rng.geometric(1 / 16, 2000) * np.where(rng.random(2000) < 0.01, 16, 1), 512)
            list(pool.map(call, zip(rng.integers(1, 4, 2000), lengths, strict=True)))
            row.append(f"{resident_bytes() / 1e6:.0f}")
    print_table("many_shapes", ["After calls", *(f"{2000 * n:,}" for n in range(1, 6))], [["Resident MB", *row]])


def fleet() -> None:
    rows: list[list[object]] = []
    for name, precision in [("resnet50", "float32"), ("minilm", "float32"), ("minilm", "int8")]:
        case, source = CASES[name], getattr(models, name)()
        with tempfile.TemporaryDirectory() as folder:
            paths = {"native": Path(folder) / "native.tdl", "fleet": Path(folder) / "fleet.tdl"}
            td.compile(source, dims=case.dims(), precision=precision).save(paths["native"])
            td.compile(source, dims=case.dims(), precision=precision, target=FLEET).save(paths["fleet"])
            calls = {kind: partial(td.load(path, threads=THREADS), **case.feeds()) for kind, path in paths.items()}
            sizes = [f"{path.stat().st_size / 1e6:.0f}" for path in paths.values()]
        relative_error(calls["fleet"](), calls["native"]())
        times = time_side_by_side(calls)
        rows.append([f"{case.title}, {precision}", *sizes, f"{times['fleet'].over(times['native']):.3f}"])
    print_table("fleet", ["Model", "Native MB", "Fleet MB", "Time, over the native file's"], rows)
