"""Products with too few rows and columns for their threads, which split the sum instead."""

import numpy as np
import pytest
import treadle as td

RNG = np.random.default_rng(0)


def with_threads(model, threads, folder):
    model.save(folder / "model.tdl")
    return td.load(folder / "model.tdl", threads=threads)


def splits(model, *inputs):
    """A product that is one task has no loop to share, unless it splits its sum."""
    kernels = model._native.simulate(64, lambda: model(*inputs))
    return sum(loops for *_, loops in kernels) > 0


@pytest.mark.sample(0.5)
@pytest.mark.parametrize(
    ("k", "options", "tolerance"),
    [
        (4000, {}, 1e-5),
        (100_003, {}, 1e-5),
        (40_000, {"precision": "int16"}, 2e-2),
        (40_000, {"precision": "int8"}, 5e-2),
        (40_960, {"precision": "int8", "weights": "int4"}, 0.3),
        (40_960, {"weights": "int8"}, 5e-2),
    ],
    ids=str,
)
def test_the_result_is_the_same_with_any_number_of_threads(k, options, tolerance, local_target, tmp_path):
    weights, bias = RNG.standard_normal((k, 70), "f4"), RNG.standard_normal(70, "f4")
    x = td.input("x", ("n", k))
    alone = td.compile(td.Graph([x], [td.maximum(x @ weights + bias, 0)]), target=local_target, threads=1, **options)
    for threads in (3, 64):
        shared = with_threads(alone, threads, tmp_path)
        for rows in (0, 1, 5, 23):
            data = RNG.standard_normal((rows, k), "f4")
            expected = np.maximum(data.astype("f8") @ weights + bias, 0)
            np.testing.assert_allclose(alone(data), expected, rtol=0, atol=tolerance * 3 * k**0.5)
            np.testing.assert_array_equal(shared(data), alone(data))


def test_batches_of_two_inputs_with_a_symbolic_sum(local_target, tmp_path):
    a, b = td.input("a", ("batch", 3, "k")), td.input("b", ("batch", "k", 8))
    alone = td.compile(td.Graph([a, b], [a @ b]), target=local_target, threads=1)
    shared = with_threads(alone, 8, tmp_path)
    for batch, k in [(1, 0), (2, 5), (3, 70_001), (1, 300_000)]:
        left, right = RNG.random((batch, 3, k), "f4"), RNG.random((batch, k, 8), "f4")
        left[0, 1, k // 2 :] = np.inf
        np.testing.assert_allclose(alone(left, right), left.astype("f8") @ right, rtol=1e-6)
        np.testing.assert_array_equal(shared(left, right), alone(left, right))
    assert splits(alone, left, right)
