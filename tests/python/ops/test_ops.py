"""Ops against NumPy and PyTorch, at sizes that reach every part of the generated kernels."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import treadle as td

from support import assert_close, assert_equal, check_op, f32, i64, model_of, node, normal, onnx_type, op_results

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", ml_dtypes.bfloat16, "float32", "float64"]


def by_torch(function, *arrays, **options):
    return function(*(torch.from_numpy(a).double() for a in arrays), **options).float().numpy()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((1, 300), (300, 70)),
        ((7, 5), (5, 3)),
        ((50, 64), (64, 64)),
        ((13, 2500), (2500, 130)),
        ((601, 33), (33, 65)),
        ((301, 1100), (1100, 17)),
        ((40, 1), (1, 40)),
        ((90, 200), (200, 1)),
        ((200,), (200, 90)),
        ((90, 200), (200,)),
        ((77,), (77,)),
        ((3, 1, 9, 20), (4, 20, 18)),
        ((2, 3, 9, 20), (20, 18)),
        ((9, 20), (2, 3, 20, 18)),
    ],
)
@pytest.mark.sample(0.2)
def test_matmul(a, b, target):
    a, b = normal(*a), normal(*b) + 0.5
    expected = (a.astype("f8") @ b).astype("f4")
    check_op("MatMul", [a, b], expected, target, 1e-5)
    check_op("MatMul", [a, b], expected, target, 1e-5, fixed=[1])


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "int32", "int64", "uint32"])
@pytest.mark.sample(0.3)
def test_matmul_dtypes(dtype, target):
    a, b = (np.abs(np.rint(normal(*shape) * 2)).astype(dtype) for shape in [(19, 600), (600, 37)])
    check_op("MatMul", [a, b], (a.astype("f8") @ b.astype("f8")).astype(dtype), target, fixed=[1])


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.sample(0.3)
def test_one_matmul_serves_every_row_count(threads, target):
    w = normal(900, 70)
    model = td.compile(
        model_of([node("MatMul", "x w")], {"x": ("m", 900)}, constants={"w": w}), target=target, threads=threads
    )
    for rows in [*range(20), 287, 288, 289, 700]:
        x = normal(rows, 900)
        assert_close(model(x), x @ w)


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 3, 30, 31), (20, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((1, 16, 9, 9), (64, 16, 1, 1), {}),
        ((1, 16, 9, 9), (24, 16, 1, 1), {"stride": 2}),
        ((2, 300, 6, 5), (70, 300, 3, 3), {"padding": 1}),
        ((1, 8, 12, 12), (8, 8, 3, 3), {"dilation": 2, "padding": 2}),
        ((2, 24, 8, 8), (48, 6, 3, 3), {"groups": 4, "padding": 1}),
        ((2, 40, 9, 8), (40, 1, 3, 3), {"groups": 40, "padding": 1, "stride": 2}),
        ((1, 6, 8, 8), (12, 1, 5, 5), {"groups": 6, "padding": 2}),
        ((1, 3, 32, 32), (40, 3, 16, 16), {"stride": 16}),
        ((1, 5, 7, 7), (1, 5, 3, 3), {}),
        ((2, 10, 50), (33, 10, 5), {"padding": 2}),
        ((1, 4, 5, 6, 7), (9, 4, 3, 3, 3), {"padding": 1}),
    ],
)
@pytest.mark.sample(0.25)
def test_conv(x, w, options, target):
    rank = len(x) - 2
    operands = [normal(*x), normal(*w), normal(w[0])]
    expected = by_torch([F.conv1d, F.conv2d, F.conv3d][rank - 1], *operands, **options)
    attributes = {
        "strides": [options.get("stride", 1)] * rank,
        "pads": [options.get("padding", 0)] * 2 * rank,
        "dilations": [options.get("dilation", 1)] * rank,
        "group": options.get("groups", 1),
    }
    check_op("Conv", operands, expected, target, 1e-5, fixed=[1, 2], **attributes)


@pytest.mark.parametrize(("size", "stride", "pad", "ceil"), [(3, 2, 1, 0), (2, 2, 0, 1), (3, 3, 1, 1), (2, 2, 1, 1)])
@pytest.mark.sample(0.3)
def test_pools(size, stride, pad, ceil, target):
    x = normal(2, 3, 9, 20)
    ours = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [pad] * 4, "ceil_mode": ceil}
    theirs = {"kernel_size": size, "stride": stride, "padding": pad, "ceil_mode": bool(ceil)}
    check_op("MaxPool", [x], by_torch(F.max_pool2d, x, **theirs), target, **ours)
    for include in (0, 1):
        expected = by_torch(F.avg_pool2d, x, count_include_pad=bool(include), **theirs)
        check_op("AveragePool", [x], expected, target, 1e-6, count_include_pad=include, **ours)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Exp", np.exp),
        ("Log", np.log),
        ("Sin", np.sin),
        ("Cos", np.cos),
        ("Tanh", np.tanh),
        ("Erf", lambda x: torch.erf(torch.from_numpy(x)).numpy()),
    ],
)
def test_vector_math_on_floats_of_every_size(op, function, target):
    bits = np.arange(0, 2**32, 1021, dtype=np.uint64).astype(np.uint32)
    x = np.concatenate([bits.view(np.float32), f32([-0.0, np.inf, -np.inf, 1, 88.72, 88.73, -103.9, -104, 3.92, 9.02])])
    with np.errstate(all="ignore"):
        expected = function(x.astype("f8")).astype("f4")
    actual = td.compile(model_of([node(op, "x")], {"x": ("n",)}), target=target)(x)
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=2e-45)
    assert_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


def test_activations_saturate_exactly(target):
    x = f32([-1e30, -1e4, -20, 20, 1e4, 1e30])
    check_op("Gelu", [x], np.maximum(x, 0), target)
    check_op("Tanh", [x], np.sign(x), target)
    check_op("Sigmoid", [x[[0, 1, 4, 5]]], f32([0, 0, 1, 1]), target)


@pytest.mark.parametrize("source", ["bool", *INTEGERS, *FLOATS], ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.sample(0.25)
def test_casts(source, target):
    kind = np.dtype(source).kind
    values = [0, 1, 2, 3, 100, 127] * 4
    x = np.array([*values, 0.5, 1.5, 99.9] if kind in "fV" else [*values, -1, -128, 300, 2**24 + 1, 2**40 + 77]).astype(
        source
    )
    dtypes = ["bool", *INTEGERS, *FLOATS]
    nodes = [node("Cast", "x", f"y{i}", to=onnx_type(dtype)) for i, dtype in enumerate(dtypes)]
    outputs = [n.output[0] for n in nodes]
    at_run_time = td.compile(model_of(nodes, {"x": x}, outputs), target=target)(x)
    folded = td.compile(model_of(nodes, {}, outputs, {"x": x}), target=target)()
    for dtype, first, second in zip(dtypes, at_run_time, folded, strict=True):
        with np.errstate(over="ignore"):
            expected = (
                x.astype("f4").astype(dtype) if np.dtype(dtype).itemsize == 2 and dtype in FLOATS else x.astype(dtype)
            )
        assert_equal(first, expected)
        assert_equal(second, expected)


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16], ids=["float16", "bfloat16"])
def test_every_16_bit_float_rounds_as_numpy_does(dtype, target):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    nodes = [node("Mul", "x c", "t"), node("Add", "t x")]
    c = np.array(0.3, dtype)
    with np.errstate(all="ignore"):
        expected = (x * c + x).astype("f4")
    assert_equal(td.compile(model_of(nodes, {"x": x}, constants={"c": c}), target=target)(x).astype("f4"), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.sample(0.25)
def test_integer_arithmetic_wraps_and_divides(dtype, target):
    info = np.iinfo(dtype)
    values = [v for v in (info.min, -7, -1, 0, 1, 2, 7, info.max - 1, info.max) if v >= info.min]
    a, b = np.array([(x, y) for x, y in itertools.product(values, values) if y], dtype).T.copy()
    with np.errstate(over="ignore"):
        check_op("Mul", [a, b], a * b, target)
        check_op("Mod", [a, b], np.mod(a, b), target)
        check_op("Div", [a, b], (a - np.fmod(a, b)) // b, target)
    check_op("Less", [a, b], a < b, target)


@pytest.mark.parametrize("shape", [(5, 3), (3, 130), (2, 9000), (70, 3, 40)])
@pytest.mark.sample(0.25)
def test_reductions_and_softmax_on_each_axis(shape, target):
    x = normal(*shape)
    for axis in range(x.ndim):
        check_op("ReduceSum", [x, i64([axis])], x.sum(axis, "f8", keepdims=True).astype("f4"), target, 1e-5, fixed=[1])
        check_op("ReduceMax", [x, i64([axis])], x.max(axis, keepdims=True), target, fixed=[1])
        check_op("Softmax", [x], by_torch(F.softmax, x, dim=axis), target, 1e-6, axis=axis)


def test_softmax_before_opset_13_flattens(target):
    x = normal(2, 3, 4)
    check_op("Softmax", [x], by_torch(F.softmax, x.reshape(2, 12), dim=1).reshape(x.shape), target, 1e-6, opset=11)


def test_layer_norm_with_a_large_mean(target):
    x, scale, bias = normal(9, 100) + 1000, normal(100), normal(1, 100)[0]
    expected = by_torch(lambda x, s, b: F.layer_norm(x, [100], s, b), x, scale, bias)
    check_op("LayerNormalization", [x, scale, bias], expected, target, 1e-4)


def test_a_long_sum_stays_accurate(target):
    x = np.full(1 << 23, 0.1, np.float32)
    for result in op_results("ReduceSum", [x], target, keepdims=0):
        assert math.isclose(result, x.sum(dtype="f8"), rel_tol=5e-5)


def test_a_slice_that_runs_backward_feeds_a_matmul(target):
    nodes = [node("Slice", "x start end axes step", "reversed"), node("MatMul", "reversed w")]
    constants = {
        "start": i64([-1, -1]),
        "end": i64([-99, -99]),
        "axes": i64([0, 1]),
        "step": i64([-1, -2]),
        "w": normal(10, 20),
    }
    x = normal(13, 20)
    assert_close(
        td.compile(model_of(nodes, {"x": x}, constants=constants), target=target)(x), x[::-1, ::-2] @ constants["w"]
    )


def test_a_padded_operand_whose_mask_is_partly_constant(target):
    """LLVM's AVX2 back end read past the padding here, when it could see the mask."""
    x, w = np.arange(12).reshape(3, 1, 4), np.arange(24).reshape(4, 6)
    nodes = [node("Pad", "x pads", "padded"), node("Add", "w padded")]
    source = model_of(nodes, {"x": x, "w": w}, constants={"pads": i64([0, 2, 0, 1, 1, 2])})
    assert_equal(td.compile(source, target=target)(x, w), w + np.pad(x, [(0, 1), (2, 1), (0, 2)]))
