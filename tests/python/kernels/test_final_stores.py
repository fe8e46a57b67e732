"""`td.ir.final_stores` reaches each element of a tensor exactly once, or else the compile fails."""

import numpy as np
import pytest
import treadle as td

from support import assert_equal, model_of, node

RNG = np.random.default_rng(0)


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return RNG.integers(-4, 5, shape).astype("f4")


X, W = whole_numbers(10, 24), whole_numbers(24, 20)


def product_and_relu(rows=10):
    x = td.input("x", (rows, 24))
    return td.Graph([x], [td.nn.relu((x @ W).named("p")).named("y")])


def flip_sign(value, _index=()):
    return td.ir.bitcast(td.ir.bitcast(value, "uint32") ^ (1 << 31), "float32")


def recording(name, seen):
    def note(value, *index):
        seen.append((index, value))
        return value

    return td.ir.final_stores(name, lambda value, index: flip_sign(td.call(note, value, *index, dtype="float32")))


def assert_each_once(seen, expected):
    assert sorted(seen) == list(np.ndenumerate(expected))


def sums_outermost(s):
    i, j, k = s.loops("p")
    outer, inner = s.split(k, 5)
    s.reorder(outer, i, inner, j)
    s.vectorize(j)


def tile(s, stage):
    i, j, *_ = s.loops(stage)
    (io, ii), (jo, ji) = s.split(i, 4), s.split(j, 8)
    s.reorder(io, jo, ii, ji)
    return io, jo, ii, ji


def relu_in_tiles(s):
    io, jo, ii, ji = tile(s, "p")
    s.reorder(s.loops("p")[-1], ii, ji)
    s.reverse_compute_at("y", jo)
    s.parallel(io)
    s.unroll(ii)
    s.vectorize(ji)


def product_in_tiles(s):
    s.compute_at("p", tile(s, "y")[1])


def product_in_fused_tiles(s):
    tiles = s.fuse(*tile(s, "y")[:2])
    s.compute_at("p", tiles)
    s.parallel(tiles)


def product_in_lanes(s):
    lanes = tile(s, "y")[3]
    s.compute_at("p", lanes)
    s.vectorize(lanes)


def partial_sums(s):
    s.rfactor(s.split(s.loops("p")[2], 4)[1])


def staged_sums(s):
    s.stage("p", at=tile(s, "p")[1])


def only_relu(s):
    s.split(s.loops("y")[0], 3)


def nothing(s):
    pass


SCHEDULES = [
    nothing,
    sums_outermost,
    relu_in_tiles,
    product_in_tiles,
    product_in_fused_tiles,
    product_in_lanes,
    partial_sums,
    staged_sums,
    only_relu,
]


@pytest.mark.parametrize("rows", [10, "n"])
@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_a_flip_in_a_fused_product_fires_once_for_each_element(schedule, rows):
    seen = []
    model = td.compile(product_and_relu(rows), schedule=schedule and {"y": schedule}, passes=[recording("p", seen)])
    assert_equal(model(X), np.maximum(-(X @ W), 0))
    assert_each_once(seen, X @ W)


@pytest.mark.parametrize("schedule", [None, relu_in_tiles, product_in_tiles, only_relu])
def test_two_tensors_of_one_kernel_with_no_calls(schedule):
    passes = [td.ir.final_stores("y", lambda v, i: v + i[1]), td.ir.final_stores("p", flip_sign)]
    model = td.compile(product_and_relu(), schedule=schedule, passes=passes)
    assert_equal(model(X), np.maximum(-(X @ W), 0) + np.arange(20, dtype="f4"))


def test_a_scheduled_kernel_stays_whole_and_keeps_its_small_tile():
    kernels = []
    passes = [recording("p", []), lambda kernel: kernels.append(kernel) or kernel]
    td.lower(product_and_relu(), schedule={"y": relu_in_tiles}, passes=passes)
    (kernel,) = kernels
    assert {store.buffer.shape for store in kernel.find(td.ir.Store)} == {(4, 8), (10, 20)}


def test_a_convolution_is_seen_before_its_batch_norm_and_its_hook_in_logical_order():
    x = whole_numbers(1, 3, 5, 6)
    constants = {"w": whole_numbers(4, 3, 3, 3), "one": np.ones(4, "f4"), "zero": np.zeros(4, "f4")}
    conv = node("Conv", "x w", "c", pads=[1, 1, 1, 1])
    rest = [node("BatchNormalization", "c one one zero one", "n", epsilon=0.0), node("Relu", "n")]
    expected = td.compile(model_of([conv], {"x": x.shape}, "c", constants))(x)
    seen, hooked = [], []
    source = model_of([conv, *rest], {"x": x.shape}, constants=constants)
    assert_equal(td.compile(source, passes=[recording("c", seen)])(x), np.maximum(1 - expected, 0))
    assert seen == list(np.ndenumerate(expected))
    td.compile(source, passes=[td.ir.final_stores("c", flip_sign)], hooks={"c": lambda t: hooked.append(t.copy())})(x)
    assert_equal(np.stack(hooked), -expected[None])


def stencil(read):
    x = td.input("x", (10,))
    p = td.compute((10,), lambda i: x[i] * 2, name="p")
    return td.Graph([x], [td.compute((8,), lambda i: read(p, i), name="y")])


def at_tiles(s):
    s.compute_at("p", s.split(s.loops("y")[0], 4)[0])


@pytest.mark.parametrize(
    ("read", "schedule", "message"),
    [
        (lambda p, i: p[i] + p[i + 2], at_tiles, "may compute an element twice, or never"),
        (lambda p, i: p[i], at_tiles, "may compute an element twice, or never"),
        (lambda p, i: p[i], lambda s: s.inline("p"), "the schedule inlines the tensor"),
    ],
)
def test_a_schedule_that_repeats_or_skips_stores_is_an_error(read, schedule, message):
    with pytest.raises(td.Error, match=rf'final_stores\("p"\): .*{message}'):
        td.compile(stencil(read), schedule={"y": schedule}, passes=[td.ir.final_stores("p", flip_sign)])


@pytest.mark.parametrize(
    ("name", "function", "message"),
    [
        ("pp", flip_sign, 'no such tensor; the closest names are "p"'),
        ("x", flip_sign, "an input or a constant"),
        ("p", lambda v, i: None, "must return the value to store"),
        ("p", lambda v, i: td.call(print, v), "must return one float32, not int32"),
        ("p", lambda v, i: i[2], "raised IndexError"),
        ("p", lambda v, i: td.input("other", (3,))[0], 'but it uses "other"'),
    ],
)
def test_what_cannot_be_had_is_an_error(name, function, message):
    with pytest.raises(td.Error, match=rf'final_stores\("{name}"\): .*{message}'):
        td.compile(product_and_relu(), passes=[td.ir.final_stores(name, function)])


def test_a_name_must_be_one_tensors_and_be_asked_for_once():
    x = td.input("x", (3,))
    with pytest.raises(td.Error, match="2 tensors have that name"):
        td.compile(
            td.Graph([x], [(x + 1).named("p") * (x + 2).named("p")]), passes=[td.ir.final_stores("p", flip_sign)]
        )
    with pytest.raises(td.Error, match="more than one pass"):
        td.compile(product_and_relu(), passes=[td.ir.final_stores("p", flip_sign)] * 2)
