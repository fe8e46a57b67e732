"""What a minute of tuning gains on each model, and on a kernel of one's own."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import models
import treadle as td
from cases import CASES
from timing import print_table, relative_error, time_side_by_side

BUDGET = "1m"


def counts(records: Path) -> list[object]:
    """Of the candidates that were tried, and of the kernels that keep one."""
    lines = [json.loads(line) for line in records.read_text().splitlines()]
    kept = {line["kernel"]: line["picks"] for line in lines if line["status"] == "kept"}
    tried = {(line["kernel"], str(line["picks"])) for line in lines if line["picks"]}
    return [len(tried), f"{sum(map(bool, kept.values()))} of {len({line['kernel'] for line in lines})}"]


def tune_model(name: str, folder: str) -> list[object]:
    case, path, records = CASES[name], getattr(models, name)(), Path(folder, f"{name}.jsonl")
    feeds = case.feeds()
    td.tune(path, records, budget=BUDGET, inputs=feeds, dims=case.dims(), threads=2, progress=False)
    calls = {
        kind: partial(td.compile(path, dims=case.dims(), threads=2, tuning=tuning).run, feeds)
        for kind, tuning in [("untuned", None), ("tuned", records)]
    }
    expected, actual = (next(iter(call().values())) for call in calls.values())
    relative_error(actual, expected, case.tolerance)
    times = time_side_by_side(calls, rounds=31, block_seconds=0.05)
    return [case.title, *counts(records), f"{times['untuned'].over(times['tuned']):.2f}x"]


def tune_own_kernel(folder: str) -> list[object]:
    example, records = models.example("tune_block_sparse"), Path(folder, "own.jsonl")
    inputs = example.make_inputs()
    options: dict[str, Any] = {"schedule": {"y": example.schedule}, "threads": 2}
    td.tune(example.make_graph, records, budget="30s", inputs=inputs, progress=False, **options)
    calls = [partial(td.compile(example.make_graph(), tuning=t, **options), *inputs.values()) for t in (None, records)]
    relative_error(calls[1]().reshape(example.TOKENS, -1), inputs["x"] @ inputs["w"].T)
    times = time_side_by_side({"untuned": calls[0], "tuned": calls[1]})
    return ["The block-sparse example, 30 s", *counts(records), f"{times['untuned'].over(times['tuned']):.2f}x"]


def tuning() -> None:
    """The records are left in TREADLE_BENCH_RECORDS, if that names a folder."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, rows = os.environ.get("TREADLE_BENCH_RECORDS", temporary), []
        for name in [*CASES, None]:
            rows.append(tune_model(name, folder) if name else tune_own_kernel(folder))
            print(*rows[-1], sep=" | ", flush=True)
    print_table("tuning", ["Model", "Candidates", "Kernels changed", "Speed-up"], rows)
