"""Wrong nodes are refused or compiled, and never crash. TREADLE_MISUSED_OPS=0:20000 runs more of them."""

import os

import numpy as np
import pytest
import treadle as td
from misused_ops import misused_model

SEEDS = range(*map(int, os.environ.get("TREADLE_MISUSED_OPS", "0:600").split(":")))


def refusal_of(model):
    try:
        compiled = td.compile(model, memory_limit=50_000_000)
        shapes = [[size if isinstance(size, int) else 2 for size in info.shape] for info in compiled.inputs]
        inputs = zip(compiled.inputs, shapes, strict=True)
        if all(np.prod(shape, dtype=float) < 1e6 for shape in shapes):
            compiled.run({info.name: np.ones(shape, info.dtype) for info, shape in inputs}, timeout=1)
    except td.Error as error:
        return str(error)
    return ""


@pytest.mark.sample(0.25)
@pytest.mark.parametrize("first", SEEDS[::50])
def test_misused_ops(first):
    refusals = {seed: refusal_of(misused_model(seed)) for seed in range(first, first + 50)}
    assert {seed: text for seed, text in refusals.items() if "internal error" in text} == {}
    assert 0.2 < np.mean(list(map(bool, refusals.values()))) < 0.9
