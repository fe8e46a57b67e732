"""PyTorch's own OpInfo samples, beside eager mode. An op matches on every sample, or is refused; none is wrong.

A few samples of each op are traced as one graph. TREADLE_OPINFO=all takes them all, and TREADLE_OPINFO_DTYPE names
another dtype.
"""

import os
import warnings

import pytest
import torch
import treadle as td
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree
from torch_support import DEVICE

DTYPE = getattr(torch, os.environ.get("TREADLE_OPINFO_DTYPE", "float32"))
MOST_SAMPLES = 10_000 if os.environ.get("TREADLE_OPINFO") == "all" else 4
# Their results are unspecified, or depend on the memory around a tensor.
UNSPECIFIED = ("empty", "new_empty", "resize", "as_strided.partial_views", "torch.ops.aten._flash", "jiterator")
# These draw from another generator, so only their shapes and dtypes can agree. test_torch_random.py has the rest.
RANDOM = {"bernoulli", "exponential", "multinomial", "normal", "uniform", "pca_lowrank", "svd_lowrank"}
RANDOM |= {"rand_like", "randint", "randint_like", "randn", "randn_like"}
RANDOM |= {f"nn.functional.{name}" for name in ("dropout2d", "dropout3d", "feature_alpha_dropout")}
# The signs of these ops' vectors are free, so only the result at this position is compared with eager mode's.
# test_torch_linear_algebra.py checks the vectors.
VALUES_AT = {"linalg.svd": 1, "svd": 1, "linalg.eigh": 0}


def name_of(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


OPS = [op for op in op_db if op.supported_dtypes(DEVICE) and not name_of(op).startswith(UNSPECIFIED)]


def outcome(op):
    """The reason for a refusal, or None."""
    dtypes = op.supported_dtypes(DEVICE)
    dtype = next((each for each in (DTYPE, torch.int64, torch.complex64) if each in dtypes), None)
    if op.name == "matrix_exp" and dtype == torch.float32:
        dtype = torch.float64  # In float32, eager mode's own error exceeds the tolerance.
    if dtype is None:
        return "it takes none of these dtypes"
    torch.manual_seed(0)
    samples = list(op.sample_inputs(DEVICE, dtype))
    samples = samples[:: -(-len(samples) // MOST_SAMPLES) or 1]
    if not samples:
        return "it has no samples"
    leaves, tree = pytree.tree_flatten([(sample.input, sample.args, sample.kwargs) for sample in samples])
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def function(*given):
        rest = iter(given)
        calls = pytree.tree_unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in leaves], tree)
        return [op(first, *args, **kwargs) for first, args, kwargs in calls]

    try:
        actual = td.compile(td.from_torch(function, tensors))(*tensors)
    except td.Error as error:
        return str(error)
    actual = pytree.tree_map(lambda x: torch.as_tensor(x) if hasattr(x, "shape") else x, actual)
    expected = function(*tensors)
    is_random = op.name in RANDOM and op.variant_test_name != "without_train"
    if is_random or op.name in VALUES_AT:
        torch.testing.assert_close(*(pytree.tree_map(torch.zeros_like, x) for x in (actual, expected)))
        if is_random:
            return None
        actual, expected = ([results[VALUES_AT[op.name]] for results in x] for x in (actual, expected))
    tolerance = {"rtol": 1e-4, "atol": 1e-4} if dtype in (torch.float32, torch.complex64) else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    return None


@pytest.fixture(scope="module")
def matched():
    return set()


@pytest.mark.parametrize("op", OPS, ids=name_of)
@pytest.mark.sample(0.12)
def test_op(op, matched):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        refusal = outcome(op)
    if refusal:
        assert "internal error" not in refusal
        print(f"REFUSED {name_of(op)}: {refusal[:300]!r}")
    else:
        matched.add(op.name)


@pytest.mark.slow
def test_enough_ops_match(matched):
    print(f"{len(matched)} of {len({op.name for op in OPS})} ops match")
    assert len(matched) >= 250
