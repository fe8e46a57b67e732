"""Kinds of fault that other compilers have shipped. `check_op` tries each at run time and folded at compile time."""

import mmap

import numpy as np
import pytest
import torch
import treadle as td

from support import assert_equal, check_op, f32, i64, model_of, node, normal, op_results

NAN = np.nan
ONE_TO_FIVE = f32([1, 2, 3, 4, 5])


def test_empty_tensors(target):
    check_op("MatMul", [normal(4, 0), normal(0, 4)], np.zeros((4, 4), "f4"), target)
    check_op("MatMul", [normal(0, 3), normal(3, 4)], np.zeros((0, 4), "f4"), target)
    check_op("ReduceSum", [normal(0)], f32([0]), target)
    check_op("ReduceProd", [normal(0)], f32([1]), target)
    check_op("ReduceMax", [normal(0)], f32([-np.inf]), target)
    check_op("ReduceMean", [normal(0)], f32([NAN]), target)
    check_op("Softmax", [normal(3, 0)], normal(3, 0), target)
    check_op("Concat", [normal(0, 2), f32([[1, 2]])], f32([[1, 2]]), target, axis=0)
    check_op("Gather", [ONE_TO_FIVE, i64([])], f32([]), target)
    check_op("NonZero", [normal(2, 0)], np.zeros((2, 0), "i8"), target)
    check_op("Conv", [normal(0, 2, 4, 4), normal(3, 2, 3, 3)], np.zeros((0, 3, 2, 2), "f4"), target, fixed=[1])


def test_an_empty_product_writes_all_its_zeros(target):
    model = td.compile(model_of([node("MatMul", "a b")], {"a": (40, "k"), "b": ("k", 40)}), target=target)
    out = np.full((40, 40), 7, "f4")
    model.run({"a": normal(40, 0), "b": normal(0, 40)}, out={"y": out})
    assert not out.any()


def test_negative_indices(target):
    check_op("Gather", [ONE_TO_FIVE, i64([-1, -3, 0])], f32([5, 3, 1]), target)
    check_op("GatherElements", [ONE_TO_FIVE, np.array([-1, -5], "i4")], f32([5, 1]), target)
    check_op("GatherND", [ONE_TO_FIVE, i64([[-2]])], f32([4]), target, fixed=[1])


@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("index", [5, -6, 2**63 - 1, -(2**63), 2**32])
def test_an_index_out_of_range_is_an_error(op, index, target):
    named = {"x": ONE_TO_FIVE, "i": i64([index])}
    message = f'index {index} in "i" is out of range for axis 0 of "x", whose size is 5'
    with pytest.raises(td.Error, match=message):
        td.compile(model_of([node(op, "x i")], named), target=target)(**named)
    with pytest.raises(td.Error, match=message):
        td.compile(model_of([node(op, "x i")], constants=named), target=target)()


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [(9, 0, -3, [9, 6, 3]), (0, 5, -1, []), (-1, -(2**63), -(2**63), [9]), (1, 2**63 - 1, 2**63 - 1, [1])],
)
def test_steps(start, end, step, expected, target):
    operands = [np.arange(10, dtype="f4"), i64([start]), i64([end]), i64([0]), i64([step])]
    check_op("Slice", operands, f32(expected), target, fixed=[3])
    check_op("Slice", operands, f32(expected), target, fixed=[1, 2, 3, 4])


def test_huge_bounds(target):
    x = normal(1, 1, 1, 128)
    operands = [x, i64([0] * 4), i64([2**63 - 1, 2**31 - 1, 2**31 - 1, 2**63 - 1])]
    check_op("Slice", operands, x, target)
    check_op("Slice", operands, x, target, fixed=[1, 2])
    check_op("Range", [i64(2**62), i64(2**62 + 3), i64(1)], 2**62 + np.arange(3), target)


def test_integer_powers_are_exact(target):
    base, exponent = i64([3, -3, 7, 2, -1, 1, 0, 5]), i64([39, 39, 0, -1, -3, 1000, 70, 22])
    expected = i64([3**39, -(3**39), 1, 0, -1, 1, 0, 5**22])
    check_op("Pow", [base, exponent], expected, target)
    check_op("Pow", [base[:3], exponent[:3].astype("u1")], expected[:3], target)
    assert_equal(td.jit(td.power, target=target)(base, exponent), expected)


def test_integer_division(target):
    check_op("Div", [i64([8, -8, 7, -7]), i64([-3, 3, -2, 2])], i64([-2, -2, -3, -3]), target)
    check_op("Div", [i64([-(2**63)]), i64([-1])], i64([-(2**63)]), target)
    check_op("Mod", [i64([-(2**63), -5]), i64([-1, 2])], i64([0, 1]), target)


def test_integer_division_from_pytorch(target):
    def divide(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)

    a, b = torch.tensor([-5, 5, -(2**63)]), torch.tensor([2, -2, -1])
    model = td.compile(td.from_torch(divide, (a, b)), target=target)
    # As buffers they are not computed with in the trace, where PyTorch's own division would crash.
    module = type("Constants", (torch.nn.Module,), {"forward": lambda self: divide(self.a, self.b)})()
    module.a, module.b = torch.nn.Buffer(a), torch.nn.Buffer(b)
    folded = td.compile(td.from_torch(module), target=target)
    expected = [[-3, -3, -(2**63)], [1, -1, 0], [-2, -2, -(2**63)], [-1, 1, 0]]
    assert [x.tolist() for x in model(a, b)] == [x.tolist() for x in folded()] == expected
    with pytest.raises(td.Error, match="integer division by zero"):
        model(a, b * 0)


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_zero_divisor_is_an_error(op, target):
    named = {"a": i64([1, 2]), "b": i64([1, 0])}
    for inputs, constants in [(named, {}), ({}, named)]:
        with pytest.raises(td.Error, match=rf"\({op}\): integer division by zero"):
            td.compile(model_of([node(op, "a b")], inputs, constants=constants), target=target).run(inputs)


def test_nan(target):
    check_op("Relu", [f32([NAN, 1, NAN, -2])], f32([NAN, 1, NAN, 0]), target)
    check_op("Clip", [f32([NAN, 9]), f32(0), f32(6)], f32([NAN, 6]), target)
    for op in ("Max", "Min"):
        check_op(op, [f32([NAN, 1]), f32([1, NAN])], f32([NAN, NAN]), target)
        x = np.where(np.eye(40), NAN, 1).astype("f4")
        for axis in (0, 1):
            check_op(f"Reduce{op}", [x, i64([axis])], f32([NAN] * 40), target, fixed=[1], keepdims=0)
        check_op(f"Reduce{op}", [f32([2, NAN])], f32([NAN]), target)
        check_op(f"Arg{op}", [f32([1, NAN, 3, NAN, 0])], i64([1]), target)
    check_op("MaxPool", [f32([[[NAN, 1, 2, NAN]]])], f32([[[NAN, NAN]]]), target, kernel_shape=[2], strides=[2])
    check_op("Mul", [f32([NAN, np.inf]), f32(0)], f32([NAN, NAN]), target, fixed=[1])


@pytest.mark.parametrize(
    ("op", "others", "attributes"),
    [
        *((op, [], {}) for op in ["Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "HardSwish", "Softplus", "Mish"]),
        *((op, [], {}) for op in ["Softsign", "Sigmoid", "Gelu", "Sign", "GlobalMaxPool", "ReduceLogSumExp"]),
        ("PRelu", [f32([0])], {}),
        ("LpPool", [], {"kernel_shape": [2]}),
        ("ScatterElements", [i64([[[0]]]), f32([[[5]]])], {"reduction": "max"}),
        ("ScatterND", [i64([[0, 0, 0]]), f32([5])], {"reduction": "min"}),
    ],
)
@pytest.mark.sample(0.3)
def test_no_op_drops_a_nan(op, others, attributes, target):
    for result in op_results(op, [f32([[[NAN, 1]]]), *others], target, fixed=range(1, len(others) + 1), **attributes):
        assert np.isnan(result.flat[0])


def test_coordinates(target):
    x, source = np.arange(9, dtype="f4").reshape(3, 3), [0, 0, 0, 1, 1, 2, 2]
    options = {"mode": "nearest", "coordinate_transformation_mode": "half_pixel"}
    check_op("Resize", [x, f32([]), f32([2.5, 2.5])], x[source][:, source], target, fixed=[1, 2], **options)
    named = {"x": x, "scales": f32([2.5, 2.5])}
    model = td.compile(model_of([node("Resize", ["x", "", "scales"], **options)], named), target=target)
    assert_equal(model(**named), x[source][:, source])


@pytest.mark.parametrize(
    ("exclusive", "reverse", "expected"), [(1, 0, [0, 1, 3, 6]), (0, 1, [10, 9, 7, 4]), (1, 1, [9, 7, 4, 0])]
)
def test_rare_attributes(exclusive, reverse, expected, target):
    check_op(
        "CumSum", [f32([1, 2, 3, 4]), i64(0)], f32(expected), target, fixed=[1], exclusive=exclusive, reverse=reverse
    )


def test_a_symbolic_one(target):
    model = td.compile(model_of([node("Min", "x w")], {"x": ("n", 4), "w": (2, 4)}), target=target)
    for n in (1, 2):
        assert_equal(model(normal(n, 4), -normal(2, 4)), np.minimum(normal(n, 4), -normal(2, 4)))
    with pytest.raises(td.Error, match=r"cannot broadcast \(3, 4\) with \(2, 4\): 3 != 2"):
        model(normal(3, 4), normal(2, 4))


def test_either_symbol_may_be_one(target):
    model = td.compile(model_of([node("Sub", "a b")], {"a": ("n",), "b": ("m",)}), target=target)
    for n, m in [(1, 40), (40, 1), (40, 40), (1, 1), (0, 1), (1, 0)]:
        assert_equal(model(normal(n), normal(m) * 2), normal(n) - normal(m) * 2)


def test_narrow_accumulators(target):
    check_op("ReduceSum", [np.ones(4096, "f2")], np.array([4096], "f2"), target)
    check_op("ReduceMean", [np.ones(100_000, "f2")], np.array([1], "f2"), target)
    check_op("MatMul", [np.ones((2, 4096), "f2"), np.ones((4096, 2), "f2")], np.full((2, 2), 4096, "f2"), target)
    check_op("GlobalAveragePool", [np.ones((1, 1, 300, 300), "f2")], np.ones((1, 1, 1, 1), "f2"), target)
    check_op("CumSum", [np.ones(4096, "f2"), i64(0)], np.arange(1, 4097).astype("f2"), target, fixed=[1])


def test_the_mean_of_narrow_integers_does_not_overflow(target):
    check_op("ReduceMean", [np.full(300, 100, "i1")], np.array([100], "i1"), target)
    check_op("ReduceMean", [np.full(4, 2**30, "i4")], np.array([2**30], "i4"), target)


def test_outputs_alias_nothing():
    nodes = [node("Mul", "x one", "same"), node("Identity", "same", "twin")]
    model = td.compile(model_of(nodes, {"x": (3,)}, "same twin w x", {"one": f32(1), "w": f32([7, 8, 9])}))
    x = f32([1, 2, 3])
    results = model(x)
    for i, result in enumerate(results):
        result += i + 1
    assert_equal(x, f32([1, 2, 3]))
    assert_equal(np.stack(results), f32([[2, 3, 4], [3, 4, 5], [10, 11, 12], [5, 6, 7]]))
    assert_equal(np.stack(model(x)), f32([[1, 2, 3], [1, 2, 3], [7, 8, 9], [1, 2, 3]]))


@pytest.mark.parametrize("name", ["gpu_0/y.1", 'say "hi"', "../up", "出力", "{}", "a\nb", "self", "for"])
def test_odd_names(name):
    nodes = [
        node("Sub", ["a:0", "a_0"], [name + "'"], name=name),
        node("Gather", [name + "'", name], [name + "!"], name=name),
    ]
    source = model_of(nodes, {"a:0": (name,), "a_0": (name,), name: i64(0)}, [name + "!"])
    model = td.compile(source)
    feeds = {"a:0": f32([5, 6]), "a_0": f32([1, 1]), name: i64(1)}
    assert model.run(feeds) == {name + "!": 5}
    assert model(**feeds) == 5
    assert model.inputs[0].shape == (name,)
    assert '"a:0"' in str(td.from_onnx(source))
    assert '"a:0"' in str(td.lower(source))
    with pytest.raises(td.Error, match=r"index 2 in .* whose size is 2"):
        model.run({**feeds, name: i64(2)})


def test_strides():
    x = np.arange(8, dtype="f4").reshape(1, 2, 2, 2).transpose(0, 2, 3, 1)
    assert_equal(td.compile(model_of([node("Relu", "x")], {"x": x}))(x).ravel(), f32([0, 4, 1, 5, 2, 6, 3, 7]))


def test_tails(target):
    model = td.compile(model_of([node("ReduceSum", "x", keepdims=0)], {"x": ("n",)}), target=target)
    for n in [*range(70), 129, 4095, 4097]:
        assert model(np.arange(n, dtype="f4")) == n * (n - 1) // 2


def test_unsound_rewrites(target):
    nodes = [
        node("Range", "zero n one", "i"),
        node("Mod", "i twenty", "a"),
        node("Div", "a two", "b"),
        node("Mul", "b two", "c"),
        node("Mod", "c four"),
    ]
    constants = {"zero": i64(0), "one": i64(1), "two": i64(2), "four": i64(4), "twenty": i64(20)}
    assert_equal(
        td.compile(model_of(nodes, {"n": i64(0)}, constants=constants), target=target)(100),
        np.arange(100) % 20 // 2 * 2 % 4,
    )


def test_default_inputs():
    model = td.compile(model_of([node("Add", "x w")], {"x": (2,), "w": (2,)}, constants={"w": f32([10, 20])}))
    assert [info.name for info in model.inputs] == ["x"]
    assert_equal(model(f32([1, 2])), f32([11, 22]))
    assert_equal(model(f32([1, 2]), w=f32([0, 1])), f32([1, 3]))
    assert_equal(model(f32([1, 2])), f32([11, 22]))


@pytest.mark.sample(0.3)
def test_past_two_billion_elements(target):
    # Only the pages that are touched become real memory.
    table = np.frombuffer(mmap.mmap(-1, 262144 * 8960, flags=mmap.MAP_PRIVATE), np.uint8).reshape(262144, 8960)
    table[255_999] = np.arange(8960) % 251
    model = td.compile(model_of([node("Gather", "table row")], {"table": table, "row": i64([0])}), target=target)
    assert_equal(model(table, i64([255_999])), table[255_999:256_000])


def test_arithmetic_on_a_range_wraps_like_any_data(target):
    nodes = [
        node("Range", "zero n one", "i"),
        node("Mul", "i big", "a"),
        node("Mul", "a a", "b"),
        node("Less", "b zero"),
    ]
    constants = {"zero": i64(0), "one": i64(1), "n": i64(100_000), "big": i64(100_000)}
    expected = (np.arange(100_000) * 100_000) ** 2 < 0
    assert expected.any()
    assert_equal(td.compile(model_of(nodes, constants=constants), target=target)(), expected)
