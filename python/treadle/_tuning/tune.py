"""Searching for faster kernels."""

from __future__ import annotations

import numbers
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle._compile import Source
from treadle._compiling.options import Options, Passes, Path, Schedules
from treadle._error import Error, as_path
from treadle._graphs.graph import Graph
from treadle._native import native
from treadle._onnx.source import onnx_source
from treadle._tuning.job import Job


class Progress:
    """Rewrites one line on a terminal, and elsewhere prints about ten."""

    def __init__(self, search: native.Search, budget: float, is_wanted: bool) -> None:
        self._search, self._pause, self._is_wanted, self._shown = search, budget / 10, is_wanted, time.monotonic()

    def show(self, is_last: bool = False) -> None:
        if self._is_wanted and sys.stderr.isatty():
            print(f"\r\x1b[K{self._search.status}", end="\n" * is_last, file=sys.stderr, flush=True)
        elif self._is_wanted and (is_last or time.monotonic() > self._shown + self._pause):
            print(self._search.status, file=sys.stderr, flush=True)
            self._shown = time.monotonic()


def tune(
    source: Source | Callable[[], Graph],
    records: Path,
    *,
    budget: float | str = "5m",
    inputs: Mapping[str, Any] | None = None,
    target: str | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    precision: str = "float32",
    weights: str | None = None,
    padding: str | None = None,
    threads: int | None = None,
    schedule: Schedules = None,
    passes: Passes = (),
    timeout: float | None = None,
    ray_address: str | None = None,
    progress: bool = True,
) -> float:
    """Searches for faster kernels, and returns the model's speed-up in a paired run. Other options are `compile`'s.

    Args:
        source: As for `compile`, or a function that returns a `Graph`.
        records: The file to add to, for `compile(tuning=...)`. The search goes on from what it holds.
        budget: How long to search: seconds, or as in "90s", "5m" and "1h".
        inputs: Samples, by name. Without them they are made up, and every dimension must be pinned.
        timeout: The seconds after which a trial counts as hung. The default is about five times what one should take.
        ray_address: A Ray cluster to time the candidates on. Its nodes must have this machine's kind of CPU.
        progress: Whether to report on standard error.
    """
    start, seconds, path = time.monotonic(), native.parse_duration("the budget", str(budget)), as_path(records)
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
        raise Error(f"timeout must be a positive number of seconds, not {timeout!r}")
    if isinstance(source, str | os.PathLike):
        native.sources_of(onnx_source(source)).require_different_from(path)
    passes = list(passes) if isinstance(passes, Iterator) else passes
    options = Options(
        target, dims, shapes, precision, weights, threads, schedule=schedule, passes=passes, padding=padding
    )
    job = Job(source, options, inputs, timeout and float(timeout))
    bench = job.bench()
    left = seconds - (time.monotonic() - start)
    if ray_address is None:
        search = native.Search(bench, path, left)
        line = Progress(search, seconds, progress)
        while trial := search.next():
            search.report(trial, bench.run(trial))
            line.show()
    else:
        from treadle._tuning.cluster import open_cluster

        with open_cluster(
            ray_address, replace(job, options=replace(options, threads=bench.threads)), seconds
        ) as cluster:
            search = native.Search(bench, path, left)
            line = Progress(search, seconds, progress)
            cluster.run(search, line.show)
    line.show(is_last=True)
    return float(search.speed_up)
