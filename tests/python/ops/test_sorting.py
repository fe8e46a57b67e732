"""Sorting, top-k, unique and non-maximum suppression."""

import numpy as np
import pytest
import torch
import torchvision
import treadle as td

from support import assert_all_equal, assert_equal, compiled, f32, i64, interpret, model_of, node, normal, session_of

DTYPES = ["bool", "int8", "uint8", "int16", "float16", "int32", "uint32", "float32", "int64", "uint64", "float64"]


def in_order(x):
    """With AVX-512, NumPy 2.4's default sort leaves float16 with many ties out of order."""
    return np.sort(x, kind="stable")


def orders(dtype, *shape):
    """Random, with many ties, with special values, all equal, and already in order either way."""
    rng = np.random.default_rng(shape)
    if np.dtype(dtype).kind == "f":
        x = normal(*shape, dtype=dtype)
        special = rng.choice(np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-7], dtype), shape)
    else:
        x = rng.integers(0, 2**64, shape, "u8").astype(dtype) if dtype != "bool" else normal(*shape) > 0
        special = rng.choice([x.min(initial=0), x.max(initial=0)], shape).astype(dtype)
    ties, rising = rng.integers(-3, 3, shape).astype(dtype), in_order(x)
    return [x, ties, np.where(rng.random(shape) < 0.2, special, x), np.ones_like(x), rising, rising[..., ::-1]]


def descending(x, axis=-1):
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sample(0.25)
def test_sort(dtype, target):
    model = compiled(
        lambda x: [td.argsort(x), td.argsort(x, descending=True), td.sort(x)], (dtype, ["n", "m"]), target=target
    )
    for shape in [(0, 5), (5, 0), (3, 1), (700, 7), (9, 128), (3, 129), (1, 5000), (1, 70001)]:
        for x in orders(dtype, *shape):
            assert_all_equal(model(x), [np.argsort(x, kind="stable"), descending(x), in_order(x)])


@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_sort_on_any_axis(axis):
    x = np.round(normal(5, 150, 9) * 9)
    assert_equal(td.jit(td.argsort)(x, axis), np.argsort(x, axis, kind="stable"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sample(0.25)
def test_topk_with_k_from_data(dtype, target):
    def both(x, k):
        return [*td.topk(x, k), td.topk(x, k, largest=False)[1]]

    model = compiled(both, (dtype, ["n", "m"]), ("int64", []), target=target)
    for shape in [(2, 0), (0, 9), (4, 9), (3, 256), (2, 3001), (1, 50257)]:
        for x in orders(dtype, *shape):
            down, up = descending(x), np.argsort(x, kind="stable")
            for k in {min(k, shape[1]) for k in (0, 1, 5, 50, 200, 3000)}:
                assert_all_equal(model(x, k), [np.take_along_axis(x, down[:, :k], 1), down[:, :k], up[:, :k]])


def test_topk_agrees_with_pytorch():
    x = torch.tensor(normal(3, 20000))
    assert_all_equal([t.numpy() for t in td.jit(lambda x: td.topk(x * 2, 40))(x)], torch.topk(x * 2, 40))


@pytest.mark.parametrize("dtype", ["bool", "int32", "float32"])
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.sample(0.25)
def test_unique(dtype, axis, target):
    model = compiled(lambda x: td.unique(x, True, True, True, axis), (dtype, ["n", "m"]), target=target)
    for shape in [(0, 3), (3, 0), (1, 1), (40, 2), (2, 40), (300, 3)]:
        # NumPy's own result for slices with NaN depends on their bytes.
        for x in orders(dtype, *shape) if axis is None else orders(dtype, *shape)[:2]:
            assert_all_equal(model(x), np.unique(x, True, True, True, axis))


def random_boxes(count, spread, seed=0):
    rng = np.random.default_rng([count, seed])
    corners = rng.integers(0, spread, (count, 2))
    boxes = np.hstack([corners, corners + rng.integers(0, 30, (count, 2))]).astype("f4")
    return boxes, np.round(rng.random(count, "f4"), 2)


@pytest.mark.parametrize("threshold", [0.0, 0.2, 0.5, 1.0])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.sample(0.3)
def test_nms(threshold, dtype, target):
    def both(boxes, scores, labels):
        return [td.vision.nms(boxes, scores, threshold), td.vision.batched_nms(boxes, scores, labels, threshold)]

    model = compiled(both, (dtype, ["n", 4]), (dtype, ["n"]), ("int64", ["n"]), target=target)
    for count, spread in [(0, 1), (1, 1), (17, 9), (129, 30), (3000, 20), (3000, 400)]:
        boxes, scores = (torch.tensor(a.astype(dtype)) for a in random_boxes(count, spread))
        labels = torch.arange(count) % 3
        apart = boxes + labels[:, None] * 1024
        expected = [torchvision.ops.nms(b, scores, threshold) for b in (boxes, apart)]
        assert_all_equal([t.numpy() for t in model(boxes, scores, labels)], expected)


@pytest.mark.parametrize("centred", [0, 1])
def test_onnx_nms(centred, target):
    inputs = {
        "boxes": ("b", "n", 4),
        "scores": ("b", "c", "n"),
        "most": i64([0]),
        "overlap": f32([0]),
        "least": f32([0]),
    }
    source = model_of([node("NonMaxSuppression", list(inputs), center_point_box=centred)], inputs)
    model, session = td.compile(source, target=target), session_of(source)
    for count in (1, 40, 900):
        boxes = np.stack([random_boxes(count, 60, seed)[0] for seed in (0, 1)])
        boxes[:, ::3] = boxes[:, ::3, [2, 1, 0, 3]]
        scores = np.random.default_rng(count).random((2, 3, count), "f4")
        for most, least in [(0, 0), (3, 0.5), (2**63 - 1, -1), (100, 0.98), (100, 2)]:
            feeds = dict(zip(inputs, [boxes, scores, i64([most]), f32([0.4]), f32([least])], strict=True))
            assert_equal(model(**feeds), session.run(None, feeds)[0])
            if count < 100:
                assert_equal(interpret(source, feeds)[0], model(**feeds))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["int32", "float32", "float64"])
def test_medians_are_those_of_numpy_and_pytorch(dtype, target):
    model = compiled(lambda x: [td.median(x, 1), td.median(x, keepdims=True)], (dtype, (3, "n")), target=target)
    example = torch.zeros(3, 5, dtype=getattr(torch, dtype))
    graph = td.from_torch(lambda x: tuple(x.median(1)), (example,), dynamic_shapes=({1: torch.export.Dim.AUTO},))
    lower = td.compile(graph, target=target)
    for size in (2, 7, 300):
        for x in orders(dtype, 3, size):
            floats = x.astype("float32") if dtype == "int32" else x
            assert_all_equal(model(x), [np.median(floats, 1), np.median(floats, keepdims=True)])
            assert_all_equal(
                lower(np.ascontiguousarray(x)), [part.numpy() for part in torch.tensor(x.copy()).median(1)]
            )
    with pytest.raises(td.Error, match="is empty, so it has no median"):
        model(np.zeros((3, 0), dtype))
