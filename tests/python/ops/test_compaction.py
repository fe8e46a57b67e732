"""Shapes that depend on data: seeded random masks against NumPy and PyTorch, each through one compile."""

import ml_dtypes
import numpy as np
import pytest
import torch
import treadle as td

from support import assert_all_equal, assert_close, assert_equal, compiled, kernels_run, normal

DTYPES = ["bool", "int8", "uint16", "float16", ml_dtypes.bfloat16, "int32", "float32", "int64", "float64"]
SIZES = [0, 1, 63, 64, 65, 1000, 8191, 8192, 8193, 70001]


def masks(*shape):
    """All false, all true, several densities, and one whose density changes along the way."""
    chance = np.random.default_rng(shape).random(shape)
    rising = np.linspace(0, 1, chance.size).reshape(shape) ** 4
    return [chance < share for share in (0, 1, 0.01, 0.06, 0.5, 0.99, rising)]


def values(dtype, *shape):
    return (normal(*shape) * 50).astype("i8").astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.sample(0.3)
def test_masked_select(dtype, target):
    model = compiled(td.masked_select, (dtype, ["n"]), ("bool", ["n"]), target=target)
    for size in SIZES:
        x = values(dtype, size)
        for mask in masks(size):
            assert_equal(model(x, mask), x[mask])


@pytest.mark.parametrize("dtype", ["bool", "float16", "float32", "int64"])
@pytest.mark.sample(0.3)
def test_results_that_are_written_past_the_caches(dtype, target):
    size = (20 << 20) // np.dtype(dtype).itemsize + 77
    x, mask = values(dtype, size), np.random.default_rng(0).random(size) < 0.93
    mask[100000:130000] = np.arange(30000) % 50 == 0
    model = compiled(td.masked_select, (dtype, ["n"]), ("bool", ["n"]), target=target)
    assert_equal(model(x, mask), x[mask])
    around = np.zeros(mask.sum() + 2, dtype)
    model.run({"x0": x, "x1": mask}, out={model.outputs[0].name: around[1:-1]})
    assert_equal(around, np.pad(x[mask], 1))


@pytest.mark.parametrize(
    "shapes",
    [
        [(size,) for size in SIZES],
        [(0, 5), (5, 0), (1, 1), (3000, 3), (3, 3001), (130, 64), (100, 191), (1500, 1001)],
        [(2, 0, 3), (7, 11, 13), (3, 40, 130)],
    ],
    ids=["1d", "2d", "3d"],
)
def test_nonzero(shapes, target):
    model = compiled(td.nonzero, ("float32", [None] * len(shapes[0])), target=target)
    for shape in shapes:
        for mask in masks(*shape):
            x = np.where(mask, np.float32(np.nan), np.float32(-0.0))
            assert_equal(model(x), np.array(np.nonzero(x)))


def test_any_byte_but_zero_is_true():
    x = np.arange(200, dtype="f4")
    mask = (np.arange(200) % 3 * 64).astype("u1")
    assert_equal(td.jit(td.masked_select)(x, mask.view(bool)), x[mask != 0])
    assert_equal(td.jit(td.masked_select)(x, mask), x[mask != 0])


@pytest.mark.parametrize(
    ("first", "second"), [((70, 130), (130,)), ((70, 1), (70, 9)), ((), (100,)), ((), ()), ((5, 1, 80), (3, 1))]
)
def test_masked_select_broadcasts(first, second):
    x, mask = torch.tensor(normal(*first)), torch.tensor(normal(*second) > -0.3)
    assert_equal(td.jit(td.masked_select)(x, mask).numpy(), torch.masked_select(x, mask).numpy())


INDEXINGS = {
    "whole": lambda np, x, m: x[m],
    "rows": lambda np, x, m: x[m[:, 0]],
    "columns": lambda np, x, m: x[:, m[0]],
    "transposed": lambda np, x, m: x.T[m.T],
    "unpacked": lambda np, x, m: x[tuple(np.nonzero(m))],
    "swapped": lambda np, x, m: x.T[np.nonzero(m)[1], np.nonzero(m)[0]],
    "with an integer": lambda np, x, m: x[:, None][m[:, 0], 0, 1:],
    "apart": lambda np, x, m: x[:, None][np.nonzero(m)[0], :, np.nonzero(m)[1]],
    "twice": lambda np, x, m: x[m][x[m] > 0],
    "compress": lambda np, x, m: np.compress(m[0, 1:], x, axis=1),
    "compress flat": lambda np, x, m: np.compress(m[:, 0], x),
    "coordinates": lambda np, x, m: np.nonzero(m)[0] * 1000 + np.nonzero(m)[1],
    "scanned": lambda np, x, m: np.cumsum(x[m] > 0),
    "sorted": lambda np, x, m: np.sort(x[m])[::-1][:5],
    "joined": lambda np, x, m: np.concatenate([x[m], -x[~m]]),
    "counted": lambda np, x, m: np.sum(x[m] > 0.5),
    "repeated": lambda np, x, m: np.repeat(x[m], (x[m] > 0) * 2),
    "tiled": lambda np, x, m: np.repeat(x[m[:, 0]], 3, axis=0),
    "distinct": lambda np, x, m: np.unique(np.floor(x[m] * 3)),
}


@pytest.mark.parametrize("name", INDEXINGS)
@pytest.mark.sample(0.25)
def test_any_op_takes_the_result(name, target):
    function = INDEXINGS[name]
    model = compiled(lambda x, m: function(td, x, m), ("float32", ["n", "m"]), ("bool", ["n", "m"]), target=target)
    for shape in [(1, 1), (5, 3), (90, 200)]:
        x = normal(*shape)
        for mask in masks(*shape):
            assert_equal(model(x, mask), np.asarray(function(np, x, mask)))


def test_layers_take_the_result(target):
    weight = normal(40, 24)
    model = compiled(lambda x: td.nn.softmax(x[x[:, 0] > 0] @ weight).T, ("float32", ["n", 40]), target=target)
    for x in (normal(50, 40), -np.abs(normal(5, 40)), normal(0, 40)):
        assert_close(model(x), torch.softmax(torch.tensor(x[x[:, 0] > 0] @ weight), 1).T.numpy())


def test_the_mask_and_the_gather_fuse_into_the_compaction():
    x = normal(1000)
    for function in (
        lambda x: x[td.abs(x) * 2 > 1],
        lambda x: td.gather_elements(x, td.reshape(td.nonzero(td.abs(x) * 2 > 1), -1)),
    ):
        model = compiled(function, ("float32", ["n"]))
        assert_equal(model(x), x[np.abs(x) * 2 > 1])
        assert [name.split("_", 1)[1] for name in kernels_run(model, {"x0": x})] == ["pack_mask", "compact"]


def test_a_fused_gather_checks_only_what_is_selected():
    model = compiled(lambda x, m: td.take(x, td.nonzero(m)[0]), ("float32", ["n"]), ("bool", ["m"]))
    x, mask = normal(300), np.arange(1000) < 300
    assert_equal(model(x, mask), x)
    with pytest.raises(td.Error, match=r"index 300 in .* is out of range"):
        model(x, np.arange(1000) < 301)


def test_a_constant_mask_gives_a_fixed_shape():
    mask = normal(100) > 0
    model = compiled(lambda x: x[mask], ("float32", [100]))
    assert model.outputs[0].shape == (mask.sum(),)
    assert_equal(model(normal(100) + 1), (normal(100) + 1)[mask])


@pytest.mark.parametrize("reduction", [None, "add", "mul", "min", "max"])
def test_scatters(reduction, target):
    ufunc = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}.get(reduction)

    def expected(x, places, updates):
        result = x.copy()
        ufunc.at(result, places, updates) if ufunc else result.__setitem__(places, updates)
        return result

    def both(x, indices, updates, rows):
        return [
            *(td.scatter_elements(x, indices, updates, axis, reduction=reduction) for axis in (0, 1)),
            td.scatter_nd(x, indices[:, [0]], rows, reduction=reduction),
            td.scatter_nd(x, indices[:, [0, 1]], updates[:, 0], reduction=reduction),
            td.gather_nd(x, indices[:, [0, 1]]),
        ]

    specs = ("int32", ["n", "m"]), ("int64", ["a", "b"]), ("int32", ["a", "b"]), ("int32", ["a", "m"])
    model = compiled(both, *specs, target=target)
    for n, m, a, b in [(4, 5, 3, 4), (4, 5, 0, 2), (300, 301, 290, 280)]:
        x, updates, rows = values("i4", n, m), values("i4", a, b), values("i4", a, m)
        indices = np.random.default_rng(n).integers(-n, n, (a, b))
        i, j = np.indices((a, b))
        assert_all_equal(
            model(x, indices, updates, rows),
            [
                expected(x, (indices, j), updates),
                expected(x, (i, indices), updates),
                expected(x, indices[:, 0], rows),
                expected(x, (indices[:, 0], indices[:, 1]), updates[:, 0]),
                x[indices[:, 0], indices[:, 1]],
            ],
        )


@pytest.mark.parametrize(
    ("function", "second", "message"),
    [
        (lambda x, y: x[y], [True, False], r"a mask of shape \(2\) does not fit \(3\)"),
        (lambda x, y: td.compress(y, x), [True] * 4, r"a condition of shape \(4\) does not fit"),
        (td.repeat, [1, -1, 2], "a count is negative"),
        (td.repeat, [2**62] * 3, "their sum is too large"),
        (td.repeat, [1, 2], r"cannot broadcast \(2\) to \(3\)"),
        (lambda x, y: td.repeat(x, y[0]), [-2], "cannot repeat 3 slices -2 times"),
        (lambda x, y: td.scatter_elements(x, y, x), [0, 1, 3], "index 3 in .* is out of range"),
        (lambda x, y: td.topk(x, y[0]), [4], "cannot take 4 elements from axis 0"),
        (lambda x, y: td.topk(x, y[0]), [-1], "cannot take -1 elements"),
    ],
)
def test_bad_data_is_an_error(function, second, message):
    second = np.array(second)
    model = compiled(function, ("float32", ["n"]), (second.dtype, ["m"]))
    with pytest.raises(td.Error, match=message):
        model(normal(3), second)
