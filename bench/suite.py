"""Nine whole models, beside ONNX Runtime, OpenVINO and torch.compile."""

import statistics
from dataclasses import dataclass, field, replace

import engines
import models
import numpy as np
import treadle as td
from cases import CASES
from engines import Job, Worker
from peaks import peak_flops
from timing import DOCS, Timing, print_table, relative_error, sample_side_by_side

PEERS = {
    "ONNX Runtime": engines.onnxruntime,
    "OpenVINO": engines.openvino,
    "torch.compile": engines.torch_compile,
}
# A peer that is further behind the fastest at 2 threads and batch 1 is not built again for the other settings.
CONTENDING = 1.15


@dataclass
class Contest:
    """One model at one setting. An engine's time is that of the faster of its pinned and symbolic shapes."""

    times: dict[str, Timing] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    error: float = 0

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.times if name != "Treadle"), key=lambda name: self.times[name].median)

    @property
    def speed_up(self) -> float:
        return self.times[self.fastest_peer].over(self.times["Treadle"])

    @property
    def contenders(self) -> list[str]:
        limit = CONTENDING * self.times[self.fastest_peer].median
        return [p for p in PEERS if p in self.times and (p in list(PEERS)[:2] or self.times[p].median < limit)]

    def cell(self, name: str) -> str:
        return str(self.times[name]) if name in self.times else "no result"


def hold(job: Job, peers: list[str], rounds: int, *, with_symbols: bool = False) -> Contest:
    contest = Contest()
    workers = contest.workers
    try:
        workers["Treadle"] = Worker(engines.treadle, job)
        for name in peers:
            workers[name] = Worker(PEERS[name], job)
        if with_symbols:
            for name, engine in [("Treadle", engines.treadle), ("ONNX Runtime", engines.onnxruntime)]:
                workers[f"{name}, symbolic"] = Worker(engine, replace(job, dims={}))
        expected, tolerance = workers[peers[0]].result, CASES[job.name].tolerance
        for name, worker in workers.items():
            if name.startswith("Treadle"):
                contest.error = max(contest.error, relative_error(worker.result, expected, tolerance))
            elif not worker.failure and not agrees(worker.result, expected):
                worker.failure = "wrong result"
            if worker.failure:
                print(f"{name} gives no result for {job.name}: {worker.failure}", flush=True)
        running = {name: worker for name, worker in workers.items() if not worker.failure}
        times = sample_side_by_side({name: worker.sample for name, worker in running.items()}, rounds, 0.15)
    finally:
        for worker in workers.values():
            worker.close()
    for name, timing in sorted(times.items(), key=lambda item: -item[1].median):
        contest.times[name.removesuffix(", symbolic")] = timing
    print(job.name, job.threads, job.dims, {name: str(timing) for name, timing in times.items()}, flush=True)
    return contest


def agrees(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and bool(np.abs(actual - expected).max() <= 1e-2 * np.abs(expected).max())


def job_for(name: str, threads: int, batch: int = 1) -> Job:
    return Job(name, getattr(models, name)(), CASES[name].feeds(batch), CASES[name].dims(batch), threads)


def flops_of(job: Job) -> float:
    return sum(kernel.flops for kernel in td.compile(job.path, dims=job.dims).profile(job.feeds, runs=1))


def draw(contests: dict[str, Contest]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "treadle", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 4.6), layout="constrained")
    for i, name in enumerate(["Treadle", *PEERS]):
        speeds = [c.times[c.fastest_peer].over(c.times[name]) if name in c.times else 0 for c in contests.values()]
        bars = axes.barh(
            np.arange(len(speeds)) + (i - 1.5) * 0.21,
            speeds,
            0.21,
            label=name,
            color=["#c2410c", "#475569", "#94a3b8", "#cbd5e1"][i],
        )
        axes.bar_label(
            bars,
            [f"{s:.2f}x" if name == "Treadle" else "" if s else "no result" for s in speeds],
            padding=2,
            fontsize=8,
        )
    axes.set_yticks(range(len(contests)), [CASES[name].title for name in contests])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed over the fastest peer's (float32, batch 1, 2 threads)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def mean(contests: dict[str, Contest]) -> str:
    return f"**{statistics.geometric_mean(contest.speed_up for contest in contests.values()):.2f}x**"


def latency() -> dict[str, Contest]:
    contests: dict[str, Contest] = {}
    times: list[list[object]] = []
    costs: list[list[object]] = []
    for name, case in CASES.items():
        job = job_for(name, 2)
        contest = contests[name] = hold(job, list(PEERS), 7, with_symbols=True)
        share = flops_of(job) / contest.times["Treadle"].median / peak_flops(2)
        cells = [contest.cell(engine) for engine in ["Treadle", *PEERS]]
        times.append([case.title, *cells, f"{contest.speed_up:.2f}x", f"{share:.0%}", f"{contest.error:.0e}"])
        cold, torch = (contest.workers[engine].compile_seconds for engine in ("Treadle", "torch.compile"))
        theirs = [f"{torch:.0f}", f"{torch / cold:.0f}x"] if "torch.compile" in contest.times else ["no result", ""]
        costs.append([case.title, f"{cold:.1f}", *theirs])
    times.append(["Geometric mean", *[""] * (1 + len(PEERS)), mean(contests), "", ""])
    print_table("latency", ["Model", "Treadle", *PEERS, "Speed-up", "Of FMA peak", "Error"], times)
    print_table("compiling", ["Model", "Treadle", "torch.compile", "Speed-up"], costs)
    draw(contests)
    return contests


def settings(contenders: dict[str, list[str]]) -> None:
    single: dict[str, Contest] = {}
    batched: dict[str, Contest] = {}
    rows: list[list[object]] = []
    for name, peers in contenders.items():
        single[name] = hold(job_for(name, 1), peers, 5)
        if CASES[name].batch_name:
            batched[name] = hold(job_for(name, 2, 8), peers, 3)
        row: list[object] = [CASES[name].title]
        for contest, is_rate in [(single[name], False), (batched.get(name), True)]:
            if contest is None:
                row += ["takes one image", "", ""]
                continue
            ours, theirs = (contest.times[engine] for engine in ("Treadle", contest.fastest_peer))
            cells = [f"{8 / timing.median:.1f}" if is_rate else str(timing) for timing in (ours, theirs)]
            row += [cells[0], f"{cells[1]}, {contest.fastest_peer}", f"{contest.speed_up:.2f}x"]
        rows.append(row)
    rows.append(["Geometric mean", "", "", mean(single), "", "", mean(batched)])
    print_table(
        "settings",
        ["Model", "1 thread, ms", "Fastest peer", "Speed-up", "Batch 8, per second", "Fastest peer", "Speed-up"],
        rows,
    )


def suite() -> None:
    settings({name: contest.contenders for name, contest in latency().items()})
