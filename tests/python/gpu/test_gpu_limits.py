"""OpenCL devices with no float64, no 64-bit atomics, or a limit on one buffer. PoCL is made to act as such."""

import os
import subprocess
import sys

import numpy as np
import pytest
import treadle as td

from support import assert_close, assert_equal, compiled, model_of, node, normal


def awkward_doubles(seed):
    rng = np.random.default_rng(seed)
    edges = np.array(
        [0, 5e-324, 2.3e-308, 1e-45, 0.5, 1, 1.5, 2.5, 2**52 - 0.5, 2**63, 3.4028235e38, 1.7e308, np.inf, np.nan]
    )
    pairs = np.meshgrid(np.r_[edges, -edges], np.r_[edges, -edges])[seed].ravel()
    near_one = 1 + rng.integers(-9, 9, 2000) * 2.0 ** rng.integers(-53, -20, 2000)
    return np.r_[pairs, rng.integers(2**64, size=9000, dtype="u8").view("f8"), rng.normal(size=9000) * 99, near_one]


def float64_gives_the_bits_of_the_cpu():
    def everything(a, b):
        whole = a.astype("int64")
        rounded = [
            td.floor(a),
            td.ceil(a),
            td.round(a),
            a.astype("float32"),
            whole,
            a.astype("uint64"),
            a.astype("int32"),
        ]
        widened = [each.astype("float64") for each in (a.astype("float32"), whole * 3, whole.astype("uint64") * 5)]
        return [a + b, a - b, a * b, a / b, td.sqrt(a), -abs(a), td.maximum(a, b), a < b, a == b, *rounded, *widened]

    a, b, specs = awkward_doubles(0), awkward_doubles(1), [("float64", ["n"])] * 2
    for ours, theirs in zip(*(compiled(everything, *specs, target=t)(a, b) for t in ("opencl", "native")), strict=True):
        assert_equal(ours, theirs)
        is_number = theirs == theirs
        assert ours[is_number].tobytes() == theirs[is_number].tobytes()
    x = np.exp(normal(3000, dtype="f8") * 3)
    results = compiled(lambda x: [td.sin(x), td.cos(x), td.log(x)], specs[0], target="opencl")(x)
    assert_close(np.stack(results), np.stack([np.sin(x), np.cos(x), np.log(x)]), 1e-15)
    with pytest.raises(td.Error, match=r"(?s)cannot build the model: .*emulated_float64_tanh"):
        compiled(td.tanh, specs[0], target="opencl")(x)


def float32_models_run():
    nodes = [
        node("Resize", ["x", "", "scales"], "resized", mode="linear"),
        node("DFT", "x", "spectrum"),
        node("CumSum", "line axis", "sums"),
        node("ScatterElements", "line places updates", "stored"),
        node("ScatterElements", "counts places terms", "added", reduction="add"),
        node("ScatterElements", "counts places terms", "largest", reduction="max"),
    ]
    places, terms = np.random.default_rng(0).integers([[50], [2**62]], size=(2, 3000))
    feeds = {"x": normal(2, 12, 2), "line": normal(9000), "counts": np.arange(50) - 25}
    feeds |= {"places": places, "updates": normal(3000), "terms": terms - 2**61}
    inputs = {name: (array.dtype, (None,) * array.ndim) for name, array in feeds.items()}
    constants = {"scales": np.float32([1, 1.7, 1]), "axis": np.int64(0)}
    source = model_of(nodes, inputs, [each.output[0] for each in nodes], constants)
    for ours, theirs in zip(*(td.compile(source, target=t)(**feeds) for t in ("opencl", "native")), strict=True):
        assert_close(ours, theirs) if ours.dtype.kind == "f" else assert_equal(ours, theirs)


def weights_need_not_fit_one_buffer():
    tables = [np.full((24 << 10, 1 << 10), number, "f4") for number in (1, 2, 4)]
    model = compiled(lambda rows: sum(td.constant(table)[rows] for table in tables), ("int64", [2]), target="opencl")
    assert_equal(model(np.int64([0, -1])), np.full((2, 1024), 7, "f4"))
    with pytest.raises(td.Error, match=f"the OpenCL device allows {256 << 20}"):
        compiled(lambda x: x[:, None] + x, ("float32", [9000]), target="opencl")(normal(9000))


@pytest.mark.parametrize(
    "check", [float64_gives_the_bits_of_the_cpu, float32_models_run, weights_need_not_fit_one_buffer]
)
def test_on_a_limited_device(check):
    limits = {"POCL_EXTRA_BUILD_FLAGS": "-DWITHOUT_EXTENSIONS", "POCL_MEMORY_LIMIT": "1"}
    subprocess.run([sys.executable, __file__, check.__name__], env=os.environ | limits, check=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
