"""Random legal schedules against the interpreter.

TREADLE_RANDOM_SCHEDULES=first:end runs other seeds.
"""

import contextlib
import functools
import os
import random

import numpy as np
import pytest
import treadle as td

from support import f32

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_SCHEDULES", "0:360").split(":")))


def whole(*shape, dtype="float32"):
    """Sums of these are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def matmul(a, b):
    k = td.reduce_axis(a.shape[1], name="k")
    c = td.compute((a.shape[0], b.shape[1]), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k), name="c")
    return td.nn.relu(c + 1)


def blur(x):
    h, w = x.shape
    rows = td.compute((h, w - 2), lambda i, j: x[i, j] + x[i, j + 1] + x[i, j + 2], name="rows")
    return td.compute((h - 2, w - 2), lambda i, j: rows[i, j] + rows[i + 1, j] + rows[i + 2, j], name="both")


def guarded_and_reversed(x):
    n = x.shape[0]
    twice = td.compute((n,), lambda i: x[i] * 2, name="twice")
    back = td.compute((n,), lambda i: td.where(i > 0, twice[n - i], 0), name="back")
    return td.compute((n, 3), lambda i, j: back[i // 2] + twice[i] * j, name="spread")


def centred(x):
    return x - x.max(1, keepdims=True) + x.sum(1, keepdims=True)


def sparse(data, indices, indptr, x):
    scaled = td.compute(x.shape, lambda i, j: x[i, j] * 2, name="scaled")

    def element(i, j):
        p = td.reduce_axis(indptr[i], indptr[i + 1], name="p")
        return td.sum(data[p] * scaled[indices[p], j], axis=p)

    return td.compute((indptr.shape[0] - 1, x.shape[1]), element, name="y")


def triangular(x):
    def element(i):
        j = td.reduce_axis(i + 1, name="j")
        k = td.reduce_axis(j, i + 1, name="k")
        return td.sum(x[j] * x[k], axis=[j, k], init=i)

    return td.compute(x.shape, element, name="y")


def best_of_each_row(x):
    def better(a, b):
        takes_b = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return td.where(takes_b, b[0], a[0]), td.where(takes_b, b[1], a[1])

    k = td.reduce_axis(x.shape[1], name="k")
    return td.compute(x.shape[:1], lambda i: td.reducer(better, (-np.inf, 99))((x[i, k], k), axis=k), name="best")


def running_sums(x):
    def body(out):
        with td.ir.loop(1, x.shape[0], name="i") as i, td.ir.loop(x.shape[1], name="j") as j:
            out[i, j] = out[i - 1, j] + x[i, j]

    return td.loops(x.shape, "float32", body, name="sums")


KERNELS = [
    (matmul, [whole(13, 20), whole(20, 18)]),
    (lambda a, b: a @ b, [whole(2, 5, 9, dtype="int32"), whole(9, 16, dtype="int32")]),
    (lambda x: td.nn.conv(x, whole(6, 2, 3, 3), whole(6), padding=1, stride=2), [whole(2, 2, 9, 8)]),
    (lambda x: td.nn.max_pool(x, 3, stride=2, padding=1), [whole(1, 3, 8, 9, dtype="float16")]),
    (blur, [whole(11, 21)]),
    (guarded_and_reversed, [whole(37, dtype="int64")]),
    (centred, [whole(9, 35)]),
    (lambda x: (x.T * 2).sum(), [whole(7, 19, dtype="int8")]),
    (sparse, [whole(7), np.array([0, 4, 2, 2, 1, 0, 3], "i4"), np.array([0, 2, 2, 6, 7], "i4"), whole(5, 19)]),
    (
        lambda x, rois: td.vision.roi_pool(x, rois, 2, layout="NHWC"),
        [whole(1, 7, 6, 18), f32([[0, 1, 1, 5, 6], [0, 9, 9, 9, 9], [0, -2, 0, 2, 0]])],
    ),
    (triangular, [whole(12)]),
    (best_of_each_row, [whole(6, 17)]),
    (running_sums, [whole(6, 9)]),
]


@functools.cache
def prepared(index, is_symbolic):
    function, arrays = KERNELS[index]
    inputs = [
        td.input(f"x{i}", (None, *x.shape[1:]) if is_symbolic else x.shape, x.dtype) for i, x in enumerate(arrays)
    ]
    graph = td.Graph(inputs, function(*inputs))
    return graph, arrays, graph._graph.interpret(arrays)


def random_step(s, rng):
    stage = rng.choice(s.stages)
    loops = s.loops(stage)
    anywhere = [loop for other in s.stages for loop in s.loops(other)]
    if not loops:
        return
    position = rng.randrange(len(loops))
    loop = loops[position]

    def stage_a_copy():
        buffer = rng.choice(next(buffers for name, _, buffers in s._schedule.stages if name == stage))
        axis, size = rng.randrange(max(len(buffer.shape), 1)), rng.choice([2, 4])
        maps = [
            None,
            None,
            lambda *i: i[::-1],
            lambda *i: (
                *i[:axis],
                *(d // size for d in i[axis : axis + 1]),
                *i[axis + 1 :],
                *(d % size for d in i[axis : axis + 1]),
            ),
        ]
        s.stage(buffer.name, at=rng.choice([None, loop, loop]), index_map=rng.choice(maps))

    steps = [
        *[lambda: s.split(loop, rng.choice([1, 2, 3, 4, 5, 8, 16]))] * 3,
        *[lambda: s.reorder(*rng.sample(loops, rng.randint(1, len(loops))))] * 2,
        *[lambda: s.compute_at(stage, rng.choice(anywhere))] * 3,
        *[lambda: s.reverse_compute_at(stage, rng.choice(anywhere))] * 3,
        *[stage_a_copy] * 2,
        lambda: s.fuse(*loops[position : position + 2]),
        lambda: s.parallel(loop),
        lambda: s.vectorize(rng.choice([loop, loops[-1]])),
        lambda: isinstance(loop.extent, int) and loop.extent <= 5 and s.unroll(loop),
        lambda: s.peel(loop, first=rng.randrange(3), last=rng.randrange(3)),
        lambda: s.inline(stage),
        lambda: s.decompose_reduction(stage, loop),
        lambda: s.rfactor(loop),
    ]
    rng.choice(steps)()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sample(0.3)
def test_random_schedule(seed):
    rng = random.Random(seed)
    graph, arrays, expected = prepared(seed % len(KERNELS), rng.random() < 0.5)
    traces = []

    def schedule(s):
        wanted = rng.randint(2, 9)
        for _ in range(60):
            if len(s.trace._steps) < wanted:
                with contextlib.suppress(td.Error):
                    random_step(s, rng)
        traces.append(s.trace)

    options = {
        "passes": [td.ir.partition_loops] if rng.random() < 0.2 else [],
        "target": rng.choice(["native", "x86-64-v3"]),
    }
    try:
        results = td.compile(graph, schedule=schedule, **options).run({f"x{i}": x for i, x in enumerate(arrays)})
    finally:
        print(*traces)
    assert any(trace._steps for trace in traces)
    for actual, reference in zip(results.values(), expected, strict=True):
        np.testing.assert_array_equal(actual, reference, strict=True)
