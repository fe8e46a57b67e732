"""Weights that stay in a few bits, however a file spells them."""

import ml_dtypes
import numpy as np
import pytest
import treadle as td

import onnx
from support import assert_close, assert_equal, compiled, model_of, node, norm_error, normal, saved_size, uses

ROWS = (1, 2, 3, 4, 7, 50)
CODE_SIZE = 100_000  # Ample for the code in a saved model.


def with_runtime_ops(model):
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def packed(codes, bits):
    """Along the last axis, from the lowest bit up."""
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % (8 // bits))])
    return (codes.reshape(*codes.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype("u1")


def n_bits(k, columns, bits, block, zeros=None, dtype="f4", **attributes):
    """A MatMulNBits, and its weights as floats."""
    rng, blocks = np.random.default_rng([k, bits]), -(-k // block)
    codes = rng.integers(0, 1 << bits, (columns, blocks, block))
    codes[:2], codes[2] = (1 << bits) - 1, 0
    constants = {"w": packed(codes, bits), "s": rng.uniform(-1, 1, (columns, blocks)).astype(dtype) / (1 << bits)}
    zero = rng.integers(0, 1 << bits, (columns, blocks)) if zeros else np.full((columns, blocks), 1 << (bits - 1))
    if zeros == "float":
        zero = constants["z"] = (zero + 0.25).astype(dtype)
    elif zeros:
        constants["z"] = packed(zero, bits)
    one = node(
        "MatMulNBits",
        ["x", *constants],
        domain="com.microsoft",
        K=k,
        N=columns,
        bits=bits,
        block_size=block,
        **attributes,
    )
    weights = ((codes - zero[..., None]) * constants["s"][..., None]).reshape(columns, -1)[:, :k].T
    return with_runtime_ops(model_of([one], {"x": (dtype, ("n", k))}, constants=constants)), weights.astype(
        dtype
    ).astype("f4")


@pytest.mark.parametrize(
    ("k", "bits", "block", "zeros"),
    [
        (256, 4, 32, None),
        (200, 4, 16, "packed"),
        (2100, 4, 128, "float"),
        (200, 2, 64, "packed"),
        (640, 8, 256, None),
        (96, 8, 32, "packed"),
    ],
)
@pytest.mark.parametrize(("precision", "error"), [("float32", 2e-5), ("int16", 3e-4), ("int8", 3e-2)])
@pytest.mark.sample(0.25)
def test_blocks_of_every_width_at_every_precision(k, bits, block, zeros, precision, error, any_cpu):
    source, weights = n_bits(k, 75, bits, block, zeros)
    model = td.compile(source, precision=precision, target=any_cpu)
    x = normal(50, k)
    x[0], x[2] = 1, -1  # The largest sums.
    whole = model(x)
    assert norm_error(whole, x.astype("f8") @ weights, axis=1) < error
    assert uses(f"w{bits}_", model, {"x": x})
    for rows in ROWS:
        assert_equal(model(x[:rows]), whole[:rows])
    x[3, 5], x[4, k - 1] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.einsum("ik,kj->ij", x[3:5], weights)
    assert_equal(model(x)[3:5], expected)


def test_activations_become_int8_only_where_the_file_asks():
    x = {"x": normal(3, 64)}
    for level in range(5):
        assert uses("int8", td.compile(n_bits(64, 32, 4, 32, accuracy_level=level)[0]), x) == (level == 4)


def blocked_dequantize(dtype, transposes=False):
    rng = np.random.default_rng(0)
    info = ml_dtypes.iinfo(dtype)
    codes, zeros = (rng.integers(info.min, info.max + 1, shape) for shape in [(1024, 768), (16, 768)])
    scales = normal(16, 768)
    weights = ((codes - zeros.repeat(64, 0)) * scales.repeat(64, 0)).astype("f4")
    constants = {"q": codes.astype(dtype), "s": scales, "z": zeros.astype(dtype)}
    constants = {name: x.T if transposes else x for name, x in constants.items()}
    nodes = [
        node("DequantizeLinear", "q s z", "w", axis=int(transposes), block_size=64),
        node("Gemm", "x w", transB=int(transposes)),
    ]
    return model_of(nodes, {"x": ("n", 1024)}, constants=constants, opset=21), weights


def gguf_blocks(name):
    size = {"q4_0": 18, "q4_1": 20, "q8_0": 34}[name]
    blocks = np.random.default_rng(0).integers(0, 256, (768 * 32, size), dtype="u1")
    halves = normal(len(blocks), 2, dtype="f2")[:, : 1 + (name == "q4_1")].copy()
    blocks[:, : halves[0].nbytes] = halves.view("u1")
    codes = blocks[:, halves[0].nbytes :]
    codes = codes.view("i1") if name == "q8_0" else np.hstack([codes & 15, codes >> 4]).astype("f4")
    halves = halves.astype("f4")
    weights = codes * halves[:, :1] + halves[:, 1:] if name == "q4_1" else (codes - 8 * (name == "q4_0")) * halves
    nodes = [
        node("DequantizePacked", "q", "w", format=f"gguf:{name}", shape=[768, 1024]),
        node("Gemm", "x w", transB=1),
    ]
    return model_of(nodes, {"x": ("n", 1024)}, constants={"q": blocks.ravel()}), weights.reshape(768, 1024).T


FILES = {
    "2 bits": lambda: n_bits(1024, 768, 2, 128, "packed"),
    "4 bits": lambda: n_bits(1024, 768, 4, 32),
    "4 bits, float16": lambda: n_bits(1024, 768, 4, 32, "packed", "f2"),
    "8 bits": lambda: n_bits(1024, 768, 8, 64),
    "QDQ int4": lambda: blocked_dequantize(ml_dtypes.int4),
    "QDQ uint4, transposed": lambda: blocked_dequantize(ml_dtypes.uint4, transposes=True),
    "QDQ int8": lambda: blocked_dequantize(np.int8),
    "q4_0": lambda: gguf_blocks("q4_0"),
    "q4_1": lambda: gguf_blocks("q4_1"),
    "q8_0": lambda: gguf_blocks("q8_0"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("precision", "error"), [("float32", 1e-6), ("int8", 2e-2)])
def test_a_file_keeps_its_size(name, precision, error, tmp_path):
    source, weights = FILES[name]()
    model = td.compile(source, precision=precision)
    for rows in (1, 20):
        x = normal(rows, 1024, dtype="f2" if "float16" in name else "f4")
        assert norm_error(model(x), x.astype("f8") @ weights) < max(error, 1e-3 * ("float16" in name))
    assert saved_size(model, tmp_path / "a.tdl") < 1.05 * source.ByteSize() + CODE_SIZE


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, np.uint8])
def test_a_quantized_table_keeps_its_size(dtype, target, tmp_path):
    codes, scales = np.random.default_rng(0).integers(-8, 8, (9000, 128)), normal(9000, 4)
    table = packed(codes + 8, 4) if dtype is np.uint8 else codes.astype(dtype)
    one = node("GatherBlockQuantized", "q i s", domain="com.microsoft", block_size=32)
    source = with_runtime_ops(model_of([one], {"i": ("i8", ("n",))}, constants={"q": table, "s": scales}, opset=21))
    model, rows = td.compile(source, target=target), np.array([0, 8999, -2, 77])
    assert_equal(model(rows), (codes * scales.repeat(32, 1))[rows].astype("f4"))
    assert saved_size(model, tmp_path / "a.tdl") < source.ByteSize() + CODE_SIZE
    with pytest.raises(td.Error, match=r"index 9000 .* is out of range"):
        model(np.array([9000]))


@pytest.mark.parametrize(("weights", "bits", "error"), [("int4", 4.5, 0.09), ("int8", 8.1, 0.01)])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_treadles_own_quantizer(weights, bits, error, dtype, tmp_path):
    own = ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype
    w = (normal(1000, 960) * np.logspace(-3, 1, 960) * (np.arange(960) != 7)).astype(own)
    model = compiled(lambda x: x @ w, (dtype, ["n", 1000]), weights=weights)
    x = normal(200, 1000).astype(own)
    result = model(x)
    assert not result[:, 7].any()
    assert norm_error(*(np.delete(y, 7, 1) for y in (result, x.astype("f8") @ w.astype("f8"))), axis=0) < 1.4 * error
    assert saved_size(model, tmp_path / "a.tdl") < 1.03 * w.size * bits / 8 + CODE_SIZE


def test_four_bits_give_right_results_on_every_target(target):
    w, x = normal(160, 130), normal(9, 160)
    models = [compiled(lambda x: x @ w, ("float32", x.shape), weights="int4", target=own) for own in (target, "native")]
    assert_close(models[0](x), models[1](x))


def test_a_vocabulary_is_kept_in_8_bits_at_both_ends(tmp_path):
    table, ids = normal(9000, 64), np.array([5, 8999, 0])
    model = compiled(lambda i: td.constant(table)[i] @ table.T, ("int64", ["n"]), weights="int4")
    assert norm_error(model(ids), table[ids] @ table.T) < 2e-2
    assert saved_size(model, tmp_path / "a.tdl") < 2.2 * table.size + CODE_SIZE


def test_weights_that_are_not_finite_are_not_quantized():
    w, x = normal(160, 130), normal(9, 160)
    w[3, 4] = np.inf
    assert_close(compiled(lambda x: x @ w, ("float32", x.shape), weights="int4")(x), x @ w)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_fit_16_bits_are_stored_so(half, any_cpu, tmp_path):
    w = (normal(700, 500) * np.logspace(-7, 2, 500)).astype(half).astype("f4")
    other = w.copy()
    other[699, 0] = 2.0**-24 * 1.001
    narrow, wide = (compiled(lambda x, w=own: x @ w, ("float32", ["n", 700]), target=any_cpu) for own in (w, other))
    for rows in ROWS:
        assert norm_error(narrow(normal(rows, 700))[:, 1:], wide(normal(rows, 700))[:, 1:]) < 1e-6
    assert saved_size(narrow, tmp_path / "a.tdl") < 2.1 * w.size + CODE_SIZE < saved_size(wide, tmp_path / "b.tdl")
