"""The error of a sum does not grow with its length, and 16-bit floats add up in float32.

Equal terms are the worst case: their rounding errors all go one way.
"""

import deployed
import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import torch
import treadle as td
from conftest import GPU

from support import assert_close, assert_equal, compiled, interpret, kernels_run, model_of, node, normal

TENTH = np.float32(0.1)
HALVES = [np.float16, ml_dtypes.bfloat16]


def tenths(*shape):
    return np.full(shape, TENTH)


def assert_all_near(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(actual, np.float64(expected), rtol=tolerance)


@pytest.fixture(params=["native", GPU])
def device(request):
    """For what is too large to emulate, on a CPU and on a GPU."""
    return request.param


def test_mean_down_forty_million_rows():
    x = np.ones((40_000_000, 2), np.float32)
    assert_equal(compiled(lambda x: x.mean(0), ("float32", x.shape))(x), np.ones(2, np.float32))


@pytest.mark.parametrize("is_symbolic", [False, True])
def test_sums_along_any_axes(is_symbolic, target):
    axes = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]
    shapes = (
        [(30_001, 3, 5), (3, 30_001, 5), (3, 5, 30_001), (200, 200, 11), (2, 0, 3)] if is_symbolic else [(9001, 7, 13)]
    )
    spec = ("float32", ("a", "b", "c") if is_symbolic else shapes[0])
    model = compiled(lambda x: [x.sum(axis) for axis in axes], spec, target=target)
    for x in (tenths(*shape) for shape in shapes):
        for result, axis in zip(model(x), axes, strict=True):
            assert_all_near(result, x.sum(axis, np.float64), 3e-6)


@pytest.mark.parametrize("threads", [1, 2])
def test_each_term_counts_once(threads):
    model = compiled(lambda x: [x.sum(0), x.sum(1), x.sum()], ("float32", ("m", "n")), threads=threads)
    for shape in [(256, 3), (257, 37), (288, 1), (2, 2049), (1001, 2305)]:
        x = np.round(normal(*shape) * 4)
        for result, axis in zip(model(x), [0, 1, None], strict=True):
            assert_equal(result, np.asarray(x.sum(axis)))


def test_long_sums_keep_infinities(device):
    x = np.ones((5000, 5), np.float32)
    x[7, 0], x[4000, 1], x[[1, 4999], 2], x[300, 3], x[:, 4] = np.inf, -np.inf, [np.inf, -np.inf], np.nan, 1e36
    result = compiled(lambda x: x.sum(0), ("float32", x.shape), target=device)(x)
    assert_equal(result, np.float32([np.inf, -np.inf, np.nan, np.nan, np.inf]))


def test_folding_and_the_interpreter():
    nodes, axes = [node("ReduceMean", "x axes")], {"axes": np.int64([0])}
    for x in (tenths(10_000, 2), tenths(200_000, 2)):
        assert_all_near(td.compile(model_of(nodes, constants=axes | {"x": x}))(), TENTH)
        assert_all_near(interpret(model_of(nodes, {"x": x}, constants=axes), {"x": x})[0], TENTH)


@pytest.mark.parametrize("shape", [(1, 3, 2160, 3840), (1, 3, "h", "w")], ids=str)
def test_instance_norm_of_a_grey_image(shape):
    x = np.full((1, 3, 2160, 3840), 0.5, np.float32)
    x[:, :, :108] = np.random.default_rng(0).random((1, 3, 108, 3840), np.float32)
    constants = {"w": normal(2, 3, 1, 1), "scale": np.ones(2, np.float32), "bias": np.zeros(2, np.float32)}
    nodes = [node("Conv", "x w", "c"), node("InstanceNormalization", "c scale bias")]
    y = td.compile(model_of(nodes, {"x": shape}, constants=constants))(x)
    for channel, weights in enumerate(constants["w"][:, :, 0, 0]):
        c = np.einsum("chw,c->hw", x[0], weights, dtype=np.float64)
        assert np.abs(y[0, channel] - (c - c.mean()) / np.sqrt(c.var() + 1e-5)).max() < 1e-5


def test_pools_and_softmax(device):
    def layers(x):
        image = td.nn.conv(x, np.eye(9, dtype="f4")[:, :, None, None])
        return [
            image.mean((2, 3)),
            td.nn.avg_pool(image, 300),
            td.nn.avg_pool(x, 150),
            td.nn.softmax(x.reshape(-1, 2), 0),
        ]

    x = tenths(1, 9, 300, 300)
    x.flat[:2] = 1
    *pools, chances = compiled(layers, ("float32", x.shape), target=device)(x)
    for result in pools:
        assert_all_near(result[0, 1:], TENTH, 3e-6)
    assert_all_near(chances.sum(0, np.float64), 1, 3e-6)


@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize("kind", ["constant", "input", "symbolic"])
def test_products_with_a_long_depth(rows, kind, device):
    depth = 100_003
    a, b = np.ones((rows, depth), np.float32), tenths(depth, 19)
    if kind == "constant":
        result = compiled(lambda a: a @ b, ("float32", a.shape), target=device)(a)
    else:
        k = "k" if kind == "symbolic" else depth
        result = compiled(td.matmul, ("float32", (rows, k)), ("float32", (k, 19)), target=device)(a, b)
    assert_all_near(result, np.float64(TENTH) * depth, 5e-6)


@pytest.mark.parametrize("cpu", ["x86-64-v3"] * deployed.IS_X86 + [deployed.ARM])
def test_narrow_vectors_do_not_make_a_product_less_accurate(cpu, emulation):
    a, b = normal(24, 4096), normal(4096, 48)
    exact = a.astype(np.float64) @ b
    result = compiled(lambda a: a @ b, ("float32", a.shape), target=cpu)(a)
    # Random errors grow with the root of the count of terms that one accumulator takes: 5e-7 for 768.
    assert np.std(result - exact) < 5.3e-7 * np.std(exact)


def test_each_term_of_a_long_product_counts_once(target):
    model = compiled(td.matmul, ("float32", ("m", "k")), ("float32", ("k", 19)), target=target)
    for depth in [0, 512, 513, 4097, 9000]:
        a, b = np.round(normal(7, depth) * 2), np.round(normal(depth, 19) * 2)
        assert_equal(model(a, b), a @ b)


@pytest.mark.parametrize(("channels", "size"), [(3, 150), (12_000, 3)])
def test_convolutions_with_a_long_depth(channels, size, device):
    x, weight = np.ones((1, channels, size + 7, size + 7), np.float32), tenths(16, channels, size, size)
    result = compiled(lambda x: td.nn.conv(x, weight), ("float32", x.shape), target=device)(x)
    assert_all_near(result, weight[0].sum(dtype=np.float64), 1e-5)


@pytest.mark.parametrize("is_constant", [False, True])
def test_sparse_products_with_long_rows(is_constant, device):
    matrix = scipy.sparse.csr_array(tenths(2, 100_000))
    x = td.input("x", (100_000, "n"))
    w = td.sparse.constant(matrix) if is_constant else td.sparse.input("w", matrix.shape, format="csr")
    model = td.compile(td.Graph([x] if is_constant else [x, w], [w @ x]), target=device)
    for tokens in (1, 9):
        ones = np.ones((100_000, tokens), np.float32)
        assert_all_near(model(ones) if is_constant else model(ones, matrix), np.float64(TENTH) * 100_000, 5e-6)


@pytest.mark.parametrize("queries", [1, 5])
def test_attention_over_many_keys(queries, device):
    q, k, v = np.ones((queries, 4), np.float32), np.zeros((100_000, 4), np.float32), tenths(100_000, 12)
    k[0] = 0.25
    specs = [("float32", (queries, 4)), ("float32", ("n", 4)), ("float32", ("n", 12))]
    model = compiled(lambda q, k, v: td.nn.softmax(q @ k.T) @ v, *specs, target=device)
    assert_all_near(model(q, k, v), TENTH, 5e-6)
    assert any("attention" in name for name in kernels_run(model, {"x0": q, "x1": k, "x2": v}))


def test_sums_that_users_write(device):
    def sums(x, lengths):
        def column(j):
            k = td.reduce_axis(lengths[j])
            return td.sum(x[k, j], k)

        return td.compute((3,), column)

    x, lengths = tenths(200_000, 3), np.int64([200_000, 5, 70_001])
    result = compiled(sums, ("float32", x.shape), ("int64", (3,)), target=device)(x, lengths)
    assert_all_near(result, lengths * np.float64(TENTH))


def test_many_updates_of_one_element(device):
    count = 100_000
    specs = [("float32", (2, 3)), ("int64", ("n", 1)), ("float32", ("n", 3))]
    model = compiled(lambda x, at, updates: td.scatter_nd(x, at, updates, reduction="add"), *specs, target=device)
    updates = tenths(count, 3)
    updates[5, 2] = np.inf
    result = model(np.ones((2, 3), np.float32), np.zeros((count, 1), np.int64), updates)
    assert_all_near(result, [1 + updates.sum(0, np.float64), [1, 1, 1]])


def test_index_add_of_bfloat16():
    class Model(torch.nn.Module):
        def forward(self, x, index, rows):
            return x.index_add(0, index, rows)

    inputs = torch.zeros(2, 4).bfloat16(), torch.zeros(1000).long(), torch.ones(1000, 4).bfloat16()
    assert torch.from_dlpack(td.compile(td.from_torch(Model(), inputs))(*inputs)).tolist() == [[1000] * 4, [0] * 4]


@pytest.mark.parametrize("dtype", HALVES)
def test_sixteen_bit_floats_accumulate_in_float32(dtype, device):
    def sums(x, at):
        def total(reduce):
            k = td.reduce_axis(4096)
            return td.compute((1,), lambda _: reduce(x[k], axis=k))

        return [
            td.scatter_elements(x[:1] * 0, at, x, 0, reduction="add"),
            td.associative_scan(lambda a, b: a + b, x)[-1:],
            total(td.sum),
            total(td.reducer(lambda a, b: a + b, 0)),
            td.scatter_elements(x[:1], at[:400], x[:400] * (1 + 2**-7), 0, reduction="mul"),
        ]

    model = compiled(sums, (np.dtype(dtype).name, (4096,)), ("int64", (4096,)), target=device)
    *totals, product = model(np.ones(4096, dtype), np.zeros(4096, np.int64))
    assert [float(total[0]) for total in totals] == [4096] * 4
    assert product[0] == dtype((1 + 2**-7) ** 400)


def test_overlap_adds_of_float16():
    x, weight = np.ones((1, 1, 3000), np.float16), np.ones((1, 1, 3000), np.float16)
    result = td.compile(model_of([node("ConvTranspose", "x w")], {"x": x, "w": weight}))(x, weight)
    assert_close(result[0, 0], np.convolve(np.ones(3000), np.ones(3000)).astype(np.float16), 0)
