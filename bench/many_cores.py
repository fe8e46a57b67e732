"""How a call would scale over more cores than this machine has, simulated from the times of its tasks."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import models
import numpy as np
import treadle as td
from cases import CASES
from timing import print_table

CORES = (16, 64)
# What it is assumed to cost for so many threads to start a parallel loop and to end it, in seconds.
MEETING = {1: 0.0, 16: 2e-6, 64: 4e-6}

Call = Callable[[], object]


def simulated_seconds(model: td.Model, call: Call, cores: int) -> dict[str, float]:
    """By kernel. Each kernel call counts with its median over several runs."""
    runs = [model._native.simulate(cores, call) for _ in range(9)]
    medians = np.median([[seconds + loops * MEETING[cores] for _, _, seconds, loops in run] for run in runs], axis=0)
    by_kernel: dict[str, float] = {}
    for (name, *_), seconds in zip(runs[0], medians, strict=True):
        by_kernel[name] = by_kernel.get(name, 0) + seconds
    return by_kernel


def decoding(past: int) -> tuple[td.Model, Call]:
    import generation

    fast = generation.compiled(generation.language_model("SmolLM2-360M"), 4)
    engine, ids = generation.Treadle(fast), generation.text_ids(past)
    engine.generate(ids, 1)

    def step() -> None:
        engine.rewind(past)
        engine.generate(ids[:1], 1)

    return fast.step, step


def subjects() -> Iterator[tuple[str, td.Model, Call]]:
    for name in ("resnet50", "bert"):
        case = CASES[name]
        model = td.compile(getattr(models, name)(), dims=case.dims())
        yield case.title, model, partial(model, **case.feeds())
    yield "SmolLM2-360M in 4 bits, one token after 512", *decoding(512)


def many_cores() -> None:
    rows: list[list[object]] = []
    for title, model, call in subjects():
        alone = simulated_seconds(model, call, 1)
        row: list[object] = [title]
        for cores in CORES:
            shared = simulated_seconds(model, call, cores)
            row += [f"{sum(shared.values()) * 1e3:.2f}", f"{sum(alone.values()) / cores / sum(shared.values()):.0%}"]
            losses = Counter({name: shared[name] - alone[name] / cores for name in alone})
            print(f"{title} on {cores} cores loses most in:", file=sys.stderr)
            for name, loss in losses.most_common(8):
                print(f"  {loss * 1e6:7.0f} us, at {alone[name] / cores / shared[name]:4.0%}  {name}", file=sys.stderr)
        rows.append(row)
    print_table("many_cores", ["Model", "16 cores, ms", "Efficiency", "64 cores, ms", "Efficiency"], rows)
