"""Optimised code against the unoptimised interpreter, and both against NumPy.

TREADLE_RANDOM_GRAPHS=first:end runs other seeds.
"""

import os

import numpy as np
import pytest
import treadle as td
from random_graphs import random_graph

from support import interpret

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_GRAPHS", "0:200").split(":")))


def assert_within(actual, expected, error, label):
    if error:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error, err_msg=label, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, target):
    model, calls, outputs = random_graph(seed)
    compiled = td.compile(model, target=target)
    for call, feeds in enumerate(calls):
        results = compiled.run(feeds)
        for output, interpreted in zip(outputs, interpret(model, feeds), strict=True):
            label = f"{output.name} in call {call}"
            assert_within(interpreted, output.arrays[call], output.error, f"interpreted {label}")
            assert_within(results[output.name], interpreted, output.error, f"compiled {label}")
