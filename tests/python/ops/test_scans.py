"""Running folds, recurrences, and loops in the host program."""

import numpy as np
import pytest
import torch
import treadle as td

from support import (
    assert_all_equal,
    assert_close,
    assert_equal,
    compiled,
    f32,
    graph_of,
    i64,
    interpret,
    model_of,
    node,
    normal,
    session_of,
)

SHAPES = [
    (0, 4),
    (4, 0),
    (1, 1),
    (3, 7),
    (9, 33),
    (70, 300),
    (1, 40001),
    (40001, 1),
    (20000, 3),
    (2, 100003),
    (37, 2100),
]


def running(ufunc, x, axis, exclusive, reverse, dtype):
    x = np.flip(x, axis) if reverse else x
    if exclusive:
        x = np.roll(x, 1, axis)
        np.moveaxis(x, axis, 0)[:1] = ufunc.identity
    result = ufunc.accumulate(x, axis, dtype)
    return np.flip(result, axis) if reverse else result


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize(("exclusive", "reverse"), [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.sample(0.2)
def test_cumsum(dtype, exclusive, reverse, target):
    def both(x):
        return [td.cumsum(x, axis, exclusive=exclusive, reverse=reverse) for axis in (0, 1)]

    model = compiled(both, (dtype, ["n", "m"]), target=target, threads=3)
    wide, result = ("f8", dtype) if "float" in dtype else ("i8", "i8")
    for shape in SHAPES:
        # Sums of these are exact in any order.
        x = np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)
        assert_all_equal(
            model(x), [running(np.add, x, axis, exclusive, reverse, wide).astype(result) for axis in (0, 1)]
        )


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.sample(0.25)
def test_cumprod(dtype, reverse, target):
    def both(x):
        return [td.cumprod(x, axis, exclusive=reverse, reverse=reverse, dtype=dtype) for axis in (0, 1)]

    model = compiled(both, (dtype, ["n", "m"]), target=target)
    for shape in SHAPES:
        x = (normal(*shape) * 9).astype("i4") | 1 if dtype == "int32" else np.exp(normal(*shape, dtype=dtype) / 99) * -1
        for axis, result in enumerate(model(x)):
            expected = running(np.multiply, x, axis, reverse, reverse, "i4" if dtype == "int32" else "f8")
            np.testing.assert_allclose(
                result, expected.astype(dtype), rtol=1e-6 if dtype == "float32" else 1e-11, strict=True
            )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cumprod_overflows_only_where_its_result_does(dtype):
    model = compiled(td.cumprod, (dtype, ["n"]))
    info = np.finfo(dtype)
    big, tiny = info.max / 4, info.smallest_subnormal
    for x in ([0] + [2] * 70000, [1 / big] * 1 + [1] * 20 + [big, big, 1 / big] + [1] * 40, [tiny, big] + [1] * 40,
              [1] * 20 + [np.inf, -2] + [1] * 20 + [0, 1], [-0.0, 3] * 20, [2] * 2000, [0.5] * 2000):  # fmt: skip
        x = np.array(x, dtype)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(model(x), np.cumprod(x, dtype="f8").astype(dtype), rtol=1e-6)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.sample(0.25)
def test_a_long_float32_sum_stays_accurate(threads, target):
    model = compiled(td.cumsum, ("float32", ["n"]), target=target, threads=threads)
    rng, size = np.random.default_rng(0), 1 << 24
    for x in (rng.random(size, "f4"), rng.standard_normal(size, "f4"), np.full(size, 0.1, "f4")):
        exact, result = np.cumsum(x, dtype="f8"), model(x)
        assert np.abs(result - exact).max() <= 1e-6 * np.abs(exact).max()
    misaligned = np.empty(size + 1, "f4")[1:]
    assert_equal(model.run({"x0": x}, out={model.outputs[0].name: misaligned}).popitem()[1], result)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_large_tensor_on_each_axis(axis, target):
    x = np.random.default_rng(0).integers(-9, 9, (5, 1001, 1003)).astype("f4")
    assert_equal(td.jit(lambda x: td.cumsum(x, axis), target=target)(x), np.cumsum(x, axis))


def test_nan_and_infinity_reach_only_what_follows():
    x = np.ones(100000, "f4")
    x[[70003, 90001]] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        assert_equal(td.jit(td.cumsum)(x), np.cumsum(x))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.sample(0.3)
def test_associative_functions(axis, target):
    def affine(f, g):
        return f[0] * g[0], f[1] * g[0] + g[1]

    def scans(x, a, b):
        return [
            td.associative_scan(td.maximum, x, axis),
            td.associative_scan(lambda old, new: td.where(new > 1, new, old), x, axis, reverse=True),
            td.associative_scan(td.logical_xor, x > 0, axis),
            *td.associative_scan(affine, (a, b), axis),
        ]

    model = compiled(scans, ("float32", ["n", "m"]), ("int32", ["n", "m"]), ("int32", ["n", "m"]), target=target)
    for shape in SHAPES:
        x, (a, b) = normal(*shape), (normal(2, *shape) * 99).astype("i4") | 1
        filled, state = np.moveaxis(x.copy(), axis, 0), np.moveaxis(b.copy(), axis, 0)
        for i in range(1, shape[axis]):
            filled[-1 - i] = np.where(filled[-1 - i] > 1, filled[-1 - i], filled[-i])
            state[i] += state[i - 1] * np.moveaxis(a, axis, 0)[i]
        expected = [
            np.maximum.accumulate(x, axis),
            np.moveaxis(filled, 0, axis),
            np.logical_xor.accumulate(x > 0, axis),
        ]
        assert_all_equal(model(x, a, b), [*expected, np.cumprod(a, axis, "i4"), np.moveaxis(state, 0, axis)])


def test_an_associative_function_of_whole_slices():
    x = normal(6, 3, 3)
    expected = np.stack([np.linalg.multi_dot([np.eye(3, dtype="f4"), *x[: i + 1]]) for i in range(6)])
    assert_close(td.jit(lambda x: td.associative_scan(td.matmul, x))(x), expected)


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_runs_a_recurrent_network(reverse, target):
    torch.manual_seed(0)
    cell = torch.nn.LSTMCell(5, 20).requires_grad_(False)

    def network(xs, first):
        weight = td.constant(cell.weight_hh).T

        def step(state, x):
            gates = td.nn.linear(x, cell.weight_ih, cell.bias_ih + cell.bias_hh) + state[0] @ weight
            i, f, g, o = (gates[:, k : k + 20] for k in range(0, 80, 20))
            c = td.sigmoid(f) * state[1] + td.sigmoid(i) * td.tanh(g)
            h = td.sigmoid(o) * td.tanh(c)
            return (h, c), (h, td.sum(h + first))

        last, ys = td.scan(step, (first, first * 2), xs, reverse=reverse)
        return [*last, *ys]

    model = compiled(network, ("float32", ["t", "n", 5]), ("float32", ["n", 20]), target=target)
    for steps, batch in [(7, 3), (0, 2), (1, 1), (40, 9)]:
        xs, first = torch.tensor(normal(steps, batch, 5)), torch.tensor(normal(batch, 20))
        state, hs = (first, first * 2), torch.empty(steps, batch, 20)
        for t in range(steps)[:: -1 if reverse else 1]:
            state = cell(xs[t], state)
            hs[t] = state[0]
        for actual, expected in zip(model(xs, first), [*state, hs, (hs + first).sum((1, 2))], strict=True):
            assert_close(actual.numpy(), expected.numpy())


def test_scans_nest_and_swap_their_carries():
    def fibonacci(n):
        def outer(total, _):
            (a, _), _ = td.scan(lambda pair, _: ((pair[1], pair[0] + pair[1]), None), (0, 1), length=n.shape[0])
            return total + a, total

        return td.scan(outer, 0, length=3)

    assert_all_equal(compiled(fibonacci, ("bool", ["n"]))(np.zeros(10, bool)), [165, [0, 55, 110]])


def test_a_step_may_select_by_data():
    x = normal(5, 70)
    sums = td.jit(lambda x: td.scan(lambda _, row: (None, td.sum(row[row > 0])), None, x)[1])(x)
    assert_close(sums, np.maximum(x, 0).sum(1))
    model = compiled(lambda x: td.scan(lambda _, row: (None, row[row > 0]), None, x)[1], ("float32", [2, 3]))
    assert_equal(model(f32([[1, -1, 2], [-3, 4, 5]])), f32([[1, 2], [4, 5]]))
    with pytest.raises(td.Error, match="a stacked result changes a dimension from 2 to 1 in iteration 1"):
        model(f32([[1, -1, 2], [-3, -4, 5]]))


def test_a_carry_and_slices_whose_sizes_have_different_names():
    def total(first, xs):
        return td.scan(lambda so_far, x: (so_far + x, None), first, xs)[0]

    model = compiled(total, ("float32", [None]), ("float32", [None, None]))
    assert_equal(model([1, 2], [[1, 1], [3, 3]]), f32([5, 6]))
    with pytest.raises(td.Error, match="must have the shape"):
        model([1], [[1, 1], [3, 3]])


def test_a_carry_that_changes_is_refused():
    x = td.input("x", (4, 3))
    with pytest.raises(td.Error, match=r"goes from float32\[\] to float32\[3\]"):
        td.scan(lambda total, row: (total + row, None), 0.0, x)
    with pytest.raises(td.Error, match="the step must return a carry"):
        td.scan(lambda total, row: total, 0.0, x)


def loop_model(limit="limit", condition="go"):
    """Appends the sum of a vector to it, as long as that sum is below `bound`."""
    body = graph_of(
        [
            node("ReduceSum", "v", "sum"),
            node("Concat", "v sum", "longer", axis=0),
            node("Squeeze", "sum", "total"),
            node("Less", "total bound", "again"),
            node("Identity", "i", "step"),
        ],
        {"i": i64(0), "on": np.array(True), "v": (None,)},
        "again longer total step",
    )
    inputs = {"limit": i64(0), "go": np.array(True), "x": ("n",), "bound": f32(0)}
    return model_of([node("Loop", [limit, condition, "x"], "y sums steps", body=body)], inputs, "y sums steps")


def test_an_onnx_loop_whose_carry_grows(target):
    source = loop_model()
    model, session = td.compile(source, target=target), session_of(source)
    rewritten = td.compile(td.from_onnx(source).rewrite(lambda _: None))
    for limit, go, bound in [(5, True, 1e9), (2**63 - 1, True, 1e9), (1, True, 0), (0, True, 9), (9, False, 9)]:
        feeds = {"limit": i64(limit), "go": np.array(go), "x": f32([1, 2]), "bound": f32(bound)}
        for results in (model(**feeds), rewritten(**feeds), interpret(source, feeds)):
            assert_all_equal(results, session.run(None, feeds))


def test_an_endless_loop_ends_at_the_timeout():
    feeds = {"limit": i64(0), "go": np.array(True), "x": f32([0]), "bound": f32(1)}
    with pytest.raises(td.Error, match="longer than its timeout"):
        td.compile(loop_model(limit="")).run(feeds, timeout=0.05)
