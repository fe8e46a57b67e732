"""The steps of docs/tutorial.md, which take a matrix product from naive to fast."""

import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import treadle as td

M, K, N = 128, 768, 3072
WEIGHT = np.random.default_rng(0).standard_normal((K, N), np.float32)
# The tile's sums take three quarters of AVX2's vector registers. For AVX-512, take 8 by 48 and the target "native".
ROWS, COLUMNS = 4, 24
TARGET = "x86-64-v3" if platform.machine() == "x86_64" else "native"


def make_graph() -> td.Graph:
    a, b = td.input("a", (M, K)), td.constant(WEIGHT, name="b")
    k = td.reduce_axis(K, name="k")
    return td.Graph([a], [td.compute((M, N), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k), name="c")])


def naive(s: td.Schedule) -> None:
    s.reorder(*s.loops("c"))


def tile(s: td.Schedule) -> None:
    i, j, k = s.loops("c")
    io, ii = s.split(i, ROWS)
    jo, ji = s.split(j, COLUMNS)
    s.reorder(jo, io, k, ii, ji)


def vectorize(s: td.Schedule) -> None:
    s.unroll("i.inner")
    s.vectorize("j.inner")


def hold_in_registers(s: td.Schedule) -> None:
    rows, columns = s.loops(s.stage("c", at="i.outer"))[-2:]
    s.unroll(rows)
    s.vectorize(columns)


def pack(s: td.Schedule) -> None:
    s.stage("b", index_map=lambda k, j: (j // COLUMNS, k, j % COLUMNS))


def thread(s: td.Schedule) -> None:
    s.parallel("j.outer")


STEPS: list[Callable[[td.Schedule], None]] = [naive, tile, vectorize, hold_in_registers, pack, thread]


def compile_steps(count: int = len(STEPS), **options: Any) -> td.Model:
    return td.compile(make_graph(), schedule=lambda s: [step(s) for step in STEPS[:count]], target=TARGET, **options)


def main() -> None:
    a = np.random.default_rng(1).standard_normal((M, K), np.float32)
    models = {step.__name__: compile_steps(count) for count, step in enumerate(STEPS, 1)}
    for name, model in (models | {"no schedule": td.compile(make_graph(), target=TARGET)}).items():
        times = []
        for _ in range(3):
            start = time.perf_counter()
            model(a)
            times.append(time.perf_counter() - start)
        print(f"{name:18} {2 * M * K * N / min(times) / 1e9:6.1f} GFLOP/s")


if __name__ == "__main__":
    main()
