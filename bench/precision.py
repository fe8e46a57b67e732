"""Lower precisions: their speed beside float32 and the peers, and their error on trained weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import engines
import models
import numpy as np
import quantized
import treadle as td
from cases import CASES, GPT2_CACHE, Feeds, ort_session
from engines import Job, Worker
from suite import job_for
from timing import Timing, print_table, sample_side_by_side

TEXT = (
    "A loom holds the warp threads under tension while the weaver passes the weft between them. Pressing a treadle "
    "lifts some of the threads, and the order in which the treadles are pressed decides the pattern of the cloth."
)
BFLOAT16, INT8 = {"precision": "bfloat16"}, {"weights": "int8"}


def real_feeds(name: str) -> Feeds:
    """Photographs and English text, since the error on noise says little."""
    from transformers import AutoTokenizer

    feeds = CASES[name].feeds()
    if "pixel_values" in feeds:
        return {"pixel_values": quantized.images()}
    repository = "openai-community/gpt2" if name == "gpt2" else "google-bert/bert-base-uncased"
    ids = np.array([AutoTokenizer.from_pretrained(repository)(TEXT)["input_ids"]])
    if name == "gpt2":
        model, cache = td.compile(models.gpt2()), [feeds[key][:, :, :0] for key in GPT2_CACHE]
        for position in range(ids.shape[1] - 1):
            cache = model(ids[:, position, None], *cache)[1:]
        return {"input_ids": ids[:, -1:], **dict(zip(GPT2_CACHE, cache, strict=True))}
    return {key: ids if key == "input_ids" else np.full_like(ids, value[0, 0]) for key, value in feeds.items()}


def error_of(actual: Any, expected: Any) -> str:
    return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1e}"


def first_result(path: Path, feeds: Feeds, **options: Any) -> Any:
    return next(iter(td.compile(path, **options).run(feeds).values()))


def compare(jobs: dict[str, tuple[Any, Job]]) -> dict[str, Timing]:
    """The times of the engines that ran."""
    workers = {name: Worker(engine, job) for name, (engine, job) in jobs.items()}
    try:
        return sample_side_by_side(
            {name: worker.sample for name, worker in workers.items() if not worker.failure}, 9, 0.15
        )
    finally:
        for worker in workers.values():
            worker.close()


def narrow_floats() -> None:
    rows: list[list[object]] = []
    for name in ["resnet50", "bert", "vit", "gpt2"]:
        job = job_for(name, 2)
        times = compare(
            {
                "float32": (engines.treadle, job),
                "bfloat16": (engines.treadle, replace(job, options=BFLOAT16)),
                "int8": (engines.treadle, replace(job, options=INT8)),
                "OpenVINO": (engines.openvino, replace(job, options={"INFERENCE_PRECISION_HINT": "bf16"})),
            }
        )
        feeds = real_feeds(name)
        expected = first_result(job.path, feeds)
        rows.append(
            [
                CASES[name].title,
                times["float32"],
                f"{times['float32'].over(times['bfloat16']):.2f}x",
                f"{times['OpenVINO'].over(times['bfloat16']):.2f}x" if "OpenVINO" in times else "failed",
                error_of(first_result(job.path, feeds, **BFLOAT16), expected),
                f"{times['float32'].over(times['int8']):.2f}x",
                error_of(first_result(job.path, feeds, **INT8), expected),
            ]
        )
    header = ["Model", "float32, ms", "bfloat16", "Over OpenVINO's", "Error", "int8 weights", "Error"]
    print_table("bfloat16", header, rows)


def quantized_files() -> None:
    rows: list[list[object]] = []
    for name, form in [("resnet50", "QDQ"), ("resnet50", "QOperator"), ("bert", "dynamic")]:
        job = job_for(name, 2)
        path = quantized.dynamic(name) if form == "dynamic" else quantized.static(name, form)
        peers = {"ONNX Runtime": engines.onnxruntime, "OpenVINO": engines.openvino}
        times = compare(
            {"float32": (engines.treadle, job)}
            | {
                title: (engine, replace(job, path=path))
                for title, engine in ({"int8": engines.treadle} | peers).items()
            }
        )
        feeds = real_feeds(name)
        expected = first_result(getattr(models, name)(), feeds)
        ratios = [
            f"{times[other].over(times['int8']):.2f}x" if other in times else "failed" for other in ["float32", *peers]
        ]
        results = first_result(path, feeds), ort_session(path, 2, {}).run(None, feeds)[0]
        rows.append([f"{CASES[name].title}, {form}", times["int8"], *ratios, *(error_of(r, expected) for r in results)])
    header = [
        "Model",
        "Treadle, ms",
        "Over our float32",
        "Over ONNX Runtime",
        "Over OpenVINO",
        "Error",
        "ONNX Runtime's",
    ]
    print_table("int8", header, rows)


def precision() -> None:
    narrow_floats()
    quantized_files()
