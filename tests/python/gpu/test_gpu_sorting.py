"""Sorting, top-k and NMS on a GPU."""

import numpy as np
import pytest
import treadle as td
from devices import devices_used
from gpu_samples import boxes

from support import assert_all_equal, assert_equal, compiled, model_of, node, normal


@pytest.mark.parametrize("dtype", ["float32", "int64", "uint8"])
def test_a_sort_is_stable_at_any_length(dtype, gpu):
    model = compiled(td.argsort, (dtype, ["rows", "n"]), target=gpu)
    for shape in [(3, 1), (2, 0), (0, 5), (2, 77), (1, 1024), (2, 1025), (1, 5000)]:
        x = np.abs(normal(*shape) * 20).round().astype(dtype)
        if dtype == "float32":
            x[:, 3::50] = np.nan
        assert_equal(model(x), np.argsort(x, kind="stable"))
    assert devices_used(model, x) == {gpu}


def test_topk_with_any_k_along_the_first_axis(gpu):
    model = compiled(lambda x, k: td.topk(x, k.shape[0], axis=0)[1], ("float32", ["n", 2]), ("bool", ["k"]), target=gpu)
    for size, k in [(9, 0), (9, 9), (5000, 1), (5000, 30), (5000, 1500), (4097, 4097)]:
        x = (normal(size, 2) * 50).round()
        assert_equal(model(x, np.zeros(k, bool)), np.argsort(-x, axis=0, kind="stable")[:k])


def test_unique_and_median_stay_on_the_gpu(gpu):
    model, x = compiled(lambda x: [td.unique(x), td.median(x)], ("float32", [1500]), target=gpu), normal(1500).round(1)
    assert_all_equal(model(x), [np.unique(x), np.median(x)])
    assert devices_used(model, x) == {gpu}


def test_nms_of_any_count(gpu):
    specs = ("float32", ["n", 4]), ("float32", ["n"]), ("int64", ["n"])
    model, on_cpu = (compiled(lambda *x: td.vision.batched_nms(*x, 0.4), *specs, target=t) for t in (gpu, "native"))
    for count in (0, 1, 256, 1100):
        arrays = boxes(count), normal(count).round(1), np.arange(count) % 3
        assert_equal(model(*arrays), on_cpu(*arrays))
    assert 256 < len(model(*arrays)) < 1000
    assert devices_used(model, *arrays) == {gpu}


def test_nms_by_class_with_a_limit_and_a_lowest_score(gpu):
    feeds = {"boxes": boxes(1400).reshape(2, 700, 4), "scores": normal(2, 3, 700), "most": np.int64([0])}
    constants = {"overlap": np.float32([0.5]), "lowest": np.float32([-0.5])}
    source = model_of([node("NonMaxSuppression", [*feeds, *constants])], feeds, constants=constants)
    model, on_cpu = td.compile(source, target=gpu), td.compile(source)
    for most in (0, 5, 150, 1000):
        feeds["most"] = np.int64([most])
        assert_equal(model(**feeds), on_cpu(**feeds))
