"""Graphs by hand: ops, computes, loops, and mixing them with imported models."""

import itertools
import operator

import numpy as np
import pytest
import scipy.sparse
import torch
import torch.nn.functional as F
import treadle as td

from support import assert_close, assert_equal, f32, i64, kernels_run, model_of, node, normal

X, Y = normal(4, 6), normal(1, 6) + 3


def run(function, *arrays, **options):
    return td.jit(function, **options)(*arrays)


@pytest.mark.parametrize(
    "case",
    [
        lambda m, x, y: -x * 2 + 1 / y - abs(x) ** 2 + y**0.5,
        lambda m, x, y: m.where((x > 0) & ~(x >= y), x // 0.3, x % y),
        lambda m, x, y: m.tanh(x) + m.exp(x) * m.log(y) + m.sqrt(y) + m.sign(x) + m.clip(x, -0.5, 0.5) + m.round(x),
        lambda m, x, y: x @ x.T @ np.ones((4, 2), "f4") + np.ones(2, "f4"),
        lambda m, x, y: np.full(6, 2, "f4") - x,
        lambda m, x, y: m.concatenate([x, y]).reshape(3, -1).transpose(),
        lambda m, x, y: m.stack([x, x * 2], 1).sum((0, 2), keepdims=True) + x.mean() + x.max(0).min(),
        lambda m, x, y: m.pad(x, ((1, 2), (0, 1)), "reflect")[:5, :6] + m.pad(x, 1, constant_values=2)[1:, 2:],
        lambda m, x, y: m.tile(y, (2, 1, 2)) + m.cumsum(m.broadcast_to(y, (2, 6)), 0).flatten(),
        lambda m, x, y: m.tril(x) + m.triu(x, 2) + m.take(y, [0, 1, -1, 2, 2, 5], 1) + m.zeros_like(x),
        lambda m, x, y: m.argmax(x, 1) + m.argmin(x) + m.arange(4) + m.sum(x > 0, 1) + m.any(x > 1, 1),
        lambda m, x, y: x[1:, None, ::-2],
        lambda m, x, y: x[-1, ..., [0, 2]] + x[2, 3],
        lambda m, x, y: x[[3, 0], 1:4],
        lambda m, x, y: x[-9::-1],
    ],
)
def test_ops_follow_numpy(case):
    assert_close(run(lambda x, y: case(td, x, y), X, Y), np.asarray(case(np, X, Y)))


def test_types_promote_as_in_pytorch():
    dtypes = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
    operands = [
        (td.input("x", shape, d), torch.ones(shape, dtype=getattr(torch, d))) for d in dtypes for shape in [(2,), ()]
    ]
    for (a, ta), (b, tb) in itertools.product(operands, [*operands, (2, 2), (2.5, 2.5), (True, True)]):
        for op in (operator.mul, operator.truediv, operator.lt):
            assert f"torch.{op(a, b).dtype}" == str(op(ta, tb).dtype), (a, b, op)


def test_integer_division_rounds_down_and_checks_for_zero():
    divide = td.jit(lambda a, b: (a // b, a % b))
    assert_equal(np.stack(divide(i64([-5, 5]), i64([2, -2]))), i64([[-3, -3], [1, -1]]))
    with pytest.raises(td.Error, match="division by zero"):
        divide(i64([1, 1]), i64([1, 0]))


def test_layers():
    x, w, b = normal(2, 4, 9, 9), normal(6, 2, 3, 3), normal(6)

    def ours(x):
        y = td.nn.batch_norm(td.nn.conv(x, w, b, padding=1, groups=2), b, b * b, b, b)
        y = td.nn.avg_pool(td.nn.max_pool(td.nn.relu(y), 2), 2, stride=1)
        return td.nn.softmax(td.nn.linear(td.nn.gelu(td.nn.layer_norm(y)), normal(5, 3), normal(5)))

    t = torch.tensor
    y = F.batch_norm(F.conv2d(t(x), t(w), t(b), padding=1, groups=2), t(b), t(b * b), t(b), t(b))
    y = F.layer_norm(F.avg_pool2d(F.max_pool2d(y.relu(), 2), 2, 1), [3])
    assert_close(run(ours, x), F.linear(F.gelu(y), t(normal(5, 3)), t(normal(5))).softmax(-1).numpy(), 1e-4)


def test_narrow_products_with_a_wide_result_are_one_tagged_kernel():
    x, w = np.full((1, 3, 5, 5), 100, "i1"), np.full((4, 3, 3, 3), -100, "i1")
    tagged = []

    def function(x, w):
        conv = td.nn.conv(x, w, np.full(4, 0.5, "f4"), padding=1, out_dtype="float32").with_attrs(tag="a")
        return conv, td.matmul(x, x, out_dtype="int32")

    conv, product = run(function, x, w, schedule=lambda s: s.attrs and tagged.append(len(s.loops())))
    assert (conv[0, 0, 2, 2], conv.dtype) == (-269999.5, "float32")
    assert_equal(product, np.full(x.shape, 50000, "i4"))
    assert tagged == [7]


def test_a_shape_that_only_the_data_knows():
    x, mask = td.input("x", (4, 4), "float32"), td.input("mask", (4, 4), "int32")
    flat, keep = td.flatten(x), td.flatten(mask)
    kept = td.where(td.not_equal(keep, td.zeros_like(keep)), flat, td.zeros_like(flat))
    index = td.reshape(td.nonzero(kept), (-1,))
    rows, _ = td.nonzero(mask)
    graph = td.Graph([x, mask], [td.gather_elements(kept, index, axis=0), td.compute(rows.shape, lambda i: i * 2)])
    assert "[count]" in str(graph)
    selected, evens = td.compile(graph)(normal(4, 4), np.eye(4, dtype="i4"))
    assert_equal(selected, np.diag(normal(4, 4)))
    assert_equal(evens, i64([0, 2, 4, 6]))


def test_jit_traces_once_for_each_signature():
    traces = []

    @td.jit
    def scale(x, factor, *, shift):
        traces.append(x.shape)
        return {"scaled": x * factor, "shifted": x + shift}

    for x, factor in [(X, 2), (X * 2, 2), (X, 3), (Y, 3)]:
        results = scale(x, factor, shift=Y)
        assert_equal(results["scaled"], x * factor)
        assert_equal(results["shifted"], x + Y)
    assert traces == [X.shape, X.shape, Y.shape]


def test_jit_tells_apart_arguments_that_python_finds_equal():
    divide = td.jit(lambda x, by: x / by)
    assert [divide(f32([1]), zero)[0] for zero in (0.0, -0.0)] == [np.inf, -np.inf]
    scale = td.jit(lambda x, by: x * by[0])
    assert [scale(i64([1]), by).dtype for by in [(2,), (2.0,)]] == ["int64", "float32"]


def test_jit_tells_a_sparse_argument_from_a_dense_one():
    multiply = td.jit(lambda w, x: w @ x)
    for w in (np.eye(len(X), dtype="float32"), scipy.sparse.eye(len(X), dtype="float32")):
        assert_equal(multiply(w, X), X)


def test_a_compute_fuses_with_built_in_ops():
    x = td.input("x", ("n", 6))
    k = td.reduce_axis(6)
    centred = td.compute(x.shape, lambda i, j: x[i, j] - Y[0, 0])
    mean_square = td.compute(("n",), lambda i: td.sum(centred[i, k] ** 2, axis=k) / 6)
    model = td.compile(td.Graph([x], [td.sqrt(mean_square)]))
    assert_close(model(X), np.sqrt(((X - Y[0, 0]) ** 2).mean(1)))
    assert len(kernels_run(model, {"x": X})) == 1


def sparse_product():
    data, indices, indptr = (
        td.input("data", ("z",)),
        td.input("indices", ("z",), "int32"),
        td.input("indptr", ("p",), "int32"),
    )
    x = td.input("x", ("k", 20))

    def element(i, j):
        p = td.reduce_axis(indptr[i], indptr[i + 1], name="p")
        return td.sum(data[p] * x[indices[p], j], axis=p)

    return td.Graph([data, indices, indptr, x], [td.compute((indptr.shape[0] - 1, 20), element, name="y")])


def test_bounds_that_are_loaded_and_checked(target):
    model, x = td.compile(sparse_product(), target=target), normal(3, 20)
    assert_close(model([1, 2, 3], [0, 2, 1], [0, 2, 2, 3], x), f32([[1, 0, 2], [0, 0, 0], [0, 3, 0]]) @ x)
    with pytest.raises(td.Error, match='compute "y": it reads "x" from index 3 to 3 on axis 0, whose size is 3'):
        model([1, 2, 3], [0, 3, 1], [0, 2, 2, 3], x)
    with pytest.raises(td.Error, match="from index 2 to 8 on axis 0"):
        model([1, 2, 3], [0, 2, 1], [0, 2, 2, 9], x)


def test_reading_out_of_bounds():
    x, y = td.input("x", (8,)), td.input("y", ("n",))
    with pytest.raises(td.Error, match='compute "shifted": it reads "x" from index 1 to 8 on axis 0, whose size is 8'):
        td.compute((8,), lambda i: x[i + 1], name="shifted")
    guarded = td.compute((8,), lambda i: td.where(i > 0, x[i - 1], 0) + y[i])
    model = td.compile(td.Graph([x, y], [guarded]))
    assert_equal(model(np.arange(8, dtype="f4"), np.zeros(9, "f4")), f32([0, 0, 1, 2, 3, 4, 5, 6]))
    with pytest.raises(td.Error, match='reads "y" from index 0 to 7 on axis 0, whose size is 5'):
        model(normal(8), normal(5))


def test_reducers():
    product = td.reducer(lambda a, b: a * b, 1)

    def better(a, b):
        takes_b = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return td.where(takes_b, b[0], a[0]), td.where(takes_b, b[1], a[1])

    def function(x):
        k, nothing = td.reduce_axis(6), td.reduce_axis(0)
        best = td.compute((4,), lambda i: td.reducer(better, (-np.inf, 99))((x[i, k], k), axis=k))
        return (
            *best,
            td.compute((4,), lambda i: product(x[i, k], axis=k)),
            td.compute((), lambda: td.max(x[0, nothing], axis=nothing)),
        )

    for actual, expected in zip(run(function, X), [X.max(1), X.argmax(1), X.prod(1), f32(-np.inf)], strict=True):
        assert_close(actual, expected)


def test_reductions_nest():
    def function(x):
        r, k = td.reduce_axis(4), td.reduce_axis(6)
        return td.compute((2,), lambda i: td.max(td.sum(x[r, k] * (i + 1), axis=k) - td.min(x[0, k], axis=k), axis=r))

    assert_close(run(function, X), f32([1, 2]) * X.sum(1).max() - X[0].min())


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_value_that_is_fed_back_many_times(dtype):
    def iterate(m, z):
        for _ in range(60):
            z = m.where(z * z < 50, z * z + 1, z // 3 - z // 2)
        return z

    x = np.arange(100).astype(dtype)
    assert_equal(run(lambda x: td.compute(x.shape, lambda i: iterate(td, x[i])), x), iterate(np, x))


def test_the_loop_builder():
    x = td.input("x", ("n",), "int32")

    def body(counts, negatives):
        with td.ir.loop(x.shape[0]) as i:
            value = td.ir.let(x[i])
            with td.ir.when(value < 0):
                negatives[()] += 1
            with td.ir.otherwise():
                counts[value] += 1

    counts, negatives = td.loops([(4,), ()], ["int64", "int64"], body, name="histogram")
    model = td.compile(td.Graph([x], [counts * 10, negatives]))
    for _ in range(2):
        assert [result.tolist() for result in model([1, 3, -1, 1])] == [[0, 20, 0, 10], 1]
    with pytest.raises(td.Error, match=r'it (reads|writes) "histogram.0" from index 4'):
        model([4])


SOURCE = model_of(
    [
        node("MatMul", "x w", "product", name="dense"),
        node("Relu", "product", "active"),
        node("NonZero", "active", "where"),
        node("Neg", "active"),
    ],
    {"x": ("n", 6)},
    "y where",
    {"w": normal(6, 3)},
)
ACTIVE = np.maximum(X @ normal(6, 3), 0)


def test_an_imported_graph_is_extended_and_called():
    imported = td.from_onnx(SOURCE)
    assert_close(td.compile(td.Graph(imported.inputs, [imported.outputs[0] * 2]))(X), ACTIVE * -2)
    first, second = run(lambda x: [imported(x)[0], imported(x=x[:2] * 2)[1]], X)
    assert_close(first, -ACTIVE)
    assert_equal(second, np.array(np.nonzero(ACTIVE[:2])))


def test_rewriting_replaces_and_tags():
    def rule(n):
        if n.op == "Relu":
            return td.compute(n.inputs[0].shape, lambda i, j: abs(n.inputs[0][i, j]))
        return n.with_attrs(tile=4) if n.name == "dense" else None

    tags = []
    model = td.compile(td.from_onnx(SOURCE).rewrite(rule), schedule=lambda s: tags.append(s.attrs))
    assert_close(model.run({"x": X})["y"], -np.abs(X @ normal(6, 3)))
    assert {"tile": 4} in tags
    with pytest.raises(td.Error, match='"active" must have the shape'):
        td.from_onnx(SOURCE).rewrite(lambda n: n.inputs[0][0] if n.op == "Relu" else None)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + td.input("y", (5,)), r"add: cannot broadcast \(4, 6\) with \(5\)"),
        (lambda x: td.Graph([], [x + 1]), '"x", which is not among its inputs'),
        (lambda x: td.Graph([x + 1], [x]), "must come from td.input"),
        (lambda x: td.Graph([x], [td.zeros(("m",))]), '"m" is neither one of its loops nor a dimension'),
        (lambda x: td.Graph([x], [td.compute((4,), lambda i: td.reduce_axis(3) + i)]), '"k" is neither'),
        (lambda x: td.compute((4, 6), lambda i: x[i, 0]), "must take 2 indices"),
        (lambda x: td.compute((4,), lambda i: x[i]), "1 axes left to index"),
        (lambda x: td.compute((4,), lambda i: x[i, 0] if i > 1 else 0), "Python cannot branch on it"),
        (lambda x: td.compute((4,), lambda i: x[i, x[0, 0]]), "must be an integer"),
        (lambda x: x[4], "index 4 is out of range"),
        (lambda x: x.astype("int8") + 300, "300 does not fit int8"),
        (lambda x: td.input("c", (1,), "complex64"), "complex64 is not supported"),
        (lambda x: td.loops((4,), "float32", lambda out: td.ir.Store(x._view(), (0, 0), 1)), "not one of its outputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes(mistake, message):
    with pytest.raises(td.Error, match=message):
        mistake(td.input("x", (4, 6)))


def test_a_value_that_feeds_back_may_be_a_condition_or_an_index():
    def marks(x):
        def body(out):
            with td.ir.loop(x.shape[0]) as i:
                value = x[i]
                for _ in range(40):
                    value = value * value + 0.125
                with td.ir.when(value > 2):
                    out[i, 0] = 1
                out[i, 1 + (value > 2).astype("int64")] = 1

        return td.loops((x.shape[0], 3), "int8", body)

    assert td.jit(marks)(f32([0, 1])).tolist() == [[0, 1, 0], [1, 0, 1]]


def test_a_condition_cannot_be_a_vector():
    x = td.input("x", (4,))

    def body(out):
        with td.ir.when(x[0:4].load() > 0):
            out[0] = 1

    with pytest.raises(td.Error, match="a condition cannot be a vector"):
        td.compile(td.Graph([x], [td.loops((1,), "float32", body)]))
