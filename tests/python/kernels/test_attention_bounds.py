"""Attention over ranges of keys, and over more keys than one chunk holds."""

import numpy as np
import pytest
import treadle as td

from support import assert_close, compiled, normal

LOWEST = np.finfo("f4").min
MASKS = {
    "causal": lambda gap, key, length: gap >= 0,
    "window": lambda gap, key, length: (gap >= 0) & (gap < 100),
    "length": lambda gap, key, length: key < length,
    "last keys": lambda gap, key, length: (key >= length) & (gap >= 0),
    "late start": lambda gap, key, length: key % 1200 >= 1100,
}


def attend(xp, mask, hidden, q, k, v, length):
    key = xp.arange(k.shape[1])
    gap = xp.arange(q.shape[1])[:, None] + (k.shape[1] - q.shape[1]) - key
    logits = xp.where(MASKS[mask](gap, key, length), q @ k.transpose(0, 2, 1) / 4, hidden)
    if xp is td:
        return td.nn.softmax(logits) @ v
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def model_for(mask, hidden, **options):
    specs = [("float32", (2, name, 48)) for name in ("queries", "keys", "keys")]
    return compiled(lambda *x: attend(td, mask, hidden, *x), *specs, ("int64", ()), **options)


def operands(queries, keys):
    return normal(2, queries, 48), normal(2, keys, 48), normal(2, keys, 49)[..., 1:].copy()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("hidden", "precision"), [(-np.inf, "float32"), (LOWEST, "float32"), (-np.inf, "int16")])
def test_a_mask(mask, hidden, precision, local_target):
    model = model_for(mask, hidden, precision=precision, target=local_target)
    assert "Masks: 1 attention skips" in td.explain(model)
    for queries, keys, length in [(1, 2500, 1300), (70, 70, 0), (301, 301, 77), (1111, 2500, 2001)]:
        arrays = operands(queries, keys)
        expected = attend(np, mask, float(hidden), *(x.astype("f8") for x in arrays), length).astype("f4")
        assert_close(model(*arrays, length), expected, 1e-5 if precision == "float32" else 2e-3)


@pytest.mark.parametrize("precision", ["float32", "int16"])
def test_what_a_hidden_key_holds_reaches_no_result(precision, any_cpu):
    model, (q, k, v) = model_for("window", -np.inf, precision=precision, target=any_cpu), operands(150, 230)
    expected = model(q, k, v, 0)
    k[:, 200:], v[:, 200:] = np.nan, np.inf
    actual = model(q, k, v, 0)
    assert_close(actual[:, :120], expected[:, :120], 1e-5 if precision == "float32" else 2e-3)
    assert np.isnan(actual[:, 120:]).all()


def test_an_infinite_value_among_many_keys():
    q, k, v = operands(60, 2300)
    v[0, 5, 3], v[1, 2290, 7] = np.inf, 1e30
    actual = model_for("causal", -np.inf)(q, k, v, 0)
    assert np.isposinf(actual[0, :, 3]).all()
    expected = attend(np, "causal", -np.inf, *(x.astype("f8") for x in (q, k, v)), 0).astype("f4")
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_a_mask_of_positions_is_not_stored():
    """It would take 400 MB as flags."""
    model, arrays = model_for("window", -np.inf, memory_limit=64 << 20), operands(20_000, 20_000)
    q, k, v = (x[:, -200:].astype("f8") for x in arrays)
    assert_close(model(*arrays, 0)[:, -50:], attend(np, "window", -np.inf, q, k, v, 0)[:, -50:].astype("f4"))
