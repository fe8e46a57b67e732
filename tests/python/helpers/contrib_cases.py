"""A random node of each com.microsoft op, with any of its attributes and optional inputs."""

import ml_dtypes
import numpy as np
from differential import Case

CASES = {}


def cases_of(*ops):
    def register(function):
        CASES.update({f"com.microsoft.{op}": function for op in ops})
        return function

    return register


def float_type(d):
    return d.pick("f4", "f4", "f2")


def byte_type(d):
    return d.pick("u1", "i1")


def padding_mask(d, batch, queries, keys):
    ends = d.integers(1, keys, batch, dtype="i4")
    flags = [d.integers(0, 2, *shape, dtype="i4") for shape in [(batch, keys), (batch, queries, keys)]]
    for mask in flags:
        mask[..., 0] = 1  # A row with no key left is decided by rounding.
    starts = ends * 0 if queries > 1 else ends // 2
    offsets = np.int32([np.arange(batch + 1) * queries, np.arange(batch + 1) * keys]).ravel()
    return d.pick(None, None, ends, np.append(ends, offsets if "Multi" in d.op else starts), *flags)


def attention_options(d, heads):
    return {
        "num_heads": heads,
        "unidirectional": d.flag(),
        "scale": d.pick(None, 0.0, 0.3),
        "mask_filter_value": d.pick(None, -2.0, -1e9),
    }


@cases_of("Attention")
def attention(d):
    batch, tokens, heads, depth, past = d.int(1, 2), d.int(1, 4), d.int(1, 3), d.int(1, 4), d.pick(0, 0, 2)
    sizes = [heads * depth, heads * depth, heads * (depth if past else d.int(1, 4))]
    is_even = sizes[0] == sizes[2]
    inputs = [
        d.floats(batch, tokens, 5),
        d.floats(5, sum(sizes)),
        d.floats(sum(sizes)),
        padding_mask(d, batch, tokens, past + tokens),
        d.floats(2, batch, heads, past, depth) if past else None,
        None if past else d.maybe(d.floats(d.pick(1, batch), d.pick(1, heads), tokens, tokens)),
    ]
    options = {
        "qkv_hidden_sizes": d.maybe(sizes) if is_even else sizes,
        "do_rotary": d.maybe(0),
        "rotary_embedding_dim": d.maybe(0),
        "past_present_share_buffer": d.maybe(0),
    }
    outputs = ("y", "present") if past or (is_even and d.maybe(True)) else ("y",)
    return Case(inputs, attention_options(d, heads) | options, outputs)


@cases_of("MultiHeadAttention")
def multi_head_attention(d):
    batch, queries, heads, depth, width = d.int(1, 2), d.int(1, 4), d.int(1, 3), d.int(1, 4), d.int(1, 4)
    keys, is_split = d.pick(queries, d.int(1, 5)), d.pick(False, False, True)
    past = 0 if is_split else d.pick(0, 0, 3)
    width = depth if past or is_split else width
    inputs = [
        d.floats(batch, queries, heads * depth),
        *(d.floats(batch, heads, keys, n) if is_split else d.floats(batch, keys, heads * n) for n in (depth, width)),
        d.maybe(d.floats(heads * (2 * depth + width))),
        padding_mask(d, batch, queries, past + keys),
        d.maybe(d.floats(d.pick(1, batch), d.pick(1, heads), queries, past + keys)),
        *(d.floats(batch, heads, past, depth) if past else None for _ in "kv"),
    ]
    outputs = ("y", "keys", "values") if past or d.maybe(True) else ("y",)
    return Case(inputs, attention_options(d, heads), outputs)


@cases_of("GroupQueryAttention")
def group_query_attention(d):
    shared, depth, dtype = d.int(1, 2), d.pick(16, 32), float_type(d)
    heads = shared * d.int(1, 2)
    step = d.pick("prompt", "prompt", "token", "chunk")
    batch, tokens = 1 if step == "chunk" else d.int(1, 2), 1 if step == "token" else d.int(2, 4)
    past = 0 if step == "prompt" else d.int(1, 3)
    total, room = past + tokens, d.pick(past, past + tokens + 2)
    lengths = np.int32([total, d.int(1, total)][:batch])
    parts = [d.floats(batch, tokens, count * depth, dtype=dtype) for count in (heads, shared, shared)]
    has_cache, rotates, pairs = room > 0 or d.maybe(True), d.flag(), d.pick(8, depth // 2)
    inputs = [
        *d.pick(parts, [np.concatenate(parts, -1), None, None]),
        *(d.floats(batch, shared, room, depth, dtype=dtype) if has_cache else None for _ in "kv"),
        lengths - 1,
        np.int32(total),
        *(d.floats(16, pairs, dtype=dtype) if rotates else None for _ in "cs"),
        d.maybe(d.integers(0, 8, batch, tokens)),
        d.maybe(d.floats(d.pick(1, batch), d.pick(1, heads), tokens, total, dtype=dtype)),
        d.maybe(d.floats(heads, dtype=dtype), 0.3),
    ]
    causal = d.pick(None, 1, 0)
    # ONNX Runtime's kernels differ among themselves on the window of a prompt's padding.
    has_window = causal != 0 and (step != "prompt" or min(lengths) == total)
    options = {
        "num_heads": heads,
        "kv_num_heads": shared,
        "scale": d.pick(None, 0.0, 0.1),
        "softcap": d.pick(None, 0.0, 1.5),
        "causal": causal,
        "local_window_size": d.pick(None, -1, 0, 1, 2, 9) if has_window else None,
        "do_rotary": rotates,
        "rotary_interleaved": d.flag(),
        "smooth_softmax": d.pick(None, -1, 0, 1),
        "qk_output": d.maybe(0),
        "sliding_window_cache": d.maybe(0),
        "k_quant_type": d.maybe("NONE"),
        "v_quant_type": d.maybe("NONE"),
        "kv_cache_bit_width": d.maybe(0),
    } | {f"{name}_norm_epsilon": d.maybe(1e-5) for name in ("q", "k", "qk")}
    return Case(inputs, options, ("y", "keys", "values"))


@cases_of("RotaryEmbedding")
def rotary_embedding(d):
    batch, tokens, heads, depth, dtype = d.int(1, 2), d.int(1, 3), d.int(1, 3), d.pick(4, 8), float_type(d)
    turned = d.pick(None, 0, depth, depth // 2)
    inputs = [
        d.floats(*d.pick((batch, tokens, heads * depth), (batch, heads, tokens, depth)), dtype=dtype),
        d.integers(0, 5, *d.pick((1,), (), (batch, tokens), (batch, tokens), (1, 1))),
        *(d.floats(9, (turned or depth) // 2, dtype=dtype) for _ in "cs"),
    ]
    options = {
        "interleaved": d.flag(),
        "rotary_embedding_dim": turned,
        "num_heads": heads if turned else d.pick(None, 0, heads),
        "scale": d.pick(None, 1.0),
        "is_packed_batching": d.maybe(0),
    }
    return Case(inputs, options)


@cases_of("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_norm(d):
    shape, dtype = [*d.shape(1, 2), d.int(2, 6)], float_type(d)
    skip = d.pick(shape, shape[-2:], [1, *shape[-2:]][-len(shape) :])
    optional = [d.maybe(d.floats(shape[-1], dtype=dtype)) for _ in range(1 if "Simplified" in d.op else 2)]
    inputs = [d.floats(*shape, dtype=dtype), d.floats(*skip, dtype=dtype), d.floats(shape[-1], dtype=dtype), *optional]
    outputs = d.pick(("y",), ("y", "", "", "sum"), ("y", "mean", "inverse", "sum"))
    return Case(inputs, {"epsilon": d.maybe(0.5)}, outputs, fixed=d.pick((), (2, 3, 4)))


@cases_of("EmbedLayerNormalization")
def embed_norm(d):
    batch, tokens, has_segments = d.int(1, 3), d.int(1, 4), d.maybe(True)
    inputs = [
        d.integers(0, 6, batch, tokens, dtype="i4"),
        has_segments and d.integers(0, 1, batch, tokens, dtype="i4"),
        d.floats(7, 6),
        d.floats(5, 6),
        has_segments and d.floats(2, 6),
        d.floats(6),
        d.floats(6),
        d.maybe(d.integers(0, 2, batch, tokens, dtype="i4")),
        d.maybe(d.integers(0, 4, d.pick(1, batch), tokens, dtype="i4")),
    ]
    outputs = d.pick(("y", "lengths"), ("y", "lengths", "sum"))
    return Case(inputs, {"epsilon": d.maybe(0.5), "mask_index_type": d.flag()}, outputs)


@cases_of("Gelu", "BiasGelu", "FastGelu", "QuickGelu")
def gelu(d):
    x = d.floats(*d.shape()) * 3
    bias = d.floats(x.shape[-1])
    bias = bias if "Bias" in d.op else d.maybe(bias) if "Fast" in d.op else None
    return Case([x, bias], {"alpha": d.pick(None, 1.0, -0.5) if "Quick" in d.op else None})


@cases_of("FusedMatMul")
def fused_matmul(d):
    options = {name: d.flag() for name in ("transA", "transB", "transBatchA", "transBatchB")}
    batch, depth, inputs = d.shape(0, 2), d.int(1, 4), []
    for name, matrix in [("A", [d.int(1, 4), depth]), ("B", [depth, d.int(1, 4)])]:
        matrix = matrix[::-1] if options["trans" + name] else matrix
        plain = d.pick(batch + matrix, d.broadcast(batch) + matrix, [depth])
        inputs.append(d.floats(*([matrix[0], *batch, matrix[1]] if options["transBatch" + name] else plain)))
    # Beside a vector, ONNX Runtime ignores transA, against its own definition of the op.
    if inputs[1].ndim == 1 and options["transA"] and inputs[0].ndim > 1:
        inputs[1] = inputs[1][None] if options["transB"] else inputs[1][:, None]
    return Case(inputs, options | {"alpha": d.maybe(0.5)})


@cases_of("MatMulNBits")
def matmul_n_bits(d):
    bits, block, depth, columns, dtype = d.pick(2, 4, 4, 8), d.pick(16, 32), d.int(1, 70), d.int(1, 5), float_type(d)
    blocks = -(-depth // block)
    scales = d.scales(columns, blocks).astype(dtype)
    zeros = d.pick(None, d.codes("u1", columns, -(-blocks * bits // 8)), d.floats(columns, blocks, dtype=dtype) + 4)
    if d.maybe(True):
        scales, zeros = scales.ravel(), zeros if zeros is None else zeros.ravel()
    inputs = [
        d.floats(*d.shape(0, 2), depth, dtype=dtype),
        d.codes("u1", columns, blocks, block * bits // 8),
        scales,
        zeros,
        d.maybe(d.integers(0, blocks - 1, depth, dtype="i4"), 0.2),
        d.maybe(d.floats(columns, dtype=dtype)),
    ]
    options = {"K": depth, "N": columns, "block_size": block, "bits": d.maybe(4) if bits == 4 else bits}
    options |= {"accuracy_level": d.pick(None, 0, 1), "weight_prepacked": d.maybe(0)}
    return Case(inputs, options, fixed=d.pick((), (1, 2, 3, 4, 5)))


@cases_of("MatMulBnb4")
def matmul_bnb4(d):
    block, depth, columns = d.pick(16, 32), d.int(1, 70), d.int(1, 5)
    inputs = [
        d.floats(*d.shape(0, 2), depth),
        d.codes("u1", (depth * columns + 1) // 2),
        d.scales(-(-depth * columns // block)),
    ]
    return Case(
        inputs, {"K": depth, "N": columns, "block_size": block, "quant_type": d.int(0, 1)}, fixed=d.pick((), (1, 2))
    )


@cases_of("GatherBlockQuantized")
def gather_block_quantized(d):
    dtype, block = d.pick("u1", ml_dtypes.int4, ml_dtypes.uint4), d.pick(16, 32)
    shape, options = [*d.shape(1, 2), 4 * d.int(1, 20)], {"block_size": block}
    if dtype == "u1":
        bits = options["bits"] = d.pick(2, 4, 8)
        blocks = [*shape[:-1], -(-shape[-1] // block)]
        codes = d.codes("u1", *shape[:-1], shape[-1] * bits // 8)
        zeros = d.codes("u1", *blocks[:-1], -(-blocks[-1] * bits // 8))
        options |= {"quantize_axis": len(shape) - 1, "gather_axis": 0}
    else:
        options |= {"quantize_axis": d.axis(len(shape)), "gather_axis": d.axis(len(shape))}
        blocks, info = list(shape), ml_dtypes.iinfo(dtype)
        blocks[options["quantize_axis"]] = -(-shape[options["quantize_axis"]] // block)
        codes, zeros = (d.integers(info.min, info.max, *own, dtype=dtype) for own in (shape, blocks))
    size = shape[options["gather_axis"]]
    inputs = [
        codes,
        d.integers(-size, size - 1, *d.shape(1, 2)),
        d.scales(*blocks).astype(float_type(d)),
        d.maybe(zeros),
    ]
    return Case(inputs, options, opset=21, fixed=(0, 2, 3))


@cases_of("TransposeMatMul")
def transpose_matmul(d):
    case = fused_matmul(d)
    return Case(case.inputs, {name: value for name, value in case.attributes.items() if "Batch" not in name})


@cases_of("FusedGemm")
def fused_gemm(d):
    rows, depth, columns = d.ints(3, 1, 5)
    counts = {"Relu": 0, "Sigmoid": 0, "Tanh": 0, "Softplus": 0, "Softsign": 0, "Elu": 1, "LeakyRelu": 1}
    counts |= {"ThresholdedRelu": 1, "HardSigmoid": 2, "ScaledTanh": 2}
    name, transposes = d.pick("Selu", *counts), d.flag()
    parameters = ["alpha", "gamma"] if name == "Selu" else ["alpha", "beta"][: counts[name]]
    options = {f"activation_{parameter}": d.pick(0.3, 1.5) for parameter in parameters}
    inputs = [
        d.floats(rows, depth),
        d.floats(*[depth, columns][:: -1 if transposes else 1]),
        d.maybe(d.floats(columns)),
    ]
    return Case(
        inputs, options | {"activation": name, "transB": transposes, "alpha": d.maybe(0.5), "beta": d.maybe(2.0)}
    )


def small_window(d):
    size = d.ints(2, 1, 3)
    return {
        "kernel_shape": size,
        "strides": d.maybe(d.ints(2, 1, 2)),
        "pads": d.maybe([d.int(0, n - 1) for n in size * 2]),
    }


@cases_of("FusedConv")
def fused_conv(d):
    window = small_window(d)
    name, parameters = d.pick(
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    )
    addend = d.maybe(d.floats(2, 6, 4, 5))
    window = {"kernel_shape": [1, 1]} if addend is not None else window
    inputs = [d.floats(2, 3, 4, 5), d.floats(6, 3, *window["kernel_shape"]), d.maybe(d.floats(6)), addend]
    return Case(inputs, window | {"activation": name, "activation_params": parameters})


@cases_of("NhwcMaxPool")
def channels_last_pool(d):
    return Case([d.codes(byte_type(d), d.int(1, 2), *d.ints(3, 3, 6))], small_window(d))


@cases_of("QLinearConv")
def quantized_conv(d):
    window, is_last = small_window(d), d.flag()
    x = d.codes("u1", *([2, 4, 5, 3] if is_last else [2, 3, 4, 5]))
    weights = [d.weights("i1", 6, 3, *window["kernel_shape"]), d.scales(*d.pick([], [6])), np.int8(0)]
    inputs = [
        x,
        *quantization(d, "u1", 1),
        *weights,
        d.scales() * 9,
        d.codes("u1"),
        d.integers(-999, 999, 6, dtype="i4"),
    ]
    return Case(inputs, window | {"channels_last": is_last}, rounds=True)


@cases_of("QAttention")
def quantized_attention(d):
    batch, tokens, heads, depth, past = d.int(1, 2), d.int(1, 4), d.int(1, 3), d.int(1, 4), d.pick(0, 0, 2)
    width, dtype = 3 * heads * depth, byte_type(d)
    each = d.pick([], [width])
    inputs = [
        d.codes("u1", batch, tokens, 5),
        d.weights(dtype, 5, width),
        d.floats(width),
        d.scales() / 5,
        d.scales(*each),
        padding_mask(d, batch, tokens, past + tokens),
        d.maybe(d.codes("u1")),
        d.maybe(d.codes(dtype, *each)),
        d.floats(2, batch, heads, past, depth) if past else None,
    ]
    return Case(inputs, attention_options(d, heads), ("y", "present") if past else ("y",))


@cases_of("QEmbedLayerNormalization")
def quantized_embed_norm(d):
    plain = embed_norm(d).inputs
    tables = [None if x is None else d.codes("u1", *x.shape) for x in plain[2:7]]
    scales, zeros = ([None if x is None else draw() for x in tables] for draw in (d.scales, lambda: d.codes("u1")))
    return Case([*plain[:2], *tables, plain[7], *scales, *zeros], {"epsilon": d.maybe(0.5)}, ("y", "lengths"))


@cases_of("DynamicQuantizeLSTM")
def quantized_lstm(d):
    direction = d.pick("forward", "reverse", "bidirectional")
    count, steps, width, size, dtype = (
        1 + (direction == "bidirectional"),
        d.int(1, 3),
        d.int(1, 5),
        d.int(1, 3),
        byte_type(d),
    )
    each = d.pick([count], [count, 4 * size])
    parameters = [d.scales(*each) / 3, np.full(each, 0 if dtype == "i1" else 60, dtype)]
    inputs = [
        d.floats(steps, 1, width),
        d.weights(dtype, count, width, 4 * size),
        d.weights(dtype, count, size, 4 * size),
        d.maybe(d.floats(count, 8 * size)),
        None,
        d.maybe(d.floats(count, 1, size)),
        d.maybe(d.floats(count, 1, size)),
        d.maybe(d.floats(count, 3 * size)),
        *parameters * 2,
    ]
    return Case(
        inputs, {"direction": direction, "hidden_size": size}, ("y", "h", "c"), fixed=d.pick((), (1, 2, 8, 9, 10, 11))
    )


@cases_of("QuantizeLinear", "DequantizeLinear")
def quantize(d):
    shape, dtype = d.shape(), d.pick("u1", "i1", "u2", "i2")
    axis = d.maybe(d.axis(len(shape)))
    each = d.pick([], [1], [shape[(1 if axis is None else axis) % len(shape)]])
    x = d.codes(dtype, *shape) if "Dequantize" in d.op else d.floats(*shape) * 3
    return Case([x, d.scales(*each), d.maybe(d.codes(dtype, *each), 0.8)], {"axis": axis})


@cases_of("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
def integer_product(d):
    batch, depth, columns, types = d.shape(0, 2), d.int(1, 6), d.int(1, 4), (byte_type(d), byte_type(d))
    left, right = d.pick([*batch, d.int(1, 4), depth], [depth]), [*d.pick([], [], batch), depth, columns]
    each = d.pick([], [1], [columns], [*right[:-2], 1, columns])
    b, scale, zero = d.weights(types[1], *right), d.scales(*each), d.maybe(d.codes(types[1], *each))
    # ONNX Runtime applies the other forms of scale after the bias, against its own definition of the op.
    bias = d.maybe(d.floats(columns)) if each != [columns] or len(right) == 2 else None
    if "Dynamic" in d.op:
        return Case([d.floats(*left), b, scale, zero, bias], fixed=d.pick((), (1, 2, 3)))
    a_scale = d.scales(*d.pick([], [1], [*left[:-1], 1], [columns]))
    bias = bias if a_scale.shape in ((), (1,)) else None
    return Case([d.codes(types[0], *left), b, a_scale, scale, d.maybe(d.codes(types[0])), zero, bias])


@cases_of("QGemm")
def qgemm(d):
    rows, depth, columns, types = *d.ints(3, 1, 5), (byte_type(d), byte_type(d))
    options = {"transA": d.flag(), "transB": d.flag(), "alpha": d.maybe(0.5)}
    each, is_quantized = d.pick([], [1], [columns]), d.maybe(True)
    inputs = [
        d.codes(types[0], *[rows, depth][:: -1 if options["transA"] else 1]),
        d.scales(),
        d.codes(types[0]),
        d.weights(types[1], *[depth, columns][:: -1 if options["transB"] else 1]),
        d.scales(*each),
        d.codes(types[1], *each),
        d.maybe(d.integers(-9000, 9000, *d.broadcast([rows, columns]), dtype="i4")),
        is_quantized and d.scales() * 9,
        is_quantized and d.codes(types[0]),
    ]
    return Case(inputs, options, rounds=True)


def quantization(d, dtype, chance=0.9):
    """A scale, and by this chance a zero point."""
    return [d.scales(), d.maybe(d.codes(dtype), chance)]


@cases_of("QLinearAdd", "QLinearMul")
def quantized_binary(d):
    shape, dtype = d.shape(), byte_type(d)
    a, b = ([d.codes(dtype, *d.broadcast(shape)), *quantization(d, dtype)] for _ in "ab")
    return Case([*a, *b, *quantization(d, dtype)], rounds=True)


@cases_of("QLinearLeakyRelu", "QLinearSigmoid")
def quantized_activation(d):
    dtype = byte_type(d)
    inputs = [d.codes(dtype, *d.shape()), *quantization(d, dtype), *quantization(d, dtype)]
    return Case(inputs, {"alpha": d.maybe(0.3) if "Leaky" in d.op else None}, rounds=True)


@cases_of("QLinearSoftmax")
def quantized_softmax(d):
    shape, dtype = [*d.shape(1, 3), d.int(2, 4)], byte_type(d)
    lowest = np.array(np.iinfo(dtype).min, dtype)
    inputs = [d.codes(dtype, *shape), *quantization(d, dtype), np.float32(d.pick(1 / 256, 0.007, 0.03)), lowest]
    return Case(inputs, {"opset": d.pick(1, 11, 13), "axis": d.maybe(d.axis(len(shape)))}, rounds=True)


@cases_of("QLinearAveragePool", "QLinearGlobalAveragePool")
def quantized_pool(d):
    rank, dtype, is_global = d.int(1, 3), byte_type(d), "Global" in d.op
    size, padding = d.ints(rank, 1, 3), d.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    window = {
        "kernel_shape": size,
        "strides": d.maybe(d.ints(rank, 1, 3), 0.8),
        "auto_pad": padding,
        "pads": d.maybe([d.int(0, n - 1) for n in size * 2]) if padding in (None, "NOTSET") else None,
        "ceil_mode": d.flag(),
        "count_include_pad": d.flag(),
    }
    parameters = [part for _ in "xy" for part in quantization(d, dtype, 1 if is_global else 0.9)]
    inputs = [d.codes(dtype, d.int(1, 2), *d.ints(rank + 1, 3, 6)), *parameters]
    return Case(inputs, {"channels_last": d.flag()} | ({} if is_global else window), rounds=True)


@cases_of("QLinearConcat")
def quantized_concat(d):
    shape, dtype = d.shape(), byte_type(d)
    axis, inputs = d.axis(len(shape)), quantization(d, dtype, 1)
    for _ in range(d.int(1, 3)):
        shape[axis] = d.int(0, 3)
        inputs += [d.codes(dtype, *shape), *quantization(d, dtype, 1)]
    return Case(inputs, {"axis": axis}, rounds=True)


@cases_of("QLinearWhere")
def quantized_where(d):
    shape, dtype = d.shape(), byte_type(d)
    a, b = ([d.codes(dtype, *d.broadcast(shape)), *quantization(d, dtype, 1)] for _ in "ab")
    return Case([d.floats(*d.broadcast(shape)) > 0, *a, *b, *quantization(d, dtype, 1)], rounds=True)


@cases_of("MoE", "QMoE")
def mixture_of_experts(d):
    experts, width, inner, tokens = d.int(2, 5), d.pick(64, 128), d.pick(64, 128), d.shape(1, 2)
    # ONNX Runtime rounds the activations for blocks of 8 bits, and for those of 2 if a width is a multiple of 128.
    bits, block = d.pick((4, None), (4, 16), (4, 32), (8, None), (2, 32))
    width, inner = (64, 96) if bits == 2 else (width, inner)
    activation = d.pick("swiglu", "swiglu", "swiglu", None, "gelu", "silu", "identity")
    shapes = [(inner * (2 if activation == "swiglu" else 1), width), (width, inner)]
    options = {
        "k": d.int(1, 2),
        "activation_type": activation,
        "normalize_routing_weights": d.flag(),
        "swiglu_fusion": 1 if activation == "swiglu" else None,
        "swiglu_limit": d.maybe(0.7),
        "activation_alpha": d.maybe(1.702),
        "activation_beta": d.maybe(1.0),
    }
    inputs = [d.floats(*tokens, width), d.floats(np.prod(tokens), experts)]
    if "QMoE" not in d.op:
        inputs += [x for n, k in shapes for x in (d.floats(experts, n, k) / 6, d.maybe(d.floats(experts, n)))]
        return Case(inputs, options, fixed=d.pick((), range(2, 6)))
    groups = [(experts, n, k // block) if block else (experts, n) for n, k in shapes]
    for (n, k), own in zip(shapes, groups, strict=True):
        inputs += [
            d.codes("u1", experts, n, k * bits // 8),
            d.scales(*own) * 16 / 2**bits,
            d.maybe(d.floats(experts, n)),
        ]
    has_zeros = d.maybe(True)
    inputs += [None] * 3 + [has_zeros and d.codes("u1", *own[:-1], -(-own[-1] * bits // 8)) for own in groups]
    inputs += [None, d.maybe(d.scales(np.prod(tokens), experts) * 20)]
    return Case(
        inputs,
        options | {"expert_weight_bits": bits, "block_size": block},
        fixed=d.pick((), range(2, 14)),
    )
