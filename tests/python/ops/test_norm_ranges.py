"""Norms hold for very large and very small values, and for a mean that is far larger than the spread."""

import numpy as np
import pytest
import treadle as td

from support import assert_close, interpret, model_of, node, normal

SHAPE = (2, 4, 3, 50)
ONES, ZEROS = np.ones(4), np.zeros(4)


def standardized(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def lengths(x, order, axis):
    return np.linalg.norm(x, order, axis, keepdims=True)


def norms(epsilon):
    """For each: the op, its constant operands, its attributes, and its definition."""
    own = {"epsilon": float(epsilon)}
    return [
        ("LayerNormalization", [np.ones(50)], own, lambda x: standardized(x, 3, epsilon)),
        ("RMSNormalization", [np.ones(50)], own, lambda x: x / np.sqrt((x * x).mean(3, keepdims=True) + epsilon)),
        ("InstanceNormalization", [ONES, ZEROS], own, lambda x: standardized(x, (2, 3), epsilon)),
        (
            "GroupNormalization",
            [ONES, ZEROS],
            own | {"num_groups": 2},
            lambda x: standardized(x.reshape(2, 2, -1), 2, epsilon).reshape(SHAPE),
        ),
        ("LpNormalization", [], {"p": 1}, lambda x: x / lengths(x, 1, 3)),
        ("LpNormalization", [], {"axis": 1}, lambda x: x / lengths(x, 2, 1)),
        (
            "MeanVarianceNormalization",
            [],
            {},
            lambda x: (x - x.mean((0, 2, 3), keepdims=True)) / (x.std((0, 2, 3), keepdims=True) + 1e-9),
        ),
    ]


def model_of_all(cases, dtype, shape):
    constants = {f"c{i}.{j}": c.astype(dtype) for i, case in enumerate(cases) for j, c in enumerate(case[1])}
    nodes = [
        node(op, ["x", *(f"c{i}.{j}" for j in range(len(operands)))], f"y{i}", **attributes)
        for i, (op, operands, attributes, _) in enumerate(cases)
    ]
    return model_of(nodes, {"x": (dtype, shape)}, [f"y{i}" for i in range(len(cases))], constants, opset=23)


def check(run, cases, x, tolerance):
    for result, (*_, definition) in zip(run(x), cases, strict=True):
        assert np.isfinite(result).all()
        assert_close(result, definition(x.astype(np.longdouble)).astype(x.dtype), tolerance)


def extremes():
    x = normal(*SHAPE)
    return [*(x * np.float32(size) for size in (1, 1e20, 1e30, 5e37, 1e-25)), x + 1e6, (x + 1e5) * np.float32(1e30)]


def test_float32(target):
    cases = norms(np.float32(1e-5))
    model = td.compile(model_of_all(cases, "float32", SHAPE), target=target)
    for x in [*extremes(), np.full(SHAPE, 1e30, np.float32)]:
        check(model, cases, x, 2e-6)


def test_without_an_epsilon_at_symbolic_sizes():
    cases = norms(0)
    source = model_of_all(cases, "float32", ("n", 4, "h", 50))
    model = td.compile(source)
    for x in [*extremes(), normal(*SHAPE) * np.float32(1e-41)]:
        check(model, cases, x, 2e-6)
    check(lambda x: interpret(source, {"x": x}), cases, extremes()[2], 2e-6)


def test_float16_near_its_limits():
    cases = norms(np.float32(1e-5))
    model = td.compile(model_of_all(cases, "float16", SHAPE))
    for x in (np.clip(normal(*SHAPE) * 4e4, -65504, 65504), normal(*SHAPE) * 100 + 6e4, normal(*SHAPE) * 1e-5):
        check(model, cases, x.astype(np.float16), 1e-3)


@pytest.mark.parametrize(("dtype", "sizes"), [("float32", [1e30, 1e-25, 0]), ("float64", [1e300, 1e-300, 0])])
def test_euclidean_lengths(dtype, sizes):
    nodes = [node("ReduceL2", "x rows", "y", keepdims=0), node("ReduceL2", "x columns", "z")]
    axes = {"rows": np.int64([1]), "columns": np.int64([0])}
    model = td.compile(model_of(nodes, {"x": (dtype, ("m", "n"))}, "y z", axes))
    x = normal(5, 40, dtype=dtype)
    for size in np.array(sizes, dtype):
        y, z = model(x * size)
        assert_close(y, lengths(x, 2, 1)[:, 0] * size, 1e-6)
        assert_close(z, lengths(x, 2, 0) * size, 1e-6)
    assert model(np.array([[np.inf, 1]], dtype))[0] == np.inf


def test_a_long_row_that_starts_with_an_outlier():
    x = normal(1, 1_000_000) * np.float32(1e-3)
    x[0, 0] = 100
    source = model_of([node("LayerNormalization", "x scale")], {"x": x}, constants={"scale": np.ones(1, np.float32)})
    assert_close(td.compile(source)(x)[:, 1:], standardized(x.astype(float), 1, 1e-5)[:, 1:].astype(np.float32), 2e-6)


def test_batch_norm_by_its_own_statistics():
    constants = {"ones": ONES.astype(np.float32), "zeros": ZEROS.astype(np.float32)}
    nodes = [node("BatchNormalization", "x ones zeros zeros ones", "y mean variance", training_mode=1)]
    model = td.compile(model_of(nodes, {"x": SHAPE}, constants=constants))
    for x in extremes():
        assert_close(model(x), standardized(x.astype(float), (0, 2, 3), 1e-5).astype(np.float32), 2e-6)
