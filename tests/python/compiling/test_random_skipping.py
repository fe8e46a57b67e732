"""The passes that skip work, in the checking mode, against the unoptimised interpreter.

TREADLE_RANDOM_GRAPHS=first:end runs other seeds.
"""

import os

import numpy as np
import pytest
import treadle as td
from random_skipping import FAMILIES, padded_batch

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_GRAPHS", "0:100").split(":")))


@pytest.fixture(autouse=True)
def _poison(monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(0.25)
def test_a_random_graph(family, seed):
    check(family(seed), family is padded_batch)


@pytest.mark.parametrize("seed", [229, 240])
def test_padding_with_a_length_pinned_to_one(seed):
    check(padded_batch(seed), True)


def check(sample, hides_nan):
    model = td.compile(sample.graph, **sample.options)
    for call in sample.calls:
        results = model.run({info.name: array for info, array in zip(model.inputs, call, strict=True)})
        for actual, plain in zip(results.values(), sample.graph._graph.interpret(call), strict=True):
            expected = np.where(call[1][:, :, None], plain, 0) if "padding" in sample.options else plain
            # A hidden token's NaN reaches every other in the plain graph, by way of a weight of zero.
            is_compared = ~np.isnan(expected) | (not hides_nan)
            assert actual.shape == expected.shape
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(actual[is_compared], expected[is_compared], rtol=0, atol=1e-5 * scale)
    assert {phrase: phrase in td.explain(model) for phrase in sample.skips} == sample.skips, td.explain(model)
