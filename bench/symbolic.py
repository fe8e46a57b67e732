"""What it costs to leave a model's sizes symbolic, and what a second thread gains."""

import statistics
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import models
import treadle as td
from cases import CASES
from timing import print_table, relative_error, time_side_by_side


def compile_twice(path: Path, dims: Mapping[str, int], threads: int = 2) -> tuple[td.Model, float]:
    """The model, and the shorter time of two cold compiles."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        model = td.compile(path, dims=dims, threads=threads)
        seconds.append(time.perf_counter() - start)
    return model, min(seconds)


def symbolic() -> None:
    rows: list[list[object]] = []
    ratios = []
    for name, case in CASES.items():
        path, feeds = getattr(models, name)(), case.feeds()
        pinned, pinned_seconds = compile_twice(path, case.dims())
        free, free_seconds = compile_twice(path, {})
        alone = td.compile(path, dims=case.dims(), threads=1)
        calls = {"pinned": pinned, "symbolic": free, "alone": alone}
        actual, expected = (next(iter(model.run(feeds).values())) for model in (free, pinned))
        relative_error(actual, expected, case.tolerance)
        times = time_side_by_side({kind: partial(model.run, feeds) for kind, model in calls.items()}, 7, 0.1)
        pinned_time = times["pinned"]
        own = [times["symbolic"].over(pinned_time), free_seconds / pinned_seconds, times["alone"].over(pinned_time)]
        ratios.append(own)
        rows.append([case.title, f"{pinned_seconds:.1f}", *(f"{ratio:.2f}" for ratio in own)])
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True)]
    header = ["Model", "Pinned compile (s)", "Symbolic: run", "Symbolic: compile", "1 thread: run"]
    print_table("symbolic", header, [*rows, ["**Geometric mean**", "", *means]])
