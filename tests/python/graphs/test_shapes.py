"""Symbolic and data-dependent shapes, and control flow."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import treadle as td

from onnx import TensorProto
from support import assert_equal, f32, graph_of, i64, kernels_run, model_of, node, normal


def branch(condition, then, otherwise, outputs="y"):
    arms = [graph_of(nodes, outputs=list(nodes[-1].output)) for nodes in (then, otherwise)]
    return node("If", [condition], outputs, then_branch=arms[0], else_branch=arms[1])


def test_nonzero_reshape_if_from_two_threads(target):
    nodes = [
        node("NonZero", "x", "where"),
        node("Reshape", "where flat", "index"),
        node("Size", "index", "count"),
        node("Greater", "count limit", "many"),
        branch("many", [node("Gather", "x index", "kept")], [node("Neg", "x", "negated")]),
    ]
    source = model_of(nodes, {"x": ("n",)}, "y index", {"flat": i64([-1]), "limit": i64(3)})
    model = td.compile(source, target=target, threads=2)

    def serve(seed):
        rng = np.random.default_rng(seed)
        taken = set()
        for _ in range(500):
            n = rng.choice([0, 1, 6, 100, 100_000])
            x = (rng.random(n, "f") + 1) * (rng.random(n) < rng.choice([0, 0.5, 1]))
            y, index = model(x)
            assert_equal(index, np.flatnonzero(x))
            assert_equal(y, x[index] if len(index) > 3 else -x)
            taken.add(len(index) > 3)
        return taken

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(serve, [1, 2])) == [{False, True}] * 2


def test_a_data_dependent_size_shows_as_a_symbol():
    source = model_of([node("NonZero", "x")], {"x": (4, 4)})
    assert "int64[2, count]" in str(td.from_onnx(source))
    assert td.compile(source).outputs[0].shape == (2, "count")


def test_nested_branches_capture_outer_values(target):
    inner = branch(
        "b",
        [node("Add", "twice w", "sum")],
        [node("NonZero", "twice", "i"), node("Cast", "i", "f", to=1), node("Squeeze", "f zero", "s")],
        "z",
    )
    nodes = [
        node("Add", "x x", "twice"),
        branch("a", [inner], [node("Identity", "w", "copy")], "chosen"),
        node("Relu", "chosen"),
    ]
    inputs = {"x": (3,), "a": ("bool", ()), "b": ("bool", ())}
    model = td.compile(model_of(nodes, inputs, constants={"w": f32([1, -1, 1]), "zero": i64([0])}), target=target)
    for a, b, expected in [(True, True, [3, 0, 7]), (True, False, [0, 2]), (False, True, [1, 0, 1])]:
        assert_equal(model(f32([1, 0, 3]), a, b), f32(expected))


def test_a_branch_that_is_not_taken_cannot_fail():
    nodes = [branch("c", [node("Gather", "w far", "bad")], [node("Gather", "w near", "good")])]
    model = td.compile(
        model_of(nodes, {"c": ("bool", ())}, constants={"w": f32([1, 2]), "far": i64(9), "near": i64(1)})
    )
    assert model(False) == 2
    with pytest.raises(td.Error, match="index 9"):
        model(True)


def test_an_exported_squeeze_takes_the_likely_branch_under_a_check():
    nodes = [
        node("Shape", "x", "n", start=1),
        node("Equal", "n one", "is_one"),
        branch("is_one", [node("Squeeze", "x one", "squeezed")], [node("Identity", "x", "same")]),
    ]
    source = model_of(nodes, {"x": (3, "n")}, constants={"one": i64([1])})
    assert td.compile(source)(normal(3, 1)).shape == (3,)
    with pytest.raises(td.Error, match="ranks are fixed at compile time"):
        pickle.loads(pickle.dumps(td.compile(source)))(normal(3, 2))
    assert td.compile(source)(normal(3, 2)).shape == (3, 2)
    assert td.compile(source, dims={"n": 2})(normal(3, 2)).shape == (3, 2)


def test_shape_arithmetic_runs_in_no_kernel():
    nodes = [
        node("Shape", "x", "shape"),
        node("Cast", "shape", "real", to=TensorProto.FLOAT),
        node("Mul", "real scale", "scaled"),
        node("Floor", "scaled", "floored"),
        node("Cast", "floored", "sizes", to=TensorProto.INT64),
        node("Equal", "sizes zero", "is_zero"),
        node("Where", "is_zero one sizes", "ends"),
        node("Slice", "x zero ends"),
    ]
    model = td.compile(
        model_of(nodes, {"x": ("h", "w")}, constants={"scale": f32([0.5, 0.7]), "zero": i64([0, 0]), "one": i64(1)})
    )
    assert_equal(model(normal(9, 10)), normal(9, 10)[:4, :7])
    assert_equal(model(normal(1, 3)), normal(1, 3)[:1, :2])
    assert len(kernels_run(model, {"x": normal(9, 10)})) == 1


def test_a_shape_from_an_input():
    model = td.compile(model_of([node("Reshape", "x shape")], {"x": (2, "n"), "shape": i64([0, 0, 0])}))
    x = normal(2, 12)
    assert_equal(model(x, [0, -1, 4]), x.reshape(2, 3, 4))
    for shape in ([5, 1, 1], [-1, -1, 2], [-2, -3, 4], [2**62, 2**62, 24], [-1, 5, 1]):
        with pytest.raises(td.Error, match=r"cannot reshape \(2, 12\)|too large"):
            model(x, shape)


def test_a_huge_shape_from_data_is_an_error():
    model = td.compile(model_of([node("ConstantOfShape", "shape")], {"shape": i64([0, 0])}))
    for shape, message in [([2**32, 2**32], "too large"), ([2**23, 2**23], "out of memory"), ([-1, 2], "negative")]:
        with pytest.raises(td.Error, match=message):
            model(shape)
    assert_equal(model([1, 2]), f32([[0, 0]]))


@pytest.mark.parametrize("imported", [False, True])
def test_pinning(imported):
    source = model_of([node("Add", "a b")], {"a": ("n", "m"), "b": ("n", None)})
    source = td.from_onnx(source) if imported else source
    model = td.compile(source, dims={"m": 4}, shapes={"b": (2, 1)})
    assert [info.shape for info in (*model.inputs, *model.outputs)] == [(2, 4), (2, 1), (2, 4)]
    assert_equal(model(normal(2, 4), normal(2, 1)), normal(2, 4) + normal(2, 1))
    with pytest.raises(td.Error, match=r"expected shape \(2, 4\), but got \(3, 4\)"):
        model(normal(3, 4), normal(3, 1))
    for options, message in [
        ({"dims": {"k": 1}}, 'no dimension named "k"; its symbolic dimensions are "n", "m"'),
        ({"dims": {"n": -1}}, "cannot have the size -1"),
        ({"dims": {"n": 1.5}}, "must be an integer"),
        ({"shapes": {"c": (1,)}}, 'no input "c"'),
        ({"shapes": {"a": (1,)}}, "does not fit"),
        ({"dims": {"n": 2}, "shapes": {"a": (3, 1)}}, "does not fit"),
    ]:
        with pytest.raises(td.Error, match=message):
            td.compile(source, **options)
