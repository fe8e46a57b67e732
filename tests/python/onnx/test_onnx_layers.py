"""What ONNX's node tests leave out: ONNX Runtime's fused ops, rare options, symbolic sizes and random numbers."""

import ml_dtypes
import numpy as np
import pytest
import treadle as td
from onnx.reference import ReferenceEvaluator

import onnx
from support import assert_close, assert_equal, f32, i64, kernels_run, model_of, node, normal, onnx_type, session_of

RNG = np.random.default_rng(0)


def r(*shape):
    return RNG.standard_normal(shape).astype("f4")


def i32(values):
    return np.array(values, np.int32)


def codes(*shape):
    return RNG.integers(0, 256, shape).astype("u1")


def case(op, inputs, outputs="y", **attributes):
    return pytest.param(op, inputs, outputs, attributes, id=op)


HEADS = {"num_heads": 4, "kv_num_heads": 2}
PAST = [r(2, 2, 5, 16), r(2, 2, 5, 16), i32([5, 3]), i32(6)]
CASES = [
    case("ms.Attention", [r(2, 5, 8), r(8, 24), r(24), i32([5, 2])], num_heads=2),
    case(
        "ms.Attention",
        [r(2, 5, 8), r(8, 28), r(28), i32([5, 4, 1, 2]), None, r(1, 2, 5, 5)],
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 12],
    ),
    case(
        "ms.Attention",
        [r(2, 3, 8), r(8, 24), r(24), i32(r(2, 7) > -1) | i32(np.eye(1, 7)), r(2, 2, 2, 4, 4)],
        "y present",
        num_heads=2,
        unidirectional=1,
    ),
    case(
        "ms.MultiHeadAttention",
        [r(2, 5, 8), r(2, 7, 8), r(2, 7, 12), r(28), i32(r(2, 7) > 0), r(2, 1, 5, 7)],
        num_heads=2,
        scale=0.3,
    ),
    case(
        "ms.MultiHeadAttention",
        [r(2, 3, 8), r(2, 3, 8), r(2, 3, 8), None, None, None, r(2, 2, 4, 4), r(2, 2, 4, 4)],
        "y k v",
        num_heads=2,
        unidirectional=1,
    ),
    case("ms.MultiHeadAttention", [r(2, 3, 8), r(2, 2, 6, 4), r(2, 2, 6, 4)], num_heads=2),
    case(
        "ms.GroupQueryAttention",
        [r(2, 6, 64), r(2, 6, 32), r(2, 6, 32), r(2, 2, 0, 16), r(2, 2, 0, 16), i32([5, 5]), i32(6)],
        "y k v",
        local_window_size=3,
        softcap=2.0,
        **HEADS,
    ),
    case(
        "ms.GroupQueryAttention",
        [r(2, 1, 64), r(2, 1, 32), r(2, 1, 32), *PAST, r(9, 8), r(9, 8)],
        "y k v",
        do_rotary=1,
        **HEADS,
    ),
    case(
        "ms.GroupQueryAttention",
        [r(2, 1, 128), None, None, *PAST, r(9, 8), r(9, 8)],
        "y k v",
        do_rotary=1,
        rotary_interleaved=1,
        **HEADS,
    ),
    case("ms.RotaryEmbedding", [r(2, 3, 16), i64([2]), r(9, 4), r(9, 4)]),
    case(
        "ms.RotaryEmbedding",
        [r(2, 2, 3, 8), i64([[0, 4, 2], [1, 1, 8]]), r(9, 2), r(9, 2)],
        interleaved=1,
        rotary_embedding_dim=4,
        num_heads=2,
    ),
    case("ms.SkipLayerNormalization", [r(2, 3, 8), r(3, 8), r(8), r(8), r(8)], ["y", "", "", "sum"], epsilon=1e-5),
    case("ms.SkipSimplifiedLayerNormalization", [r(2, 3, 8), r(2, 3, 8), r(8)], ["y", "", "", "sum"], epsilon=1e-5),
    case("SimplifiedLayerNormalization", [r(2, 3, 8), r(8)], epsilon=1e-5),
    case(
        "ms.EmbedLayerNormalization",
        [i32([[1, 4, 2]]), i32([[0, 1, 1]]), r(5, 8), r(6, 8), r(2, 8), r(8), r(8), i32([[1, 1, 0]])],
        "y lengths",
    ),
    case("ms.Gelu", [r(3, 5)]),
    case("ms.BiasGelu", [r(3, 5), r(5)]),
    case("ms.FastGelu", [r(3, 5), r(5)]),
    case("ms.QuickGelu", [r(3, 5)], alpha=1.5),
    case("ms.FusedMatMul", [r(2, 4, 3), r(2, 5, 4)], alpha=0.5, transA=1, transB=1),
    case("ms.MatMulNBits", [r(2, 3, 40), codes(6, 3, 8), r(18)], K=40, N=6, bits=4, block_size=16),
    case(
        "ms.MatMulNBits", [r(3, 48), codes(6, 3, 8), r(6, 3), codes(6, 2), None, r(6)], K=48, N=6, bits=4, block_size=16
    ),
    case("ms.MatMulNBits", [r(3, 64), codes(6, 2, 32), r(6, 2), codes(6, 2)], K=64, N=6, bits=8, block_size=32),
    case(
        "LSTM",
        [r(5, 3, 4), r(2, 24, 4), r(2, 24, 6), r(2, 48), i32([5, 2, 3]), r(2, 3, 6), r(2, 3, 6), r(2, 18)],
        "y h c",
        hidden_size=6,
        direction="bidirectional",
        clip=2.0,
    ),
    case(
        "LSTM",
        [r(4, 2, 3), r(1, 8, 3), r(1, 8, 2)],
        "y h c",
        hidden_size=2,
        input_forget=1,
        activations=["HardSigmoid", "Elu", "Softsign"],
        activation_alpha=[0.3, 0.7],
        activation_beta=[0.4],
    ),
    case(
        "GRU",
        [r(5, 3, 4), r(1, 18, 4), r(1, 18, 6), r(1, 36), i32([1, 5, 3]), r(1, 3, 6)],
        "y h",
        hidden_size=6,
        direction="reverse",
        linear_before_reset=1,
    ),
    case("GRU", [r(5, 3, 4), r(2, 18, 4), r(2, 18, 6), r(2, 36)], "y h", hidden_size=6, direction="bidirectional"),
    case(
        "RNN",
        [r(5, 3, 4), r(2, 6, 4), r(2, 6, 6)],
        "y h",
        hidden_size=6,
        direction="bidirectional",
        activations=["Relu", "Tanh"],
    ),
    case("ConvTranspose", [r(2, 12, 9), r(12, 20, 16), r(20)], strides=[8], pads=[4, 4]),
    case(
        "ConvTranspose",
        [r(2, 6, 5, 4), r(6, 2, 3, 2), r(6)],
        group=3,
        strides=[2, 3],
        dilations=[2, 1],
        pads=[1, 0, 2, 1],
        output_padding=[1, 2],
    ),
    case("ConvTranspose", [r(1, 4, 5, 5), r(4, 1, 4, 3)], group=4, strides=[2, 2], auto_pad="SAME_LOWER"),
    case("MaxPool", [r(2, 3, 7, 6)], "y at", kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], storage_order=1),
    case("InstanceNormalization", [r(2, 3, 4, 5) + 100, r(3), r(3)]),
    case("Einsum", [r(2, 3, 4), r(4, 5), r(2, 1, 5)], equation="...ij,jk,...ik->k...i"),
    case("DFT", [r(2, 3, 8, 2)], inverse=1),
    case("GridSample", [r(2, 3, 5, 4), r(2, 6, 7, 2) * 2], mode="cubic", padding_mode="reflection"),
    case("GridSample", [r(1, 2, 3, 4, 5), r(1, 2, 3, 2, 3)], padding_mode="border", align_corners=1),
]


@pytest.mark.parametrize(("op", "inputs", "outputs", "attributes"), CASES)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_beside_onnx_runtime(op, inputs, outputs, attributes, is_symbolic):
    feeds = {f"x{i}": x for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    one = node(op.removeprefix("ms."), names, outputs, domain="com.microsoft" * op.startswith("ms."), **attributes)
    specs = feeds | ({"x0": (inputs[0].dtype, (None, None, *inputs[0].shape[2:]))} if is_symbolic else {})
    model = model_of([one], specs, [name for name in one.output if name])
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for actual, expected in zip(td.compile(model).run(feeds).values(), session_of(model).run(None, feeds), strict=True):
        assert_close(actual, expected, 3e-5)


@pytest.mark.parametrize("length", [1, 31, 74, 400, 512, 4096, "n"])
def test_fourier_transforms(length):
    x = normal(3, 50 if length == "n" else length, 2)
    model = td.compile(model_of([node("DFT", "x")], {"x": (3, length, 2)}))
    assert_close(model(x), np.fft.fft(x.astype("f8").view("c16")[..., 0])[..., None].view("f8").astype("f4"), 1e-6)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
def test_gguf_blocks(name):
    blocks = codes(6, {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34}[name])
    blocks[:, [1, 3]] &= 0xBF  # The scales stay finite.
    feeds = {"x": blocks.ravel()}
    model = model_of([node("DequantizePacked", "x", format=f"gguf:{name}", shape=[3, 64])], feeds, opset=29)
    assert_close(td.compile(model)(**feeds), ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize(
    "name",
    [
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float6_e2m3fn",
        "float6_e3m2fn",
        "float4_e2m1fn",
        "int4",
        "uint2",
    ],
)
def test_every_code_of_a_tiny_type(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    bits = (ml_dtypes.finfo if "float" in name else ml_dtypes.iinfo)(dtype).bits
    every = np.arange(2**bits, dtype="u1").view(dtype)
    for operands in ({"inputs": {"x": every}}, {"constants": {"x": every}}):
        widen = td.compile(model_of([node("Cast", "x", to=1)], opset=28, **operands))
        assert_equal(widen(*operands.get("inputs", {}).values()), every.astype("f4"))
    halves = np.arange(2**16, dtype="u2").view("f2").astype("f4")
    x = halves[np.isfinite(halves)]
    narrow = td.compile(model_of([node("Cast", "x", to=onnx_type(dtype), saturate=0)], {"x": x}, opset=28))
    x = x if "float" in name else x.clip(0, 3)
    assert_equal(narrow(x).astype("f4"), x.astype(dtype).astype("f4"))
    with pytest.raises(td.Error, match=name):
        td.compile(model_of([node("Add", "x x")], {"x": every}, opset=28))


def test_the_attention_op_is_fused_and_keeps_a_nan():
    feeds = {"q": r(2, 9, 32), "k": r(2, 9, 16), "v": r(2, 9, 16), "mask": r(9, 9) > -1}
    feeds["q"][1, 4, 3], feeds["mask"][2] = np.nan, False
    source = model_of([node("Attention", list(feeds), q_num_heads=4, kv_num_heads=2, is_causal=1)], feeds, opset=23)
    model = td.compile(source)
    assert_close(model(**feeds), ReferenceEvaluator(source).run(None, feeds)[0])
    assert any("attention" in kernel for kernel in kernels_run(model, feeds))


def test_random_numbers():
    count = 200_000
    nodes = [
        node("RandomUniform", [], "flat", shape=[count], low=2.0, high=4.0),
        node("RandomUniformLike", "flat", "other"),
        node("RandomNormal", [], "bell", shape=[count], mean=1.0, scale=3.0, dtype=11),
        node("RandomNormalLike", "flat", "seeded", seed=1.0),
        node("Bernoulli", "chances", "coins"),
        node("Multinomial", "logits", "classes", sample_size=count),
    ]
    constants = {"chances": np.full(count, 0.3, "f4"), "logits": np.log(f32([[1, 3, 1e-30, 6]]))}
    model = td.compile(model_of(nodes, {}, "flat other bell seeded coins classes", constants))
    (flat, other, bell, seeded, coins, classes), again = model(), model()
    # Each bound is over seven standard errors.
    assert flat.min() >= 2
    assert flat.max() <= 4
    measured = [
        flat.mean(),
        flat.var(),
        bell.mean() / 3,
        bell.std() / 3,
        seeded.std(),
        coins.mean(),
        np.corrcoef(flat, other)[0, 1],
    ]
    np.testing.assert_allclose(measured, [3, 1 / 3, 1 / 3, 1, 1, 0.3, 0], atol=0.02)
    np.testing.assert_allclose(np.bincount(classes[0]) / count, [0.1, 0.3, 0, 0.6], atol=0.01)
    assert not np.array_equal(flat, again[0])
    assert not np.array_equal(seeded, again[3])


def test_each_call_of_a_graph_draws_its_own_numbers():
    noise, x = td.from_onnx(model_of([node("RandomNormalLike", "x")], {"x": (100,)})), td.input("x", (100,))
    assert td.compile(td.Graph([x], [noise(x) - noise(x)]))(r(100)).std() > 1


@pytest.mark.parametrize("scale", [0.6, 0.3, 1.7])
def test_nearest_resize_of_opset_10(scale):
    x = r(1, 1, 7, 9)
    source = model_of([node("Resize", "x s")], {"x": x}, constants={"s": f32([1, 1, scale, scale])}, opset=10)
    assert_equal(td.compile(source)(x), session_of(source).run(None, {"x": x})[0])


@pytest.mark.parametrize(("mode", "expected"), [(0, 5), (1, np.tanh(5))])
def test_attention_shows_its_scores_before_or_after_the_cap(mode, expected):
    x, options = f32([[[[1, 2]]]]), {"scale": 1.0, "softcap": 1.0, "qk_matmul_output_mode": mode}
    source = model_of([node("Attention", "x x x", ["y", "", "", "scores"], **options)], {"x": x}, "scores", opset=23)
    assert_close(td.compile(source)(x), f32([[[[expected]]]]))


def test_a_domain_may_be_a_part_of_the_ops_name():
    x = codes(5)
    source = model_of(
        [node("com.microsoft.QLinearAdd", "x s z x s z s z")], {"x": x}, constants={"s": f32(1), "z": np.uint8(0)}
    )
    assert_equal(td.compile(source)(x // 2), x // 2 * 2)


FLOAT8 = np.ones((1, 1, 2), ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Conv", [r(1, 1, 4), r(1, 1, 1)], {"strides": 2}, '"strides" must be a list of integers'),
        ("Transpose", [r(2, 3)], {"perm": [1.0, 0.0]}, '"perm" must be a list of integers'),
        ("MatMulInteger", [FLOAT8[0], FLOAT8[0].T], {}, "float8_e4m3fn"),
        ("ArgMax", [FLOAT8], {}, "must be a numeric tensor"),
        ("NonZero", [FLOAT8], {}, "must be a numeric tensor"),
        ("Unique", [FLOAT8], {}, "must be a numeric tensor"),
        ("TopK", [FLOAT8, i64([1])], {}, "must be a numeric tensor"),
        ("MaxPool", [FLOAT8], {"kernel_shape": [2]}, "must be a numeric tensor"),
    ],
)
def test_what_would_be_misread_is_refused(op, inputs, attributes, message):
    feeds = {f"x{i}": x for i, x in enumerate(inputs)}
    with pytest.raises(td.Error, match=message):
        td.compile(model_of([node(op, list(feeds), **attributes)], feeds, opset=21))
