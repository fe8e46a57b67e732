"""Timing candidates on the nodes of a Ray cluster."""

from __future__ import annotations

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle._error import Error, quoted
from treadle._graphs.graph import Graph
from treadle._native import native
from treadle._tuning.job import Job

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise Error("ray_address needs Ray; install treadle[ray]") from None


_MOST_LOSSES = 3  # Of workers in a row, after which a node is given up.
_PROBE_SECONDS = 60


class TuningWorker:
    """An actor. It holds all of its node's CPUs, so nothing else of Ray's runs beside a candidate."""

    def prepare(self, job: Job, contents: bytes | None) -> None:
        try:
            self._bench = replace(job, source=contents or job.source).bench()
        except Error:
            if contents is None:
                raise
            # A model with external data has to be at the same path on every node.
            self._bench = job.bench()

    def run(self, trial: str) -> str:
        return str(self._bench.run(trial))


def _on(node: dict[str, Any]) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}


def _this_cpu() -> str:
    return str(native.this_cpu())


def _matching_nodes(threads: int) -> list[dict[str, Any]]:
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    probes = [ray.remote(_this_cpu).options(num_cpus=0, **_on(node)).remote() for node in nodes]
    matching, reasons = [], []
    for node, probe in zip(nodes, probes, strict=True):
        try:
            cpu, cores = ray.get(probe, timeout=_PROBE_SECONDS), node["Resources"]["CPU"]
            fault = f'its CPU is "{cpu}"' if cpu != _this_cpu() else f"it has {cores:g} CPUs" if cores < threads else ""
        except ray.exceptions.RayError as error:
            fault = str(error).strip().splitlines()[-1]
        if fault:
            reasons.append(f"{node['NodeManagerAddress']} ({fault})")
        else:
            matching.append(node)
    wanted = f'{threads} CPUs of the kind "{_this_cpu()}"'
    if not matching:
        raise Error(f"no node of the Ray cluster has {wanted}: {', '.join(reasons) or 'none has any CPU'}")
    if reasons:
        warnings.warn(f"tuning needs {wanted}, so it leaves out {', '.join(reasons)}", stacklevel=2)
    return matching


class Cluster:
    """A worker on each matching node, with one trial at a time. A lost worker is replaced, and costs only its trial."""

    def __init__(self, job: Job, seconds: float) -> None:
        is_path = isinstance(job.source, str | os.PathLike)
        self._contents = ray.put(Path(job.source).read_bytes() if is_path else None)
        self._job = ray.put(replace(job, source=os.path.abspath(job.source)) if is_path else job)
        self._patience, self._last_heard = seconds + _PROBE_SECONDS, time.monotonic()
        self._nodes = {node["NodeID"]: node for node in _matching_nodes(job.options.threads or 1)}
        self._workers: dict[str, Any] = {}
        self._idle: list[str] = []
        self._tasks: dict[Any, tuple[str, str]] = {}  # The node, and the trial unless it is still preparing.
        self._losses: Counter[str] = Counter()

    def close(self) -> None:
        for worker in self._workers.values():
            ray.kill(worker)

    def start(self) -> None:
        """Returns once a worker is ready."""
        for name in self._nodes:
            self._start(name)
        while not self._idle:
            self._wait(None)

    def run(self, search: native.Search, show: Callable[[], None]) -> None:
        while True:
            while self._idle and (trial := search.next()):
                name = self._idle.pop(0)
                self._tasks[self._workers[name].run.remote(trial)] = name, trial
            if self._idle and not self._has_trials():
                return
            self._wait(search)
            show()

    def _has_trials(self) -> bool:
        return any(trial for _, trial in self._tasks.values())

    def _wait(self, search: native.Search | None) -> None:
        if not self._has_trials() and time.monotonic() > self._last_heard + self._patience:
            raise Error("no node of the Ray cluster had all its CPUs free in time; the records so far are kept")
        for task in ray.wait(list(self._tasks), timeout=1)[0]:
            self._last_heard = time.monotonic()
            self._finish(task, search)

    def _start(self, name: str) -> None:
        node = self._nodes[name]
        worker = ray.remote(TuningWorker).options(num_cpus=node["Resources"]["CPU"], **_on(node)).remote()
        self._workers[name] = worker
        self._tasks[worker.prepare.remote(self._job, self._contents)] = name, ""

    def _finish(self, task: object, search: native.Search | None) -> None:
        name, trial = self._tasks.pop(task)
        results = ""
        try:
            results = ray.get(task)
        except ray.exceptions.RayError as error:
            ray.kill(self._workers.pop(name))
            self._losses[name] += 1
            if self._losses[name] < _MOST_LOSSES:
                self._start(name)
            elif not self._workers:
                addresses = quoted(node["NodeManagerAddress"] for node in self._nodes.values())
                raise Error(f"the workers on {addresses} all failed; the records so far are kept: {error}") from None
        else:
            self._idle.append(name)
            self._losses[name] *= not trial
        if trial and search:
            search.report(trial, results)


@contextmanager
def open_cluster(address: str, job: Job, seconds: float) -> Iterator[Cluster]:
    """A connection to Ray that the caller has already made is used as it is, and left open."""
    if isinstance(job.source, Graph) or type(job.source).__name__ == "ExportedProgram":
        raise Error("a graph cannot be sent to Ray's nodes; give an ONNX model, or a function that returns the graph")
    is_ours = not ray.is_initialized()
    try:
        if is_ours:
            try:
                ray.init(address=address, log_to_driver=False)
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise Error(f'cannot reach a Ray cluster at "{address}": {error}') from None
        try:
            cluster = Cluster(job, seconds)
        except TypeError as error:
            raise Error(f"the source, its schedule or its inputs cannot be sent to Ray's nodes: {error}") from None
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.close()
    finally:
        if is_ours:
            ray.shutdown()
