"""Lower precisions: their speed beside float32 and the peers, and their error on trained weights."""

import statistics
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import engines
import models
import numpy as np
import quantized
import real_inputs
import treadle as td
from cases import CASES, Feeds, ort_session
from engines import Job, Worker
from peaks import peak_flops
from timing import DOCS, Timing, print_table, sample_side_by_side, time_side_by_side

THREADS = 2
MODELS = [("resnet50", 1), ("minilm", 1), ("minilm", 16), ("bert", 1), ("vit", 1), ("whisper", 1), ("detr", 1)]
PEERS = {"ONNX Runtime": engines.onnxruntime, "OpenVINO": engines.openvino}
# The products in one instruction's lane, for each of an FMA's.
PRODUCTS = {"int16": 2, "int8": 4}


@dataclass(frozen=True)
class Contest:
    times: dict[str, Timing]
    results: dict[str, Any]

    def speed_up(self, engine: str, *others: str) -> float:
        """Over the fastest of the others that ran."""
        return min(self.times[other].over(self.times[engine]) for other in others if other in self.times)

    def error(self, engine: str) -> float:
        actual, expected = self.results[engine], self.results["float32"]
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    def cosine(self, engine: str) -> float:
        """The least of any input's embedding, which is the mean of its rows."""
        a, b = (x.reshape(len(x), -1, x.shape[-1]).mean(1) for x in (self.results[engine], self.results["float32"]))
        return float(((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min())

    def beside(self, engine: str, other: str) -> list[str]:
        """The speed-up over the other, and that one's error."""
        if other not in self.times:
            return ["failed", ""]
        return [f"{self.speed_up(engine, other):.2f}", f"{self.error(other):.1e}"]


def hold(jobs: dict[str, tuple[Any, Job]], rounds: int = 7) -> Contest:
    workers = {name: Worker(engine, job) for name, (engine, job) in jobs.items()}
    running = {name: worker for name, worker in workers.items() if not worker.failure}
    try:
        for name, (engine, job) in jobs.items():
            if engine is engines.treadle and name not in running:
                raise SystemExit(f"Treadle gives no result for {job.name} ({name}): {workers[name].failure}")
        times = sample_side_by_side({name: worker.sample for name, worker in running.items()}, rounds, 0.1)
    finally:
        for worker in workers.values():
            worker.close()
    return Contest(times, {name: worker.result for name, worker in running.items()})


def job_for(name: str, batch: int = 1) -> Job:
    return Job(name, getattr(models, name)(), real_inputs.real_feeds(name, batch), CASES[name].dims(batch), THREADS)


def title_of(name: str, batch: int) -> str:
    return CASES[name].title + (f", batch {batch}" if batch > 1 else "")


def integer_contest(job: Job) -> Contest:
    """ONNX Runtime's guide gives static quantization for convolutional networks, and dynamic for transformers."""
    own = quantized.static(job.name, narrows=True) if job.name in ("resnet50", "detr") else quantized.dynamic(job.name)
    jobs = {
        precision: (engines.treadle, replace(job, options={"precision": precision}))
        for precision in ["float32", *PRODUCTS]
    }
    jobs |= {peer: (engine, job) for peer, engine in PEERS.items()}
    jobs["ONNX Runtime int8"] = engines.onnxruntime, replace(job, path=own)
    jobs["OpenVINO int8"] = engines.openvino, replace(job, path=quantized.for_openvino(job.name))
    return hold(jobs)


def share_of_limit(job: Job, precision: str, seconds: float, peak: float) -> str:
    model = td.compile(job.path, dims=job.dims, threads=THREADS, precision=precision)
    flops = sum(kernel.flops for kernel in model.profile(job.feeds, runs=1))
    return f"{flops / seconds / PRODUCTS[precision] / peak:.0%}"


def require_same_classes(name: str) -> None:
    """Wherever the best logit leads by more than a tenth."""
    plain, narrow = (
        td.compile(getattr(models, name)(), precision=each)(real_inputs.images()) for each in ("float32", "int8")
    )
    is_clear = np.diff(np.sort(plain)[:, -2:])[:, 0] > 0.1
    if (plain.argmax(1) != narrow.argmax(1))[is_clear].any():
        raise SystemExit(f"wrong result: int8 changes a top class of {name}")
    print(f"{name}: int8 keeps the top class of {is_clear.sum()} photographs")


def draw(contests: list[Contest]) -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "treadle", "font.size": 9}
    figure, axes = pyplot.subplots(figsize=(7.5, 3.8), layout="constrained")
    series = {
        "int16": ('Treadle, precision="int16"', "#c2410c", "o"),
        "int8": ('Treadle, precision="int8"', "#f59e0b", "D"),
        "ONNX Runtime int8": ("ONNX Runtime, int8", "#475569", "s"),
        "OpenVINO int8": ("OpenVINO, int8", "#94a3b8", "^"),
    }
    for engine, (label, colour, marker) in series.items():
        points = [(c.error(engine), c.speed_up(engine, *PEERS)) for c in contests if engine in c.times]
        axes.scatter([x for x, _ in points], [y for _, y in points], color=colour, marker=marker, label=label)
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(
        xscale="log", xlabel="Error, as a share of the output's norm", ylabel="Speed over the faster peer's float32"
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, columnspacing=1, handletextpad=0)
    figure.savefig(DOCS / "precision.svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))


def precision() -> None:
    contests: list[Contest] = []
    ours: list[list[object]] = []
    theirs: list[list[object]] = []
    peak = peak_flops(THREADS)
    for name, batch in MODELS:
        job = job_for(name, batch)
        contests.append(c := integer_contest(job))
        row: list[object] = [title_of(name, batch), f"{c.speed_up('float32', *PEERS):.2f}"]
        for each in PRODUCTS:
            row += [
                f"{c.speed_up(each, *PEERS):.2f}",
                f"{c.error(each):.1e}",
                share_of_limit(job, each, c.times[each].median, peak),
            ]
        ours.append([*row, f"{c.cosine('int8'):.5f}"])
        theirs.append([row[0], *(cell for peer in PEERS for cell in c.beside("int8", f"{peer} int8"))])
        print(*ours[-1], *theirs[-1][1:], sep="\t", flush=True)
    for name in ("resnet50", "vit"):
        require_same_classes(name)

    def mean(engine: str, *others: str) -> str:
        speed_ups = [c.speed_up(engine, *others) for c in contests if c.times.keys() & set(others)]
        return f"**{statistics.geometric_mean(speed_ups):.2f}**" if speed_ups else ""

    ours.append(
        ["**Geometric mean**", mean("float32", *PEERS), mean("int16", *PEERS), "", "", mean("int8", *PEERS), "", "", ""]
    )
    theirs.append(["**Geometric mean**", mean("int8", "ONNX Runtime int8"), "", mean("int8", "OpenVINO int8"), ""])
    print_table(
        "integers", ["Model", "float32", "int16", "Error", "Of limit", "int8", "Error", "Of limit", "Cosine"], ours
    )
    print_table("peers' int8", ["Model", "Over ONNX Runtime", "Its error", "Over OpenVINO", "Its error"], theirs)
    draw(contests)


def smollm_feeds(tokens: int, past: int) -> Feeds:
    """Real text, of which the first `past` tokens are in the cache."""
    ids = np.array([real_inputs.token_ids(models.SMOLLM, real_inputs.TEXT * 4)])
    cache = {name: np.zeros((1, 3, 0, 64), "f4") for name in models.SMOLLM_CACHE}
    filled = ort_session(models.smollm(), THREADS, {}).run(None, {"input_ids": ids[:, :past], **cache})[1:]
    return {"input_ids": ids[:, past : past + tokens], **dict(zip(cache, filled, strict=True))}


def size_ratio(path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        td.compile(path).save(saved := Path(folder, "model.tdl"))
        return f"{saved.stat().st_size / path.stat().st_size:.2f}"


def quantized_files() -> None:
    rng = np.random.default_rng(0)
    voice = {
        "input_ids": rng.integers(1, 150, (1, 24)),
        "style": rng.normal(0, 0.1, (1, 256)).astype("f4"),
        "speed": np.ones(1, "f4"),
    }
    files = {
        "MiniLM-L6, dynamic": (models.minilm("model_quantized"), job_for("minilm")),
        "Kokoro, dynamic": (models.kokoro("model_quantized"), Job("kokoro", models.kokoro(), voice, {}, THREADS)),
        "ResNet-50, QDQ": (quantized.static("resnet50"), job_for("resnet50")),
        "SmolLM2-135M, 4 bits, one token": (
            quantized.smollm(),
            Job("smollm", models.smollm(), smollm_feeds(1, 127), {}, THREADS),
        ),
        "The same, 128 tokens": (quantized.smollm(), Job("smollm", models.smollm(), smollm_feeds(128, 1), {}, THREADS)),
    }
    rows: list[list[object]] = []
    for title, (path, job) in files.items():
        jobs = {
            name: (engine, replace(job, path=path)) for name, engine in ({"Treadle": engines.treadle} | PEERS).items()
        }
        c = hold({"float32": (engines.treadle, job)} | jobs)
        ratios = [
            f"{c.speed_up('Treadle', other):.2f}" if other in c.times else "failed" for other in ["float32", *PEERS]
        ]
        # A waveform's phase is arbitrary, so its distance from another says nothing.
        errors = ["" if job.name == "kokoro" else f"{c.error(engine):.1e}" for engine in ("Treadle", "ONNX Runtime")]
        rows.append([title, c.times["Treadle"], *ratios, *errors, size_ratio(path)])
    header = [
        "File",
        "Treadle, ms",
        "Over our float32",
        *(f"Over {peer}" for peer in PEERS),
        "Error",
        "ONNX Runtime's",
        "Size",
    ]
    print_table("quantized files", header, rows)


def wide_int16() -> None:
    from wide_models import FAMILIES, onnx_file

    speed_ups, errors = {}, {}
    for name, family in FAMILIES.items():
        feeds = family.feeds()
        calls = {
            each: partial(td.compile(onnx_file(name), dims=family.dims(), threads=THREADS, precision=each).run, feeds)
            for each in ("float32", "int16")
        }
        c = Contest(
            time_side_by_side(calls, 5, 0.05), {each: next(iter(call().values())) for each, call in calls.items()}
        )
        speed_ups[name], errors[name] = c.speed_up("int16", "float32"), c.error("int16")
    slowest = ", ".join(f"{name} {speed_ups[name]:.2f}" for name in sorted(speed_ups, key=lambda n: speed_ups[n])[:4])
    worst = ", ".join(f"{name} {errors[name]:.0e}" for name in sorted(errors, key=lambda n: -errors[n])[:3])
    row: list[object] = [
        f"{statistics.geometric_mean(speed_ups.values()):.2f}",
        slowest,
        f"{statistics.median(errors.values()):.0e}",
        worst,
    ]
    print_table("wide int16", ["Geometric mean", "The least", "Median error", "The greatest"], [row])


def bfloat16() -> None:
    rows: list[list[object]] = []
    for name in ["resnet50", "bert", "vit", "gpt2"]:
        job = job_for(name)
        c = hold(
            {
                "float32": (engines.treadle, job),
                "bfloat16": (engines.treadle, replace(job, options={"precision": "bfloat16"})),
                "OpenVINO": (engines.openvino, replace(job, options={"INFERENCE_PRECISION_HINT": "bf16"})),
            }
        )
        over_peer = c.beside("bfloat16", "OpenVINO")[0]
        rows.append(
            [CASES[name].title, f"{c.speed_up('bfloat16', 'float32'):.2f}", over_peer, f"{c.error('bfloat16'):.1e}"]
        )
    print_table("bfloat16", ["Model", "Over our float32", "Over OpenVINO's", "Error"], rows)
