import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import treadle as td

from support import assert_close, assert_equal, f32, model_of, node, normal

A, B = normal(12, 32), normal(32, 16) + 1


def matmul(dtype="float32"):
    a, b, k = td.input("a", A.shape, dtype), td.input("b", B.shape, dtype), td.reduce_axis(32, name="k")
    c = td.compute((12, 16), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k), name="c")
    return td.Graph([a, b], [td.compute((12, 16), lambda i, j: c[i, j] + 1, name="d")])


def check(schedule):
    """Returns the loops."""
    assert_close(td.compile(matmul(), schedule=schedule)(A, B), A @ B + 1)
    return str(td.lower(matmul(), schedule=schedule))


def test_an_untouched_kernel_gets_the_automatic_schedule():
    assert check(lambda s: s.loops("c")) == str(td.lower(matmul()))


def test_stages_share_loops_and_temporaries_shrink():
    def schedule(s):
        i, j, k = s.loops("c")
        io, ii = s.split(i, 4)
        ko, ki = s.split(k, 8)
        s.reorder(io, ko, ii, j, ki)
        s.reverse_compute_at("d", io)
        s.stage("b", at=ko)
        assert s.stages == ["b.staged", "c", "d"]

    text = check(schedule)
    assert "alloc c: float32[4, 16]" in text
    assert "alloc b.staged: float32[8, 16]" in text


def test_tails_through_two_rfactors():
    def schedule(s):
        outer, inner = s.split("k", 8)
        partial = s.rfactor(inner)
        s.vectorize(inner)
        s.rfactor(s.split(outer, 2)[1])
        assert s.stages == [f"{partial}.partial", partial, "total"]

    x, k = td.input("x", (129,)), td.reduce_axis(129, name="k")
    graph = td.Graph([x], [td.compute((), lambda: td.sum(x[k], axis=k), name="total")])
    assert td.compile(graph, schedule={"total": schedule})(np.arange(129, dtype="f4")) == 8256


def test_a_schedule_reaches_an_imported_convolution():
    def schedule(s):
        assert [loop.name for loop in s.loops("features")] == ["n", "co", "h", "w", "ci", "kh", "kw"]
        _n, co, h, w, *window = s.loops("features")
        s.reorder(h, w, *window, co)
        s.vectorize(co)
        s.compute_at("pad", h)

    nodes = [node("Conv", "x w", "features", pads=[1] * 4), node("Relu", "features")]
    source = model_of(nodes, {"x": ("n", 3, 8, 8)}, constants={"w": normal(5, 3, 3, 3)})
    x = normal(2, 3, 8, 8)
    assert_close(td.compile(source, schedule={"features": schedule})(x), td.compile(source)(x))
    with pytest.raises(td.Error, match='no kernel computes "feature"; the computed tensors are "pad", "features"'):
        td.compile(source, schedule={"feature": schedule})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s: s.vectorize("k"), 'vectorize.k.: loop "k" is a reduction; use rfactor first'),
        (lambda s: s.parallel("k"), 'loop "k" is a reduction; use rfactor first'),
        (lambda s: s.split("h", 2), 'has no loop "h"; its loops are i, j, k, i, j'),
        (lambda s: s.split("i", 2), 'the stages "c", "d" each have a loop "i"'),
        (lambda s: s.split("k", 0), "must be positive"),
        (lambda s: s.fuse(*s.loops("c")), "only one of the loops is a reduction"),
        (lambda s: s.reorder(s.loops("d")[0], "k"), "different stages"),
        (lambda s: s.inline("c"), "a reduction cannot be inlined"),
        (lambda s: s.inline("d"), "the caller need its result"),
        (lambda s: s.reverse_compute_at("d", "k"), "has not finished an element"),
        (lambda s: s.rfactor(s.loops("c")[0]), "is not a reduction"),
        (lambda s: s.stage("b", index_map=lambda k, j: (k, j % 4)), "a place of its own"),
        (lambda s: s.stage("b", index_map=lambda k, j: (k + j, j)), "must have the form"),
        (lambda s: s.loops("e"), 'no stage "e"; its stages are "c", "d"'),
        (lambda s: s.bind("k", "threadIdx.x"), "the target is a CPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_illegal_step_is_refused_and_changes_nothing(step, message):
    def schedule(s):
        before = str(s)
        with pytest.raises(td.Error, match=message):
            step(s)
        assert (str(s), s.trace.to_json()) == (before, td.Trace().to_json())

    td.lower(matmul(), schedule=schedule)


def test_a_trace_saves_and_replays(tmp_path):
    def schedule(s):
        i, j, k = s.loops("c")
        s.decompose_reduction("c", i)
        s.peel(s.split(k, 5)[0], last=1)
        s.stage("b", index_map=lambda k, j: (j // 8, k, j % 8))
        s.parallel(s.fuse(i, j))
        s.trace.save(tmp_path / "trace.json")

    text = check(schedule)
    saved = (tmp_path / "trace.json").read_text()
    assert saved.startswith('{"format": "treadle-schedule", "version": 1,')
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "trace.json").write_text(saved, encoding, newline="\r\n")
        assert check({"c": td.Trace.load(tmp_path / "trace.json")}) == text
    for change, message in [
        (('"version": 1', '"version": 2'), "version 2"),
        (('"k"', '"z"'), 'step 2 of the trace: .* no loop "z"'),
        (('"factor": 5', '"factor": "five"'), "step 2 of the trace is not valid"),
        (("]}\n", ""), "not a schedule trace"),
    ]:
        with pytest.raises(td.Error, match=message):
            check(td.Trace.from_json(saved.replace(*change)))


def outer_product(update, reset=None, columns=8):
    a, b, k = td.input("a", (4, 2)), td.input("b", (2, columns)), td.reduce_axis(2)
    return td.Intrinsic(
        "tile", td.compute((4, columns), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k)), update=update, reset=reset
    )


def tensorized(intrinsic, columns=8, stage=False):
    def schedule(s):
        i, j, k = s.loops("c")
        (io, ii), (jo, ji), (ko, ki) = s.split(i, 4), s.split(j, columns), s.split(k, 2)
        s.reorder(io, jo, ko, ii, ji, ki)
        if stage:
            s.reverse_compute_at("d", jo)
        s.tensorize(ii, intrinsic)

    return schedule


def by_loops(out, a, b):
    with td.ir.loop(2) as k, td.ir.loop(4, kind="unrolled") as i, td.ir.loop(8, kind="vectorized") as j:
        out[i, j] += a[i, k] * b[k, j]


def by_llvm(out, a, b):
    fma = td.LLVMIntrinsic("llvm.fma.v8f32", lanes=8)
    for i in range(4):
        for k in range(2):
            row = b[k].load()
            out[i].store(td.call(fma, row * 0 + a[i, k], row, out[i].load(), dtype="float32"))


def by_python(*views):
    return td.call(lambda out, a, b: np.add(out, a @ b, out=out), *views)


@pytest.mark.parametrize("update", [by_loops, by_llvm, by_python])
@pytest.mark.parametrize("reset", [None, lambda out: [out[i].store(0) for i in range(4)] and None])
@pytest.mark.parametrize("stage", [False, True])
def test_tensorize(update, reset, stage):
    assert "strides(" in check(tensorized(outer_product(update, reset), stage=stage))


def test_a_mismatch_shows_both_sides():
    with pytest.raises(
        td.Error, match=r'(?s)"j.inner" has the extent 4, not 8\nexpected:\n.*range\(8\).*found:\n.*range\(4\)'
    ):
        check(tensorized(outer_product(by_loops), columns=4))
    with pytest.raises(td.Error, match="is float64, not float32"):
        td.lower(matmul("float64"), schedule=tensorized(outer_product(by_loops)))


@pytest.mark.parametrize("reset", [None, lambda out: [out[i].store(0) for i in range(4)] and None])
@pytest.mark.parametrize("stage", [False, True])
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_partial_tiles_run_as_loops(reset, stage, is_symbolic, monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")
    tiles = []

    def multiply(out, a, b):
        tiles.append(out.shape)
        out += a @ b

    m, n, depth = ("m", "n", "depth") if is_symbolic else (9, 21, 5)
    a, b, k = td.input("a", (m, depth)), td.input("b", (depth, n)), td.reduce_axis(depth, name="k")
    c = td.compute((m, n), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k), name="c")
    graph = td.Graph([a, b], [td.compute((m, n), lambda i, j: c[i, j] + 1, name="d")])
    intrinsic = outer_product(lambda *views: td.call(multiply, *views), reset)
    model = td.compile(graph, schedule=tensorized(intrinsic, stage=stage))
    for m, n, depth in [(9, 21, 5), *[(8, 16, 4), (3, 7, 1), (4, 15, 3), (5, 8, 0)] * is_symbolic]:
        tiles.clear()
        a, b = normal(m, depth), normal(depth, n) + 1
        assert_close(model(a, b), a @ b + 1)
        assert len(tiles) == (m // 4) * (n // 8) * (depth // 2)


def test_the_tail_of_a_loaded_extent():
    part, j = td.input("part", (4,)), td.reduce_axis(4)
    add = td.Intrinsic(
        "add",
        td.compute((1,), lambda i: td.sum(part[j], axis=j)),
        update=lambda out, part: td.call(lambda out, part: np.add(out, part.sum() + 100, out=out), out, part),
    )
    x, ends = td.input("x", (11,)), td.input("ends", ("n",), "int64")

    def prefix(i):
        k = td.reduce_axis(0, ends[i], name="k")
        return td.sum(x[k], axis=k)

    graph = td.Graph([x, ends], [td.compute(ends.shape, prefix, name="y")])
    model = td.compile(graph, schedule={"y": lambda s: s.tensorize(s.split("k", 4)[1], add)})
    # The intrinsic adds 100 to mark each whole tile.
    assert model(np.ones(11, "f4"), np.arange(12)).tolist() == [n + n // 4 * 100 for n in range(12)]


def test_a_guard_that_is_not_linear_in_the_tile_is_refused():
    def schedule(s):
        s.tensorize(s.split(s.fuse(s.split("i", 5)[1], "j"), 8)[1], copy)

    x, part = td.input("x", (12, 3)), td.input("part", (8,))
    copy = td.Intrinsic("copy", td.compute((8,), lambda i: part[i] * 2), update=lambda out, part: None)
    with pytest.raises(td.Error, match="does not tell whole tiles from partial ones"):
        td.lower(td.Graph([x], [td.compute(x.shape, lambda i, j: x[i, j] * 2)]), schedule=schedule)


@pytest.mark.parametrize("splits", [False, True])
def test_a_loop_of_one_iteration_in_the_description_is_optional(splits):
    def update(out, a, b):
        out[0].store(out[0].load() + b[0].load() * a[0, 0])

    def schedule(s):
        i, j, k = s.loops("c")
        jo, ji = s.split(j, 8)
        if splits:
            (_, ii), (ko, ki) = s.split(i, 1), s.split(k, 1)
            s.reorder(jo, ko, ii, ki, ji)
        else:
            s.reorder(k, ji)
        s.tensorize(ii if splits else ji, row)

    a, b, k = td.input("a", (1, 1)), td.input("b", (1, 8)), td.reduce_axis(1)
    description = td.compute((1, 8), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k))
    row = td.Intrinsic("row", description, update=update, reset=lambda out: out[0].store(0))
    assert "view" in check(schedule)


def test_a_pointer_without_its_strides_needs_a_dense_region():
    intrinsic = outer_product(lambda out, a, b: td.call(td.CFunction("libc.so.6", "abs"), out.pointer))
    with pytest.raises(
        td.Error, match="has the stride 16, not 8, and the intrinsic takes its pointer without its strides"
    ):
        check(tensorized(intrinsic))


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("llvm.nothing", "float32", "LLVM has no intrinsic"),
        ("llvm.fma.f32", "float32", "cannot compile"),
        ("llvm.aarch64.crc32w", "int32", "cannot compile"),
    ],
)
def test_an_intrinsic_that_llvm_cannot_compile_is_an_error(name, dtype, message):
    x = td.input("x", (4,), dtype)
    y = td.compute((4,), lambda i: td.call(td.LLVMIntrinsic(name), x[i], x[i], dtype=dtype))
    with pytest.raises(td.Error, match=message):
        td.compile(td.Graph([x], [y]), target="x86-64-v3")


def test_an_intrinsic_names_the_features_that_it_needs():
    x = td.input("x", (1, 16), "uint8")

    def build(features):
        invert = td.LLVMIntrinsic("llvm.x86.aesni.aesimc", lanes=2, features=features)

        def body(out):
            out[0].store(td.ir.bitcast(td.call(invert, td.ir.bitcast(x[0].load(), "int64"), dtype="int64"), "uint8"))

        return td.Graph([x], [td.loops((1, 16), "uint8", body)])

    with pytest.raises(td.Error, match="name the CPU features"):
        td.compile(build([]), target="x86-64-v3")
    # Mixing a column of equal bytes leaves it as it is.
    assert_equal(td.compile(build(["aes"]), target="x86-64-v3")(np.full((1, 16), 7, "u1")), np.full((1, 16), 7, "u1"))


def test_a_staged_constant_is_packed_at_compile_time():
    x, k = td.input("x", (3,)), td.reduce_axis(3)
    w = td.constant(np.arange(300, dtype="f4").reshape(3, 100), name="w")
    graph = td.Graph([x], [td.compute((100,), lambda j: td.sum(x[k] * w[k, j], axis=k))])
    options = {"schedule": lambda s: s.stage("w", index_map=lambda k, j: (j // 16, k, j % 16))}
    assert "w.staged: float32[7, 3, 16])" in str(td.lower(graph, **options))
    assert_equal(td.compile(graph, **options)([1, 0, 0]), f32(range(100)))


def test_an_input_of_an_intrinsic_that_nothing_matches():
    a, b, c, k = td.input("a", (4, 2)), td.input("b", (2, 8)), td.input("c", (4, 8)), td.reduce_axis(2)
    tile = td.compute((4, 8), lambda i, j: td.sum(a[i, k] * b[k, j], axis=k, init=c[i, j]))
    with pytest.raises(td.Error, match="only the initial value of its description reads"):
        check(tensorized(td.Intrinsic("tile", tile, update=lambda *views: None)))


def test_unrolling_does_not_fill_the_stack():
    def schedule(s):
        s.compute_at("doubled", s.loops("y")[0])
        s.unroll(s.loops("y")[0])

    x, k = td.input("x", (128, 4096)), td.reduce_axis(4096)
    doubled = td.compute(x.shape, lambda i, j: x[i, j] * 2, name="doubled")
    y = td.compute((128,), lambda i: td.sum(doubled[i, k], axis=k), name="y")
    model, old = td.compile(td.Graph([x], [y]), schedule={"y": schedule}), threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as small_stack:
            assert (small_stack.submit(model, np.ones(x.shape, "f4")).result() == 8192).all()
    finally:
        threading.stack_size(old)


def test_a_trace_of_format_1_replays():
    """The file never changes. It has most kinds of step."""
    trace = td.Trace.load(Path(__file__).parents[2] / "formats" / "trace-1.json")
    loops = check(lambda s: s.replay(trace, intrinsics=[outer_product(by_loops)]))
    assert all(name in loops for name in ("b.staged", "parallel", "unrolled"))


@pytest.mark.parametrize("reduces", [False, True])
def test_what_an_intrinsic_leaves_unwritten_is_zero(reduces, monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")

    def doubled(x):
        k = td.reduce_axis(1, name="k")
        return td.compute((8,), lambda i: td.sum(x[i + k] * 2, axis=k) if reduces else x[i] * 2, name="y")

    def first_half(out, *inputs):
        with td.ir.loop(4) as i:
            out[i] = inputs[0][i] * 2 if inputs else 0

    part, x = td.input("part", (8,)), td.input("x", (8,))
    half = td.Intrinsic("half", doubled(part), update=first_half, reset=first_half if reduces else None)
    model = td.compile(td.Graph([x], [doubled(x)]), schedule={"y": lambda s: s.tensorize("i", half)})
    # The second call reuses the memory of the first one's result.
    model(np.ones(8, "f4"))[:] = 5
    assert model(np.ones(8, "f4")).tolist() == [2] * 4 + [0] * 4
