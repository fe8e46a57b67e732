"""A random node of each standard op that has attributes or optional inputs, in old opsets and new."""

import numpy as np
from differential import Case

import onnx
from support import f32, i64, onnx_type

CASES = {}


def cases_of(*ops):
    def register(function):
        CASES.update(dict.fromkeys(ops, function))
        return function

    return register


def opset(d, first=7):
    return d.pick(*(version for version in (7, 9, 10, 11, 13, 16, 18, 19, 21, 23) if version >= first))


def maybe_empty(d, least_rank=1):
    shape = d.shape(least_rank)
    if shape and d.maybe(True, 0.15):
        shape[d.axis(len(shape))] = 0
    return shape


def numbers(d, shape):
    return (d.floats(*shape) * 4).astype(d.pick("f4", "f4", "f8", "i4", "i8"))


def distinct_axes(d, rank):
    return [int(axis) - d.pick(0, rank) for axis in d.rng.permutation(rank)[: d.int(1, rank)]]


def with_axes(x, axes, version, since, options):
    """The axes are an attribute before the opset `since`, and then an input."""
    if version < since:
        return Case([x], options | {"axes": axes}, opset=version)
    return Case([x, None if axes is None else i64(axes)], options, opset=version, fixed=(1,))


@cases_of("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2")
@cases_of("ReduceSumSquare", "ReduceLogSum", "ReduceLogSumExp")
def reduction(d):
    shape, version, since = d.shape(0), opset(d), 13 if d.op == "ReduceSum" else 18
    x = abs(d.floats(*shape)) + f32(0.5) if "Log" in d.op or "Prod" in d.op else numbers(d, shape)
    axes = d.maybe([d.axis(len(shape)) for _ in range(d.int(0, len(shape) and 3))], 0.8)
    options = {"keepdims": d.flag(), "noop_with_empty_axes": d.flag() if version >= since else None}
    return with_axes(x, axes, version, since, options)


@cases_of("ArgMax", "ArgMin")
def arg_extremum(d):
    shape, version = d.shape(), opset(d)
    options = {"axis": d.maybe(d.axis(len(shape))), "keepdims": d.flag()}
    options["select_last_index"] = d.flag() if version >= 12 else None
    return Case([d.integers(0, 2, *shape, dtype="f4")], options, opset=version)


@cases_of("Softmax", "LogSoftmax", "Hardmax", "Flatten", "LpNormalization")
def along_an_axis(d):
    shape = maybe_empty(d, 2)
    options = {"axis": d.maybe(d.axis(len(shape))), "p": d.pick(None, 1, 2) if "Lp" in d.op else None}
    return Case([d.floats(*shape)], options, opset=opset(d))


def window(d, rank, has_dilations=True):
    size = d.ints(rank, 1, 4)
    padding = d.pick(None, None, None, "", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    return {
        "kernel_shape": size,
        "strides": d.maybe(d.ints(rank, 1, 3), 0.7),
        "dilations": d.maybe(d.ints(rank, 1, 2)) if has_dilations and "SAME" not in str(padding) else None,
        "auto_pad": padding,
        "pads": d.maybe([d.int(0, n - 1) for n in size * 2]) if padding in (None, "", "NOTSET") else None,
    }


@cases_of("MaxPool", "AveragePool", "LpPool")
def pool(d):
    rank, version = d.pick(1, 1, 2, 2, 3), opset(d)
    options = window(d, rank, version >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[d.op])
    options["ceil_mode"] = d.flag() if version >= (18 if d.op == "LpPool" else 10) else None
    has_indices = d.op == "MaxPool" and version >= 8 and d.maybe(True)
    options |= {
        "MaxPool": {"storage_order": (has_indices and d.flag()) or None},
        "AveragePool": {"count_include_pad": d.flag()},
        "LpPool": {"p": d.pick(None, 1, 3)},
    }[d.op]
    return Case(
        [d.floats(*d.ints(2, 1, 2), *d.ints(rank, 1, 6))], options, ("y", "at")[: 1 + bool(has_indices)], version
    )


@cases_of("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
def convolution(d):
    rank, groups, inputs, outputs = d.pick(1, 2), *d.ints(3, 1, 2)
    options = window(d, rank) | {"group": groups}
    size, sizes = options["kernel_shape"], d.ints(rank, 3, 7)
    options["kernel_shape"] = d.maybe(size)
    image, weight = [d.pick(0, 1, 1, 1, 2), groups * inputs, *sizes], [groups * outputs, inputs, *size]
    if d.op == "ConvInteger":
        zeros = [d.maybe(d.codes("u1", *d.pick([], [1]))) for _ in "xw"]
        return Case([d.codes("u1", *image), d.codes("u1", *weight), *zeros], options)
    if d.op == "QLinearConv":
        each, dtype = d.pick([], [1], weight[:1]), d.pick("u1", "i1")
        operands = [d.codes(dtype, *image), d.scales(), d.codes(dtype), d.weights("i1", *weight), d.scales(*each)]
        bias = d.maybe(d.integers(-900, 900, weight[0], dtype="i4"))
        return Case([*operands, np.zeros(each, "i1"), d.scales() * 9, d.codes(dtype), bias], options, rounds=True)
    if d.op == "ConvTranspose":
        weight, strides = [groups * inputs, outputs, *size], options["strides"] or [1] * rank
        if "SAME" in str(options["auto_pad"]):
            # With a stride beyond the window, ONNX Runtime's result is shorter than the standard's.
            strides = options["strides"] = list(map(min, strides, size))
        options["output_padding"] = d.maybe([d.int(0, stride - 1) for stride in strides])
        wanted = [n * stride + d.int(-1, 1) for n, stride in zip(sizes, strides, strict=True)]
        options["output_shape"] = d.maybe(wanted, 0.3)
    return Case([d.floats(*image), d.floats(*weight), d.maybe(d.floats(groups * outputs))], options, opset=opset(d))


@cases_of("Resize")
def resize(d):
    version, shape = opset(d, 10), [*d.pick([], [1, 2]), *d.ints(2, 1, 6)]
    mode = d.pick(None, "nearest", "linear", "cubic" if version > 10 else None)
    scales = [1] * (len(shape) - 2) + [d.pick(0.5, 0.75, 1, 1.5, 2, 3) for _ in "hw"]
    if version == 10:
        return Case([d.floats(*shape), f32(scales)], {"mode": mode}, opset=10, fixed=d.pick((), (1,)))
    grids = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    grid = d.pick(None, *grids, "tf_half_pixel_for_nn", "half_pixel_symmetric")
    options = {
        "mode": mode,
        "coordinate_transformation_mode": grid,
        "nearest_mode": d.pick(None, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "cubic_coeff_a": d.maybe(-0.5),
        "exclude_outside": d.flag() if mode == "cubic" else None,
        "extrapolation_value": d.maybe(7.0),
    }
    sizes, axes = d.maybe(shape[:-2] + d.ints(2, 1, 8)), range(len(shape))
    if version >= 18:
        options["antialias"] = d.flag() if mode in ("linear", "cubic") else None
        if d.maybe(True):
            axes = options["axes"] = d.pick([len(shape) - 2, len(shape) - 1], [len(shape) - 1, len(shape) - 2])
            options["keep_aspect_ratio_policy"] = sizes and d.pick(None, "stretch", "not_larger", "not_smaller")
    if grid == "tf_crop_and_resize":
        # Against the standard, ONNX Runtime does not crop an axis that keeps its size.
        scales[-2:], sizes = [2, 3], sizes and shape[:-2] + [n + d.int(1, 3) for n in shape[-2:]]
    region = np.array([[0, 1]] * (len(shape) - 2) + [[d.pick(0, 0.25), d.pick(0.75, 1, 1.25)] for _ in "hw"])
    nothing = f32([]) if version < 13 else d.maybe(f32([]))
    inputs = [
        d.floats(*shape),
        f32(region[list(axes)].T.ravel()) if grid == "tf_crop_and_resize" else nothing,
        nothing if sizes else f32(scales)[list(axes)],
        sizes and i64(sizes)[list(axes)],
    ]
    return Case(inputs, options, opset=version, fixed=d.pick((), (1, 2, 3)))


@cases_of("Upsample")
def upsample(d):
    x, scales = d.floats(1, 2, *d.ints(2, 1, 4)), [1.0, 1.0, d.pick(1.0, 1.5, 2.0), d.pick(2.0, 2.5)]
    options = {"mode": d.pick(None, "nearest", "linear")}
    return d.pick(Case([x], options | {"scales": scales}, opset=7), Case([x, f32(scales)], options, opset=9))


@cases_of("Concat")
def concat(d):
    shape, parts = d.shape(), []
    axis = d.axis(len(shape))
    for _ in range(d.int(1, 3)):
        shape[axis] = d.int(0, 3)
        parts.append(d.floats(*shape))
    return Case(parts, {"axis": axis}, opset=opset(d))


@cases_of("Split")
def split(d):
    shape, version, sizes = d.shape(), opset(d), d.ints(d.int(1, 3), 0, 3)
    axis = d.maybe(d.axis(len(shape)))
    shape[axis or 0], outputs = sum(sizes), tuple("abc"[: len(sizes)])
    sizes, x = d.maybe(sizes), d.floats(*shape)
    if version < 13:
        return Case([x], {"axis": axis, "split": sizes}, outputs, version)
    options = {"axis": axis, "num_outputs": len(outputs) if version >= 18 and not sizes else None}
    return Case([x, i64(sizes) if sizes else d.maybe(i64([]), 0.2)], options, outputs, version)


@cases_of("Slice")
def slicing(d):
    shape, version = maybe_empty(d), opset(d)
    axes = d.maybe(distinct_axes(d, len(shape)))
    count = len(axes) if axes else d.int(1, len(shape))
    starts, ends = ([d.pick(d.int(-6, 6), d.int(-2, 2), 2**62, -(2**63)) for _ in range(count)] for _ in "se")
    if version < 10:
        return Case([d.floats(*shape)], {"starts": starts, "ends": ends, "axes": axes}, opset=version)
    steps = d.maybe(i64([d.pick(1, 2, -1, -3, 2**40) for _ in starts]))
    inputs = [d.floats(*shape), i64(starts), i64(ends), axes and i64(axes), steps]
    return Case(inputs, opset=version, fixed=d.pick((3,), (1, 2, 3, 4)))


@cases_of("Squeeze", "Unsqueeze")
def squeeze(d):
    shape = [d.pick(1, 1, 2) for _ in range(d.int(1, 4))]
    axes = [d.axis(len(shape)) for _ in range(d.int(0, 2))]
    return with_axes(d.floats(*shape), d.maybe(axes, 0.8), opset(d), 13, {})


@cases_of("Reshape")
def reshape(d):
    shape, version = maybe_empty(d, 0), opset(d)
    wanted = [d.pick(size, size, 0, -1) for size in d.pick(shape, shape[::-1], [*shape, 1])]
    options = {"allowzero": d.flag() if version >= 14 and -1 not in wanted else None}
    return Case([d.floats(*shape), i64(wanted)], options, opset=version, fixed=d.pick((), (1,)))


@cases_of("Expand", "Tile")
def expand(d):
    shape = maybe_empty(d, 0)
    sizes = d.ints(len(shape), 0, 2) if d.op == "Tile" else d.broadcast(shape)
    return Case([d.floats(*(shape if d.op == "Tile" else d.broadcast(shape))), i64(sizes)], opset=opset(d, 9))


@cases_of("Pad")
def pad(d):
    shape, version = d.ints(d.int(1, 3), 2, 4), opset(d)
    axes = d.maybe(distinct_axes(d, len(shape))) if version >= 18 else None
    pads = d.ints(2 * len(axes or shape), -1, 3)
    options = {"mode": d.pick(None, "constant", "edge", "reflect", "wrap" if version >= 19 else None)}
    if version < 11:
        return Case([d.floats(*shape)], options | {"pads": pads, "value": d.maybe(2.0)}, opset=version)
    inputs = [d.floats(*shape), i64(pads), d.maybe(d.floats(*d.pick([], [1]))), axes and i64(axes)]
    return Case(inputs, options, opset=version, fixed=d.pick((3,), (1, 2, 3)))


@cases_of("Transpose", "Shape", "Trilu", "EyeLike")
def rearrange(d):
    shape = maybe_empty(d, 2)
    if d.op == "Trilu":
        return Case([d.floats(*shape), d.maybe(d.integers(-4, 4, *d.pick([], [1])))], {"upper": d.flag()})
    if d.op == "EyeLike":
        return Case([d.floats(*shape[:2])], {"k": d.maybe(d.int(-4, 4)), "dtype": d.pick(None, 7, 11)})
    if d.op == "Shape":
        return Case([d.floats(*shape)], {"start": d.maybe(d.int(-6, 6)), "end": d.maybe(d.int(-6, 6))})
    return Case([d.floats(*shape)], {"perm": d.maybe(d.rng.permutation(len(shape)).tolist())})


@cases_of("DepthToSpace", "SpaceToDepth")
def shuffle_pixels(d):
    side, version = d.int(1, 3), opset(d)
    mode = d.pick(None, "DCR", "CRD") if d.op == "DepthToSpace" and version >= 11 else None
    return Case([d.floats(2, 2 * side**2, side, 2 * side)], {"blocksize": side, "mode": mode}, opset=version)


@cases_of("Gather", "GatherElements", "Scatter", "ScatterElements")
def index_an_axis(d):
    shape = d.shape()
    axis, dtype = d.maybe(d.axis(len(shape))), d.pick("i4", "i8")
    picks = maybe_empty(d, 0) if d.op == "Gather" else [d.int(1, size) for size in shape]
    indices = d.integers(-shape[axis or 0], shape[axis or 0] - 1, *picks, dtype=dtype)
    version = d.pick(9, 10) if d.op == "Scatter" else opset(d, 11)
    if "Gather" in d.op:
        return Case([d.floats(*shape), indices], {"axis": axis}, opset=version)
    options = {"axis": axis, "reduction": d.pick(None, "add", "mul", "max", "min") if version >= 18 else None}
    return Case([d.floats(*shape), indices, d.floats(*picks)], options, opset=version)


@cases_of("GatherND", "ScatterND")
def index_by_coordinates(d):
    shape = d.ints(d.int(1, 3), 2, 4)
    batch = d.int(0, len(shape) - 1) if d.op == "GatherND" else 0
    depth, picks = d.int(0, len(shape) - batch), shape[:batch] + d.ints(d.int(0, 2), 0, 3)
    inputs = [d.floats(*shape), d.integers(-2, 1, *picks, depth)]
    if d.op == "GatherND":
        return Case(inputs, {"batch_dims": batch})
    return Case([*inputs, d.floats(*picks, *shape[depth:])], {"reduction": d.pick(None, "add", "mul", "max", "min")})


@cases_of("OneHot")
def one_hot(d):
    shape, dtype = d.shape(0, 3), d.pick("i8", "f4")
    inputs = [d.integers(-5, 5, *shape, dtype=dtype), d.integers(1, 4, *d.pick([], [1]), dtype=dtype), d.floats(2)]
    return Case(inputs, {"axis": d.maybe(d.axis(len(shape) + 1))}, opset=opset(d, 9))


@cases_of("TopK")
def topk(d):
    shape, version = d.shape(), opset(d)
    axis = d.maybe(d.axis(len(shape)))
    x, k = d.integers(0, 3, *shape, dtype="f4"), d.int(0, shape[-1 if axis is None else axis])
    options = {"axis": axis, "largest": d.flag() if version >= 11 else None, "k": k if version < 10 else None}
    return Case([x, i64([k]) if version >= 10 else None], options, ("y", "at"), version)


@cases_of("Unique", "Compress", "NonZero")
def select(d):
    shape = d.shape() if d.op == "Unique" else maybe_empty(d)
    x, axis = d.integers(0, 2, *shape, dtype="f4"), d.maybe(d.axis(len(shape)))
    if d.op == "Unique":
        return Case([x], {"axis": axis, "sorted": d.flag()}, ("y", "first", "inverse", "counts"))
    return Case([x]) if d.op == "NonZero" else Case([x, d.floats(d.int(0, 6)) > 0], {"axis": axis})


@cases_of("CumSum")
def cumsum(d):
    shape = maybe_empty(d)
    axis = np.full(d.pick([], [1]), d.axis(len(shape)), d.pick("i4", "i8"))
    return Case([numbers(d, shape), axis], {"exclusive": d.flag(), "reverse": d.flag()}, fixed=(1,))


@cases_of("ReverseSequence")
def reverse_sequence(d):
    shape, time = d.shape(2), d.int(0, 1)
    lengths = d.integers(0, shape[time], shape[1 - time])
    return Case([d.floats(*shape), lengths], {"time_axis": time, "batch_axis": 1 - time})


@cases_of("Range")
def arange(d):
    dtype, shape = d.pick("f4", "i4", "i8", "f8", "i2"), d.pick([], [1])
    bounds = [d.int(-9, 9) / 2, d.int(-9, 9) / 2, d.pick(1, 2.5, -1, -1.5)]
    return Case([np.full(shape, bound).astype(dtype) for bound in bounds], fixed=d.pick((), (0, 1, 2)))


@cases_of("Gemm")
def gemm(d):
    rows, depth, columns = d.ints(3, 0, 4)
    options = {"transA": d.flag(), "transB": d.flag(), "alpha": d.maybe(0.5), "beta": d.pick(None, 0.0, 2.0)}
    a = d.floats(*[rows, depth][:: -1 if options["transA"] else 1])
    b = d.floats(*[depth, columns][:: -1 if options["transB"] else 1])
    return Case([a, b, d.maybe(d.floats(*d.broadcast([rows, columns])), 0.8)], options, opset=opset(d))


@cases_of("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(d):
    batch, (rows, depth, columns) = d.shape(0, 2), d.ints(3, 1, 4)
    left, right = (
        d.pick([depth], d.broadcast(batch) + ends, batch + ends) for ends in ([rows, depth], [depth, columns])
    )
    if d.op == "MatMul":
        return Case([d.floats(*left), d.floats(*right)])
    each, dtype = d.pick([], [1], [columns], [*right[:-2], 1, columns]), d.pick("u1", "i1")
    a, b, zeros = d.codes("u1", *left), d.weights(dtype, *right), [d.codes("u1"), d.codes(dtype, *each)]
    if d.op == "MatMulInteger":
        return Case([a, b, *map(d.maybe, zeros)])
    return Case([a, d.scales(), zeros[0], b, d.scales(*each), zeros[1], d.scales() * 9, d.codes("u1")], rounds=True)


@cases_of("Einsum")
def einsum(d):
    terms = ["".join(d.pick(*"abcB") for _ in range(d.int(0, 3))) for _ in range(d.int(1, 3))]
    sizes, batch = dict(zip("abcB", d.ints(4, 1, 3), strict=True)), d.pick([], [], [2], [2, 3])
    dots = "..." * bool(batch)
    inputs = [d.floats(*[d.pick(n, n, 1) for n in batch], *map(sizes.get, term)) for term in terms]
    kept = "".join(letter for letter in "cBab" if letter in "".join(terms) and d.maybe(True))
    return Case(inputs, {"equation": d.pick(",", " , ").join(dots + t for t in terms) + d.pick("", f"->{dots}{kept}")})


@cases_of("QuantizeLinear", "DequantizeLinear")
def quantize(d):
    shape, dtype, version = d.shape(), d.pick("u1", "i1"), opset(d, 10)
    axis, block = d.maybe(d.axis(len(shape))) if version >= 13 else None, d.maybe(2) if version >= 21 else None
    along = (1 if axis is None else axis) % len(shape)
    blocks = [-(-size // 2) if i == along else size for i, size in enumerate(shape)]
    each = blocks if block else d.pick([], [1], [shape[along]])
    x = d.codes(dtype, *shape) if "Dequantize" in d.op else d.floats(*shape) * 3
    inputs = [x, d.scales(*each), d.maybe(d.codes(dtype, *each), 0.8)]
    return Case(inputs, {"axis": axis, "block_size": block}, opset=version)


@cases_of("BatchNormalization")
def batch_norm(d):
    shape, version = d.shape(), opset(d)
    spatial, trains = d.flag() if version < 9 else None, d.flag() if version >= 14 else None
    each = shape[1:] if spatial == 0 else shape[1:2] or [1]
    inputs = [d.floats(*shape), *(d.floats(*each) for _ in range(3)), abs(d.floats(*each))]
    options = {"epsilon": d.maybe(0.5), "momentum": d.maybe(0.5), "spatial": spatial, "training_mode": trains}
    return Case(inputs, options, ("y", "mean", "variance") if trains else ("y",), version)


@cases_of("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_norm(d):
    shape = d.shape()
    axis, is_centred = d.maybe(d.axis(len(shape))), d.op == "LayerNormalization"
    each = d.pick(shape[-1 if axis is None else axis :], d.broadcast(shape))
    inputs = [d.floats(*shape), d.floats(*each), d.maybe(d.floats(*each)) if is_centred else None]
    outputs = d.pick(("y",), ("y", "mean", "inverse")) if is_centred else ("y",)
    return Case(inputs, {"axis": axis, "epsilon": 0.5, "stash_type": d.maybe(1)}, outputs, 23)


@cases_of("InstanceNormalization", "GroupNormalization", "LRN", "MeanVarianceNormalization", "GlobalLpPool")
def image_norm(d):
    x = d.floats(2, 4, *d.ints(2, 2, 3))
    if "Instance" in d.op or "Group" in d.op:
        options = {"epsilon": d.maybe(0.5), "num_groups": d.pick(1, 2, 4) if "Group" in d.op else None}
        return Case([x, d.floats(4), d.floats(4)], options, opset=21)
    options = {
        "LRN": {"size": d.pick(1, 3, 5), "alpha": d.maybe(0.5), "beta": d.maybe(0.5), "bias": d.maybe(2.0)},
        "MeanVarianceNormalization": {"axes": d.maybe([*distinct_axes(d, 2), 2, 3])},
        "GlobalLpPool": {"p": d.pick(None, 1, 3)},
    }
    return Case([x], options[d.op], opset=opset(d, 9))


@cases_of("Elu", "Selu", "Celu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu", "Shrink", "Gelu", "IsInf", "Dropout")
def activation(d):
    version = opset(d)
    x = np.append(d.floats(9) * 3, f32([0, np.inf, -np.inf] if d.op == "IsInf" else [0, 1, -1]))
    options = {name: d.pick(None, 0.3, 2.0) for name in onnx.defs.get_schema(d.op).attributes}
    if d.op == "Dropout":
        return Case([x], {"ratio": d.maybe(0.3)} if version < 12 else {"seed": d.maybe(1)}, opset=version)
    if d.op in ("Gelu", "IsInf"):
        options = {name: d.pick(None, "none", "tanh") if d.op == "Gelu" else d.flag() for name in options}
    return Case([x], options)


@cases_of("Clip")
def clip(d):
    x, version, bounds = d.floats(*d.shape(0)), opset(d), [d.maybe(d.floats(*d.pick([], [1]))) for _ in "lh"]
    if version >= 11:
        return Case([x, *bounds], opset=version)
    return Case([x], {"min": d.maybe(d.rng.normal()), "max": d.maybe(d.rng.normal())}, opset=version)


@cases_of("Mod", "Div", "Pow", "PRelu", "Max", "Mean", "BitShift")
def binary(d):
    shape = maybe_empty(d, 0)
    a = numbers(d, d.broadcast(shape))
    b = (d.integers(1, 3, *d.broadcast(shape)) * d.pick(1, -1)).astype(a.dtype)
    if d.op == "BitShift":
        return Case([abs(a).astype("u4"), abs(b).astype("u4")], {"direction": d.pick("LEFT", "RIGHT")})
    b = abs(b).astype(d.pick("f4", "i8")) if d.op == "Pow" else b
    return Case([a, b], {"fmod": d.flag() if d.op == "Mod" else None}, opset=opset(d, 13))


@cases_of("Cast")
def cast(d):
    source, result = (d.pick("f2", "f4", "f8", "i1", "u1", "i4", "i8", "u8", "?") for _ in "sr")
    return Case([abs(d.floats(9) * 30).astype(source)], {"to": onnx_type(result)}, opset=opset(d))


@cases_of("RNN", "GRU", "LSTM")
def recurrent(d):
    direction, gates = d.pick(None, "forward", "reverse", "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[d.op]
    sides, steps, batch, size = 1 + (direction == "bidirectional"), d.int(1, 3), d.int(1, 2), 2
    inputs = [
        d.floats(steps, batch, 3),
        d.floats(sides, gates * size, 3),
        d.floats(sides, gates * size, size),
        d.maybe(d.floats(sides, 2 * gates * size)),
        d.maybe(d.integers(0, steps, batch, dtype="i4")),
        d.maybe(d.floats(sides, batch, size)),
    ]
    if d.op == "LSTM":
        inputs += [d.maybe(d.floats(sides, batch, size)), d.maybe(d.floats(sides, 3 * size))]
    count = sides * {"RNN": 1, "GRU": 2, "LSTM": 3}[d.op]
    options = {
        "hidden_size": size,
        "direction": direction,
        "clip": d.maybe(0.7, 0.3),
        "activations": d.maybe([d.pick("Relu", "Tanh", "Sigmoid", "Softsign") for _ in range(count)]),
        "linear_before_reset": d.flag() if d.op == "GRU" else None,
        "input_forget": d.flag() if d.op == "LSTM" else None,
    }
    return Case(inputs, options, ("y", "hidden", "cell")[: 2 + (d.op == "LSTM")], opset(d))


@cases_of("RoiAlign", "MaxRoiPool")
def regions(d):
    x, count, version = d.floats(2, 2, 5, 6), d.int(0, 3), opset(d, 10)
    corners = d.floats(count, 2) * 2 + 1
    boxes, images = np.hstack([corners, corners + abs(d.floats(count, 2)) * 3]), d.integers(0, 1, count)
    if d.op == "MaxRoiPool":
        options = {"pooled_shape": d.ints(2, 1, 3), "spatial_scale": d.maybe(0.5)}
        return Case([x, f32(np.column_stack([images, boxes]))], options)
    options = {
        "mode": d.pick(None, "avg", "max"),
        "output_height": d.maybe(2),
        "output_width": d.maybe(3),
        "sampling_ratio": d.pick(None, 0, 2),
        "spatial_scale": d.maybe(0.5),
        "coordinate_transformation_mode": d.pick(None, "half_pixel", "output_half_pixel") if version >= 16 else None,
    }
    return Case([x, boxes, images], options, opset=version)


@cases_of("GridSample")
def grid_sample(d):
    version = opset(d, 16)
    rank, prefix = (d.pick(2, 2, 3), "") if version >= 20 else (2, "bi")
    options = {
        "mode": d.pick(None, "nearest", prefix + "linear", prefix + "cubic"),
        "padding_mode": d.pick(None, "zeros", "border", "reflection"),
        "align_corners": d.flag(),
    }
    return Case([d.floats(2, 2, *d.ints(rank, 2, 4)), d.floats(2, *d.ints(rank, 1, 3), rank)], options, opset=version)


@cases_of("NonMaxSuppression")
def nms(d):
    batch, classes, count = d.int(1, 2), d.int(1, 2), d.int(0, 8)
    limits = [d.maybe(d.integers(-1, 5, *d.pick([], [1])), 0.9), d.maybe(f32([0.2])), d.maybe(f32(0.1))]
    inputs = [abs(d.floats(batch, count, 4)), d.floats(batch, classes, count), *limits]
    return Case(inputs, {"center_point_box": d.flag()}, opset=opset(d, 10))


@cases_of("MaxUnpool")
def unpool(d):
    options = {"kernel_shape": [2, 2], "strides": d.maybe([2, 2]), "pads": d.maybe([0, 1, 0, 0])}
    positions = d.rng.permutation(12)[:8].reshape(1, 2, 2, 2)
    return Case([d.floats(1, 2, 2, 2), positions, d.maybe(i64([1, 2, 5, 5]))], options, opset=opset(d, 9))


@cases_of("Col2Im")
def col2im(d):
    options = window(d, 2) | {"auto_pad": None}
    size, sizes = i64(options.pop("kernel_shape")), i64(d.ints(2, 7, 8))
    padded = sizes + i64(options["pads"] or [0] * 4).reshape(2, 2).sum(0)
    counts = (padded - (size - 1) * (options["dilations"] or 1) - 1) // (options["strides"] or 1) + 1
    return Case([d.floats(1, 2 * size.prod(), counts.prod()), sizes, size], options, fixed=(1, 2))


@cases_of("DFT")
def dft(d):
    shape, version = [*d.ints(d.int(2, 3), 2, 6), d.int(1, 2)], d.pick(17, 20)
    axis, options = d.maybe(d.pick(1, -2)), {"inverse": d.flag(), "onesided": d.flag()}
    # With a length, ONNX Runtime's inverse real transform is neither the standard's nor NumPy's.
    length = None if options["inverse"] and options["onesided"] else d.maybe(i64(d.int(2, 8)))
    inputs = [d.floats(*shape), length, i64(axis) if axis and version >= 20 else None]
    return Case(inputs, options | {"axis": axis if version < 20 else None}, opset=version, fixed=(1, 2))


@cases_of("STFT")
def stft(d):
    length = d.int(2, 8)
    inputs = [d.floats(2, 16, 1), i64(d.int(1, 5)), d.maybe(d.floats(length)), d.maybe(i64(length))]
    return Case(inputs, {"onesided": d.flag()}, fixed=(1, 3))


@cases_of("HannWindow", "HammingWindow", "BlackmanWindow")
def cosine_window(d):
    return Case([i64(d.int(2, 9))], {"periodic": d.flag(), "output_datatype": d.pick(None, 1, 11)})


@cases_of("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d):
    rest = d.shape(0, 2)
    inputs = [d.floats(5, 3, *rest), d.integers(0, 2, 5, *rest), d.maybe(abs(d.floats(3)))]
    return Case(inputs, {"reduction": d.pick(None, "none", "sum", "mean"), "ignore_index": d.pick(None, 1, -100)})


@cases_of("Attention")
def attention(d):
    batch, shared, queries, keys, past = d.int(1, 2), d.int(1, 2), d.int(1, 3), d.int(1, 3), d.pick(0, 2)
    heads, is_flat = shared * d.int(1, 2), d.maybe(True)
    # Against the standard, ONNX Runtime shows a lone query all the new keys.
    keys = queries if past else keys
    shapes = [(heads, queries, 4), (shared, keys, 4), (shared, keys, 2)]
    mask = d.floats(*d.broadcast([batch, heads]), queries, past + keys)
    inputs = [
        *(
            d.floats(batch, tokens, n * depth) if is_flat else d.floats(batch, n, tokens, depth)
            for n, tokens, depth in shapes
        ),
        d.pick(None, mask, (mask > 0) | (np.arange(past + keys) == 0)),
        *(d.floats(batch, shared, past, depth) if past else None for depth in (4, 2)),
    ]
    options = {"is_causal": d.flag(), "scale": d.maybe(0.3), "softcap": d.maybe(1.5)}
    options |= {"q_num_heads": is_flat and heads, "kv_num_heads": is_flat and shared}
    return Case(inputs, options, ("y", "keys", "values") if past else ("y",), d.pick(23, 24))


@cases_of("RotaryEmbedding")
def rotary_embedding(d):
    turned, has_positions, is_flat = d.pick(None, 0, 4, 8), d.maybe(True), d.maybe(True)
    table = [*([7] if has_positions else [2, 3]), (turned or 8) // 2]
    x = d.floats(2, 3, 16) if is_flat else d.floats(2, 2, 3, 8)
    inputs = [x, d.floats(*table), d.floats(*table), has_positions and d.integers(0, 6, 2, 3)]
    options = {"interleaved": d.flag(), "rotary_embedding_dim": turned, "num_heads": 2 if is_flat else d.maybe(2)}
    return Case(inputs, options, opset=23)
