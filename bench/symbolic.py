"""What it costs to leave a model's sizes symbolic."""

import statistics
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import models
import treadle as td
from cases import CASES
from timing import print_table, relative_error, time_side_by_side


def compile_twice(path: Path, dims: Mapping[str, int]) -> tuple[td.Model, float]:
    """The model, and the shorter time of two cold compiles."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        model = td.compile(path, dims=dims, threads=2)
        seconds.append(time.perf_counter() - start)
    return model, min(seconds)


def symbolic() -> None:
    rows: list[list[object]] = []
    ratios = []
    for name, case in CASES.items():
        path, feeds = getattr(models, name)(), case.feeds()
        pinned, pinned_seconds = compile_twice(path, case.dims())
        free, free_seconds = compile_twice(path, {})
        calls = {"pinned": pinned, "symbolic": free}
        actual, expected = (next(iter(model.run(feeds).values())) for model in (free, pinned))
        relative_error(actual, expected, case.tolerance)
        times = time_side_by_side({kind: partial(model.run, feeds) for kind, model in calls.items()}, 7, 0.1)
        ratios.append([times["symbolic"].over(times["pinned"]), free_seconds / pinned_seconds])
        rows.append([case.title, *(f"{ratio:.2f}" for ratio in ratios[-1])])
    means = [f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*ratios, strict=True)]
    print_table("symbolic", ["Model", "Time to run", "Time to compile"], [*rows, ["**Geometric mean**", *means]])
