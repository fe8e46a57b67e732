"""Each op with random attributes and optional inputs, against ONNX Runtime, which defines the com.microsoft ops.

TREADLE_RANDOM_NODES=first:end runs other seeds.
"""

import os

import contrib_cases
import numpy as np
import pytest
import standard_cases
from differential import Case, Draw, check_case
from treadle import _compiler

CASES = standard_cases.CASES | contrib_cases.CASES
SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_NODES", "0:40").split(":")))


def count_checked(op, seeds, **options):
    return sum(check_case(op, CASES[op](Draw(op, seed)), is_symbolic=seed % 2 == 1, **options) for seed in seeds)


@pytest.mark.parametrize("op", CASES)
def test_the_imported_graph(op):
    assert count_checked(op, SEEDS, compiles=False) >= len(SEEDS) // 8


@pytest.mark.sample(0.15)
@pytest.mark.parametrize("op", CASES)
def test_the_compiled_model(op):
    assert count_checked(op, SEEDS[: len(SEEDS) // 3], compiles=True) > 0


def test_a_quantized_pool_counts_what_hangs_past_its_padding():
    x, quantization = np.arange(100, 125, dtype="u1").reshape(1, 1, 5, 5), [np.float32(1), np.uint8(0)]
    window = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1}
    case = Case([x, *quantization * 2], window, rounds=True)
    assert check_case("com.microsoft.QLinearAveragePool", case, compiles=True)


def test_every_op_of_onnx_runtime_has_cases():
    """The blocked ops are checked in whole files, by test_onnx_optimized.py."""
    assert {op for op in _compiler.supported_ops() if op.rpartition(".")[0] == "com.microsoft"} == set(
        contrib_cases.CASES
    )
