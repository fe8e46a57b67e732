"""Quantized models, bfloat16 and narrow weights."""

import ml_dtypes
import numpy as np
import pytest
import quantized
import torch
import treadle as td
from conftest import CPUS, GPU
from deployed import ARM
from onnx.reference import ReferenceEvaluator
from treadle import _compiler

import onnx
from support import (
    assert_all_equal,
    assert_close,
    assert_equal,
    compiled,
    f32,
    is_cpu,
    kernels_run,
    model_of,
    node,
    normal,
    saved_size,
    session_of,
    uses,
)


@pytest.fixture(params=[*CPUS, GPU])
def any_target(request, emulation):
    return request.param


def integers(dtype, *shape):
    """A third are at the extremes, where pairs of products overflow 16 bits."""
    info = np.iinfo(dtype)
    return (
        np.random.default_rng(shape)
        .integers(info.min - 64, info.max + 64, shape)
        .clip(info.min, info.max)
        .astype(dtype)
    )


@pytest.mark.parametrize(("left", "right"), [("u1", "i1"), ("i1", "i1"), ("u1", "u1"), ("i1", "u1")])
@pytest.mark.parametrize("is_constant", [True, False])
@pytest.mark.sample(0.25)
def test_integer_products_are_exact(left, right, is_constant, any_target):
    for rows, depth, columns in [(37, 131, 50), (1, 7000, 17), (700, 3, 29)]:
        arrays = {
            "a": integers(left, 2, rows, depth),
            "b": integers(right, depth, columns),
            "za": integers(left, rows),
            "zb": integers(right, columns),
        }
        constants = {name: arrays[name] for name in ("b", "zb") if is_constant}
        feeds = {name: array for name, array in arrays.items() if name not in constants}
        inputs = feeds | {"a": (left, ("n", rows, depth))}
        model = td.compile(
            model_of([node("MatMulInteger", list(arrays))], inputs, constants=constants), target=any_target
        )
        a, b, za, zb = (array.astype("i4") for array in arrays.values())
        assert_equal(model(**feeds), (a - za[:, None]) @ (b - zb))
        assert uses("int8", model, feeds) == is_cpu(any_target)


@pytest.mark.parametrize("dtype", ["u1", "i1"])
def test_a_few_weights_that_would_saturate_are_exact_too(dtype, local_target):
    b = (normal(301, 70) * 20).astype("i4")
    b[8:10, 3], b[298:300, 69], b[100:102, 40] = 127, -128, (127, 90)
    zero = np.array(128 if dtype == "u1" else 0, dtype)
    a = integers("u1", 23, 301)
    model = model_of(
        [node("MatMulInteger", ["a", "b", "", "z"])], {"a": a}, constants={"b": (b + zero).astype(dtype), "z": zero}
    )
    assert_equal(td.compile(model, target=local_target)(a), a.astype("i4") @ b)


@pytest.mark.parametrize(("left", "right"), [("i2", "i2"), ("u2", "i2"), ("u1", "u2")])
def test_products_of_16_bit_integers_wrap_as_int32_does(left, right, any_target):
    a, b = integers(left, 37, 131), integers(right, 131, 50)
    a[0], b[:, 0] = np.iinfo(left).min, np.iinfo(right).min

    def product(x, y):
        k = td.reduce_axis(131)
        return td.compute((37, 50), lambda i, j: td.sum(x[i, k].astype("int32") * y[k, j].astype("int32"), k))

    model = compiled(lambda x: product(x, td.constant(b)), (left, a.shape), target=any_target)
    both = compiled(product, (left, a.shape), (right, b.shape), target=any_target)
    assert_all_equal([model(a), both(a, b)], [a.astype("i4") @ b.astype("i4")] * 2)
    names = [info.name for info in both.inputs]
    assert uses("int16", both, dict(zip(names, (a, b), strict=True))) == (is_cpu(any_target) and any_target != ARM)


def test_integer_products_of_any_size(any_target):
    inputs = {"a": ("u1", ("h", "i", "k")), "b": ("i1", ("h", "k", "j"))}
    model = td.compile(
        model_of([node("MatMulInteger", "a b z")], inputs, constants={"z": np.uint8(9)}), target=any_target
    )
    for h, i, k, j in [
        (1, 1, 1, 1),
        (3, 20, 0, 5),
        (0, 2, 2, 2),
        (2, 0, 3, 4),
        (2, 9, 33, 0),
        (3, 1300, 70, 21),
        (1, 7, 9000, 3),
    ]:
        a, b = integers("u1", h, i, k), integers("i1", h, k, j)
        assert_equal(model(a, b), (a.astype("i4") - 9) @ b.astype("i4"))


@pytest.mark.parametrize(
    ("channels", "outputs", "size", "options"),
    [
        (3, 20, 7, {"strides": [2, 2], "pads": [3] * 4}),
        (24, 40, 3, {"pads": [1, 0, 2, 1], "dilations": [1, 2]}),
        (40, 72, 1, {"strides": [2, 1]}),
        (24, 24, 3, {"pads": [1] * 4, "group": 24}),
        (12, 30, 3, {"pads": [1] * 4, "group": 3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["u1", "i1"])
@pytest.mark.sample(0.3)
def test_integer_convolutions_pad_with_the_zero_point(channels, outputs, size, options, dtype, any_target):
    x, w = (
        integers(dtype, 2, channels, 15, 14),
        integers("i1", outputs, channels // options.get("group", 1), size, size),
    )
    constants = {"w": w, "zx": np.array(77, dtype), "zw": integers("i1", outputs)}
    model = model_of([node("ConvInteger", "x w zx zw", **options)], {"x": x}, constants=constants)
    exact = {"x": x.astype("f8") - 77, "w": w.astype("f8") - constants["zw"][:, None, None, None]}
    (expected,) = ReferenceEvaluator(model_of([node("Conv", "x w", **options)], exact)).run(None, exact)
    assert_equal(td.compile(model, target=any_target)(x), expected.astype("i4"))


def test_quantizing_rounds_to_even_before_the_zero_point_and_saturates():
    x = f32([0.5, 1.5, 2.5, -0.5, -1.5, 1e30, -1e30, np.inf, -np.inf, 124.4])
    model = model_of([node("QuantizeLinear", "x s z")], {"x": x}, constants={"s": f32(1), "z": np.int8(3)})
    assert_equal(td.compile(model)(x), np.int8([3, 5, 5, 3, 1, 127, -128, 127, -128, 127]))


def test_dynamic_quantization_of_zeros_and_of_nothing():
    model = td.compile(model_of([node("DynamicQuantizeLinear", "x", "y s z")], {"x": ("n", 3)}, "y s z"))
    for rows in (2, 0):
        y, scale, zero = model(np.zeros((rows, 3), "f4"))
        assert (y.tolist(), float(scale), int(zero)) == ([[0] * 3] * rows, 1, 0)


def test_a_sum_too_long_for_int32_stays_in_floats():
    depth = 40_000
    nodes = [node("DequantizeLinear", "a s", "x"), node("DequantizeLinear", "b s", "w"), node("MatMul", "x w")]
    a = np.full((2, depth), 255, "u1")
    model = model_of(nodes, {"a": a}, constants={"b": np.full((depth, 16), 255, "u1"), "s": f32(1)})
    assert_close(td.compile(model)(a), np.full((2, 16), 255.0**2 * depth, "f4"), 1e-3)


def test_parameters_that_do_not_fit_are_errors():
    x = integers("u1", 2, 3)
    with pytest.raises(td.Error, match=r'"s" must have one element or the shape \(3\), but its shape is \(2\)'):
        td.compile(model_of([node("DequantizeLinear", "x s")], {"x": x}, constants={"s": f32([1, 2])}))
    with pytest.raises(td.Error, match="must hold integers"):
        td.compile(model_of([node("DequantizeLinear", "x s")], {"x": (2,)}, constants={"s": f32(1)}))


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.LeakyReLU(), nn.Conv2d(16, 16, 1))
        self.head, self.last = nn.Linear(32, 24), nn.Linear(24, 10, bias=False)

    def forward(self, x):
        x = self.stem(x)
        x = torch.cat([x + self.block(x), x * x.sigmoid()], 1)
        x = torch.nn.functional.adaptive_avg_pool2d(torch.nn.functional.avg_pool2d(x, 2), 1).flatten(1)
        return self.last(self.head(x)[:, None]).softmax(-1)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.sample(0.25)
def test_what_onnx_runtime_quantizes(form, per_channel, any_target, tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    torch.manual_seed(0)
    x = normal(5, 3, 32, 32)
    source = quantized.models.export(Network(), {"x": torch.tensor(x)}, tmp_path / "float.onnx", {0: "batch"})
    path = tmp_path / "int8.onnx"
    # With 7-bit weights, ONNX Runtime's own sums cannot saturate.
    options = {"per_channel": per_channel, "reduce_range": True}
    if form == "dynamic":
        quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], **options)
    else:
        quantized.quantize_statically(source, path, [{"x": x}], form, **options)
    model = td.compile(path, target=any_target)
    assert_close(model(x), session_of(path).run(None, {"x": x})[0], 1e-5 if form == "dynamic" else 1.01 / 20)
    assert uses("int8", model, {"x": x}) == is_cpu(any_target)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("DynamicQuantizeMatMul", "f w scales zeros bias", {}),
        ("MatMulIntegerToFloat", "a w s scales z zeros bias", {}),
        ("QGemm", "a s z w scales zeros sums", {"alpha": 0.5}),
        ("QLinearWhere", "mask a s z a t z t z", {}),
        ("QLinearSoftmax", "a s z tiny none", {"axis": -1, "opset": 13}),
        ("QLinearAveragePool", "image s z s z", {"kernel_shape": [2, 2], "channels_last": 1}),
        ("QuantizeLinear", "f s z", {}),
        ("DequantizeLinear", "a s z", {}),
    ],
)
def test_onnx_runtimes_own_ops(op, inputs, attributes):
    feeds = {
        "f": normal(5, 24),
        "a": integers("u1", 5, 24),
        "mask": normal(5, 24) > 0,
        "image": integers("u1", 1, 4, 5, 6),
    }
    feeds = {name: array for name, array in feeds.items() if name in inputs.split()}
    constants = {"w": integers("i1", 24, 20) // 2, "scales": abs(normal(20)), "zeros": integers("i1", 20) // 8}
    constants |= {"bias": normal(20), "sums": integers("i2", 20).astype("i4"), "s": f32(0.03), "t": f32(0.041)}
    constants |= {"z": np.uint8(100), "none": np.uint8(0), "tiny": f32(1 / 256)}
    model = model_of([node(op, inputs, domain="com.microsoft", **attributes)], feeds, constants=constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    (expected,) = session_of(model).run(None, feeds)
    assert_close(td.compile(model)(**feeds), expected, 1e-5 if expected.dtype == "f4" else 1.01 / expected.max())


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype("f4")


@pytest.mark.parametrize("any_target", CPUS, indirect=True)
def test_bfloat16_rounds_factors_and_sums_in_float32(any_target):
    w, filters = normal(131, 50), normal(20, 5, 3, 3)
    options = {"precision": "bfloat16", "target": any_target}
    product = compiled(lambda x: x @ w, ("float32", ["n", 131]), **options)
    for x in (rounded(normal(rows, 131)) for rows in (1, 9, 700)):
        assert_close(product(x), x @ rounded(w))
    x = rounded(normal(2, 5, 9, 11))
    convolution = compiled(lambda x: td.nn.conv(x, filters, padding=1), ("float32", x.shape), **options)
    assert_close(convolution(x), torch.conv2d(torch.tensor(x), torch.tensor(rounded(filters)), padding=1).numpy())
    a, b = rounded(normal(3, 20, 33)), rounded(normal(3, 33, 18))
    assert_close(
        compiled(td.matmul, ("float32", ["h", "i", "k"]), ("float32", ["h", "k", "j"]), **options)(a, b), a @ b
    )


@pytest.mark.parametrize(
    ("options", "share", "error"), [({"weights": "int8"}, 0.3, 1e-2), ({"precision": "bfloat16"}, 0.55, 5e-3)]
)
def test_narrow_weights_make_a_smaller_model(options, share, error, any_target, tmp_path):
    # Columns of every size, and one of zeros.
    w, x = normal(512, 500) * np.logspace(-9, 9, 500, dtype="f4") * (np.arange(500) != 7), normal(3, 512)
    if "precision" in options and not is_cpu(any_target):
        with pytest.raises(td.Error, match="a GPU has no kernels for any precision but float32"):
            compiled(lambda x: x @ w, ("float32", ["n", 512]), target=any_target, **options)
        return
    plain, narrow = (compiled(lambda x: x @ w, ("float32", ["n", 512]), target=any_target, **o) for o in ({}, options))
    assert np.all(abs(narrow(x) - x @ w) <= 4 * error * np.linalg.norm(w, axis=0))
    assert saved_size(narrow, tmp_path / "a.tdl") < share * saved_size(plain, tmp_path / "b.tdl")


def self_attention(x, out_dtype=None):
    q, k, v = (td.matmul(x, normal(256, 256) * scale, out_dtype=out_dtype).astype("f4") for scale in (0.01, 0.02, 0.03))
    return td.nn.softmax(q @ k.T) @ v


def test_the_projections_of_attention_get_narrow_weights_too(tmp_path):
    plain, narrow = (compiled(self_attention, ("float32", [16, 256]), weights=kind) for kind in (None, "int8"))
    assert any("attention" in name for name in kernels_run(narrow, {"x0": normal(16, 256)}))
    assert saved_size(narrow, tmp_path / "a.tdl") < 0.4 * saved_size(plain, tmp_path / "b.tdl")
    assert_close(narrow(normal(16, 256)), plain(normal(16, 256)), 3e-2)


def test_the_projections_of_attention_may_be_summed_in_float64():
    x = normal(16, 256)
    assert_close(td.jit(self_attention)(x, "float64"), td.jit(self_attention)(x))


def test_what_is_computed_from_bfloat16_is_not_rounded_to_it(any_target):
    a, b, k = normal(8, 64).astype(ml_dtypes.bfloat16), normal(64, 32).astype(ml_dtypes.bfloat16), td.reduce_axis(64)

    def product(a, b):
        return td.compute((8, 32), lambda i, j: td.sum((a[i, k].astype("f4") - 0.1) * b[k, j].astype("f4"), axis=k))

    model = compiled(product, ("bfloat16", a.shape), ("bfloat16", b.shape), target=any_target)
    assert_close(model(a, b), (a.astype("f4") - f32(0.1)) @ b.astype("f4"))


def test_a_model_with_only_its_weights_quantized_keeps_them_narrow(tmp_path):
    w, scales, x = integers("i1", 500, 512), abs(normal(500)), normal(3, 512)
    nodes = [node("DequantizeLinear", "q s", "w", axis=0), node("Gemm", "x w", transB=1)]
    model = td.compile(model_of(nodes, {"x": x}, constants={"q": w, "s": scales}))
    assert_close(model(x), x @ (w * scales[:, None]).T)
    assert saved_size(model, tmp_path / "a.tdl") < 1.2 * w.size


def test_the_cache_tells_precisions_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path))
    x = normal(1, 256)
    source = model_of([node("MatMul", "x w")], {"x": x}, constants={"w": normal(256, 256)})
    options = [{}, {"precision": "bfloat16"}, {"precision": "int16"}, {"weights": "int8"}, {"weights": "int4"}]
    assert len({td.compile(source, **o)(x).tobytes() for o in options}) == len(options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, 'precision must be one of "float32", "bfloat16", "int16", "int8", not "half"'),
        ({"weights": "int3"}, 'weights must be "int8" or "int4"'),
        ({"target": "x86-64-v3+avx512vnni"}, "x86-64-v3 has no extension .*x86-64-v4.avx512vnni"),
    ],
)
def test_unknown_options(options, message):
    with pytest.raises(td.Error, match=message):
        compiled(lambda x: x + 1, ("float32", [2]), **options)


@pytest.mark.parametrize(
    ("other", "instruction"),
    [
        ("x86-64-v4+avx512vnni", "vpdpbusd"),
        ("x86-64-v3+avxvnni", "vpdpbusd"),
        ("x86-64-v4+avx512bf16", "vdpbf16ps"),
        ("x86-64-v4", "vpmaddubsw"),
        ("aarch64-linux", "fmla"),
        ("aarch64-linux+dotprod", "sdot"),
    ],
)
def test_each_target_gets_its_own_instructions(other, instruction):
    nodes = [node("MatMulInteger", "a b", "y"), node("MatMul", "x w", "z")]
    constants = {"b": integers("i1", 64, 64) // 2, "w": normal(64, 64)}
    graph = td.from_onnx(model_of(nodes, {"a": integers("u1", 24, 64), "x": (24, 64)}, "y z", constants))
    options = _compiler.Options(other, None, [], [], {}, "bfloat16")
    assert instruction in graph._graph.show(options, "asm")
