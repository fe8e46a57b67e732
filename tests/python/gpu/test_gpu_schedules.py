"""Users' own GPU kernels: bound loops, shared memory and atomics."""

import devices
import numpy as np
import pytest
import treadle as td

from support import assert_close, assert_equal, normal


def matmul(m="m"):
    a, b, k = td.input("a", (m, 50)), td.input("b", (50, 70)), td.reduce_axis(50, name="k")
    return td.Graph([a, b], [td.compute((m, 70), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k), name="c")])


def tiled(s):
    i, j, k = s.loops("c")
    (io, ii), (jo, ji), (ko, ki) = s.split(i, 16), s.split(j, 16), s.split(k, 16)
    s.reorder(io, jo, ko, ii, ji, ki)
    for loop, axis in [(io, "blockIdx.y"), (jo, "blockIdx.x"), (ii, "threadIdx.y"), (ji, "threadIdx.x")]:
        s.bind(loop, axis)
    for copy in [s.stage("a", at=ko), s.stage("b", at=ko), s.stage("c", at=jo)]:
        *_, row, column = s.loops(copy)
        s.bind(row, "threadIdx.y")
        s.bind(column, "threadIdx.x")


def run(graph, gpu, *arrays, **options):
    model = td.compile(graph, target=gpu, **options)
    feeds = {info.name: array for info, array in zip(model.inputs, arrays, strict=True)}
    assert {row.device for row in model.profile(feeds, runs=1)} == {gpu}
    return model(*arrays)


def test_tiles_in_shared_memory_and_sums_in_registers(gpu):
    traces = []
    a, b = normal(37, 50), normal(50, 70)
    assert_close(run(matmul(), gpu, a, b, schedule=lambda s: (tiled(s), traces.append(s.trace.to_json()))), a @ b)
    assert_close(run(matmul(), gpu, a[:1], b, schedule=td.Trace.from_json(traces[0])), a[:1] @ b)
    body = devices.source_of(matmul(), gpu, schedule=tiled).partition("\nKERNEL(256,")[2]
    assert (body.count("SHARED("), body.count("BARRIER;")) == (2, 2)
    with pytest.raises(td.Error, match=r"step 5 of the trace: .* the target is a CPU"):
        td.compile(matmul(), schedule=td.Trace.from_json(traces[0]))


@pytest.mark.parametrize("seed", range(24))
def test_random_bindings_are_right_or_refused(seed, gpu):
    rng = np.random.default_rng(seed)

    def pick(items):
        return items[rng.integers(len(items))]

    def schedule(s):
        (io, ii), (jo, ji), (ko, ki) = (s.split(loop, pick([2, 5, 8, 32])) for loop in s.loops("c"))
        inner = [ko, ki]
        at = rng.integers(3)
        s.reorder(io, jo, *inner[:at], ii, ji, *inner[at:])
        axes = [f"{kind}.{axis}" for kind in ("blockIdx", "threadIdx") for axis in rng.permutation(list("xyz"))[:2]]
        for loop, axis in zip([io, jo, ii, ji], axes, strict=True):
            if loop is io or rng.random() < 0.8:
                s.bind(loop, axis)
        for name in rng.permutation(list("abc"))[: rng.integers(4)]:
            copy = s.stage(name, at=pick([jo, ji] if name == "c" and at == 0 else [jo] if name == "c" else [jo, ko]))
            if rng.random() < 0.7:
                s.bind(s.loops(copy)[-1], pick(axes[2:]))

    a, b = normal(37, 50), normal(50, 70)
    try:
        model = td.compile(matmul(pick(["m", 37])), target=gpu, schedule=schedule)
    except td.Error as error:
        refusal = str(error)
    else:
        return assert_close(model(a, b), a @ b)
    assert any(reason in refusal for reason in ("is inside loop", "bound to that already", "holds other work"))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("fold", ["sum", "max"])
def test_an_atomic_reduction(fold, dtype, gpu):
    def schedule(s):
        outer, inner = s.split("k", 64)
        s.bind(outer, "blockIdx.x", atomic=True)
        s.bind(inner, "threadIdx.x", atomic=True)

    x, k = td.input("x", ("n",), dtype), td.reduce_axis("n", name="k")
    graph = td.Graph([x], [td.compute((), lambda: getattr(td, fold)(x[k], axis=k))])
    values = (normal(3001) * 100).round().astype(dtype)
    assert run(graph, gpu, values, schedule=schedule) == getattr(np, fold)(values)


def histogram(x):
    def body(counts):
        with td.ir.loop((x.shape[0] + 255) // 256, kind="blockIdx.x") as block:
            own = td.ir.alloc((16,), "int32")
            with td.ir.loop(256, kind="threadIdx.x") as t, td.ir.when(block * 256 + t < x.shape[0]):
                td.ir.atomic(own, [x[block * 256 + t]], 1)
            with td.ir.loop(16, kind="threadIdx.x") as t:
                td.ir.atomic(counts, [t], own[t])

    return td.Graph([x], [td.loops((16,), "int32", body)])


def test_loops_by_hand_run_on_a_gpu_and_on_a_cpu(gpu):
    graph, values = histogram(td.input("x", ("n",), "int64")), np.random.default_rng(0).integers(16, size=2000)
    assert_equal(run(graph, gpu, values), np.bincount(values).astype("i4"))
    assert_equal(td.compile(graph)(values), np.bincount(values).astype("i4"))
    with pytest.raises(td.Error, match="from index 16 to 16 on axis 0, whose size is 16"):
        td.compile(graph, target=gpu)(np.r_[values, 16])


def test_more_threads_and_shared_memory_than_a_block_has(gpu):
    def schedule(s):
        i, j = s.loops("y")
        s.bind(i, "blockIdx.x")
        s.bind(j, "threadIdx.x")
        s.bind(s.loops(s.stage("x", at=i))[-1], "threadIdx.x")

    x = td.input("x", (3, 20000))
    graph = td.Graph([x], [td.compute(x.shape, lambda i, j: x[i, j] + x[i, 19999 - j], name="y")])
    values = normal(3, 20000)
    assert_equal(run(graph, gpu, values, schedule=schedule), values + values[:, ::-1])


def test_the_copies_of_a_peeled_loop_each_get_their_own_memory(gpu):
    x, values = td.input("x", (2, 8, 8)), normal(2, 8, 8)

    def body(out):
        with td.ir.loop(2, kind="blockIdx.x") as b, td.ir.loop(8, name="row") as i:
            held = td.ir.alloc((8,), "float32")
            held[0] = x[b, i, 0]
            with td.ir.when(i > 0), td.ir.loop(8, kind="threadIdx.x") as j:
                held[j] = x[b, i, j]
            with td.ir.loop(8) as j:
                out[b, i] = out[b, i] + held[j]

    graph, passes = td.Graph([x], [td.loops((2, 8), "float32", body)]), [lambda k: td.ir.peel_loop(k, "row", first=1)]
    assert_close(run(graph, gpu, values, passes=passes), np.c_[values[:, 0, :1], values[:, 1:].sum(axis=2)])


def test_barriers_in_a_block_that_may_have_nothing_to_do(gpu):
    def schedule(s):
        i, j = s.loops("d")
        outer, inner = s.split(j, 3)
        s.compute_at("m", inner)
        s.reorder(inner, i)
        s.bind(s.fuse(inner, outer), "blockIdx.y")
        s.peel(i, first=1)
        s.bind("r", "threadIdx.x", atomic=True)

    a, r, values = td.input("a", (13, 11)), td.reduce_axis(11, name="r"), normal(13, 11)
    m = td.compute((13,), lambda i: td.max(a[i, r], axis=r), name="m")
    graph = td.Graph([a], [td.compute((13, 11), lambda i, j: a[i, j] - m[i], name="d")])
    assert_equal(run(graph, gpu, values, schedule=schedule), values - values.max(1, keepdims=True))


def test_a_schedule_that_binds_nothing_runs_on_the_cpu(gpu):
    model = td.compile(matmul(), target=gpu, schedule=lambda s: s.parallel("i"))
    a, b = normal(37, 50), normal(50, 70)
    assert_close(model(a, b), a @ b)
    assert [row.device for row in model.profile({"a": a, "b": b}, runs=1)] == ["cpu"]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda s: s.bind("k", "threadIdx.x"), "is a reduction; use rfactor first, or atomic=True"),
        (lambda s: s.bind("i", "warp"), "an axis is blockIdx or threadIdx"),
        (lambda s: [s.bind(loop, "threadIdx.x") for loop in "ij"], 'has loop "i" bound to that already'),
        (
            lambda s: (s.bind("i", "threadIdx.x"), s.bind("j", "blockIdx.x")),
            "is outside a loop that is bound to blocks",
        ),
        (lambda s: (s.bind("i", "blockIdx.x"), s.split("i", 2)), "is already .* bound"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_illegal_bindings(schedule, message):
    with pytest.raises(td.Error, match=message):
        td.compile(matmul(), target="opencl", schedule=schedule)
