"""The ops of random ONNX graphs. Each op is also evaluated in NumPy, for several sizes of the symbols at once.

An op joins the generator as a method of `Generator` whose name starts with `op_`.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torchvision
from scipy.special import erf

from onnx import helper, numpy_helper
from support import graph_of, i64, node, onnx_type

DTYPES = ["float32"] * 6 + ["float64", "float16", "int64", "int64", "int32", "int8", "uint8", "bool"]
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33]
# These cross vectors, register tiles, cache blocks, and the chunks that threads take.
LARGE_SIZES = [1, 3, 16, 24, 48, 64, 65, 100, 130, 257, 520, 1100, 4100, 9000]
CALLS = 3
# Their results can be far larger than their operands, so their sizes are checked before NumPy computes them.
BROADCASTING = {
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Mod",
    "Min",
    "Max",
    "Equal",
    "Less",
    "GreaterOrEqual",
    "And",
    "Or",
    "Xor",
    "Where",
}


class UnfitError(Exception):
    """The operands that were drawn do not suit the op."""


@dataclass
class Value:
    name: str
    arrays: list  # One for each call.
    error: float = 0  # A bound on what reordered sums and approximate functions may have changed.

    @property
    def dtype(self):
        return self.arrays[0].dtype

    @property
    def rank(self):
        return self.arrays[0].ndim

    @property
    def magnitude(self):
        return max(float(np.abs(a[np.isfinite(a)].astype("f8")).max(initial=1)) for a in self.arrays)

    def fixed(self, axis):
        if len({a.shape[axis] for a in self.arrays}) > 1:
            raise UnfitError
        return self.arrays[0].shape[axis]


def require(condition):
    if not condition:
        raise UnfitError


def wide(x):
    return x.astype("f8") if x.dtype.kind == "f" else x


def sums_are_exact(bound, *values):
    """Whether sums of up to `bound`, of products of these values, round in no order."""
    arrays = [a[np.isfinite(a)] * 16 for v in values for a in v.arrays if v.dtype.kind == "f"]
    is_exact = all(v.dtype in ("f4", "f8") and not v.error for v in values) and all((a % 1 == 0).all() for a in arrays)
    return is_exact and bound * 16 ** len(values) < 2**24


def trunc_div(a, b):
    require(np.all(b != 0))
    return (a - np.fmod(a, b)) // b


def windows(x, size, strides, pads, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))[:, :, :: strides[0], :: strides[1]]


def log_softmax(x, axis):
    """Along an outer axis NumPy adds term by term, so a long sum in float64 would be less accurate than Treadle's."""
    shifted = wide(x) - np.max(x, axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, np.longdouble, keepdims=True)).astype(shifted.dtype)


class Generator:
    def __init__(self, seed, is_large=False):
        self.rng = np.random.default_rng(seed)
        self.is_large = is_large
        self.lengths, self.most_elements = (LARGE_SIZES, 400_000) if is_large else (SIZES, 6000)
        self.symbols = {name: [self.pick([0, *self.lengths * 2]) for _ in range(CALLS)] for name in "nm"}
        self.nodes, self.values, self.inputs, self.constants, self.feeds = [], [], {}, {}, {}
        self.names = (f"v{i}" for i in range(10**6))

    def pick(self, items):
        require(len(items) > 0)
        return items[self.rng.integers(len(items))]

    def chance(self, p):
        return self.rng.random() < p

    def random(self, shape, dtype):
        if np.dtype(dtype).kind != "f":
            return np.asarray(self.rng.integers(0 if np.dtype(dtype).kind in "bu" else -4, 5, shape)).astype(dtype)
        return np.asarray(self.rng.integers(-8, 9, shape) / 4).astype(dtype)

    def constant(self, array):
        value = Value(next(self.names), [np.asarray(array)] * CALLS)
        self.constants[value.name] = array
        return value

    def input(self, shape, dtype, arrays=None):
        sizes = [[self.symbols[d][call] if isinstance(d, str) else d for d in shape] for call in range(CALLS)]
        require(all(math.prod(size) <= self.most_elements / 2 for size in sizes))
        value = Value(next(self.names), arrays or [self.random(size, dtype) for size in sizes])
        if value.dtype.kind == "f" and self.chance(0.1):
            for array in value.arrays:
                array[self.rng.random(array.shape) < 0.1] = np.nan
        self.inputs[value.name] = (dtype, tuple(shape))
        self.feeds[value.name] = value.arrays
        return value

    def operand(self, shape, dtype):
        """A new constant or input of a fixed shape."""
        require(math.prod(shape) <= self.most_elements)
        return self.constant(self.random(shape, dtype)) if self.chance(0.6) else self.input(shape, dtype)

    def sizes(self, numbers):
        """A vector of integers, which now and then is known only at run time."""
        if self.chance(0.8):
            return self.constant(i64(numbers))
        return self.input([len(numbers)], "int64", [i64(numbers)] * CALLS)

    def value(self, kinds="biuf", rank=0, exact=False, dtype=None):
        fitting = [
            v
            for v in self.values
            if v.dtype.kind in kinds
            and v.rank >= rank
            and not (exact and v.error)
            and (dtype is None or v.dtype == dtype)
        ]
        return self.pick(fitting[-2:] if self.chance(0.6) else fitting)

    def partner(self, x, exact=False):
        if self.chance(0.6):
            return self.value(dtype=x.dtype, exact=exact)
        axes = range(self.rng.integers(x.rank + 1), x.rank)
        return self.operand([1 if self.chance(0.3) else x.fixed(axis) for axis in axes], x.dtype)

    def axis(self, x):
        return int(self.rng.integers(-x.rank, x.rank))

    def emit(self, op, operands, function, *, gain=1.0, rounds=0.0, dtype=None, **attributes):
        """`gain` bounds how the op magnifies its operands' errors; `rounds` is the size of what it rounds freely."""
        try:
            if op in BROADCASTING:
                shapes = (np.broadcast_shapes(*(v.arrays[call].shape for v in operands)) for call in range(CALLS))
                require(all(math.prod(shape) <= self.most_elements for shape in shapes))
            with np.errstate(all="ignore"):
                arrays = [np.array(function(*(v.arrays[call] for v in operands))) for call in range(CALLS)]
                result = Value(next(self.names), [a.astype(dtype or operands[0].dtype) for a in arrays])
        except (ValueError, IndexError) as error:
            raise UnfitError from error
        require(result.rank <= 5 and all(a.size <= self.most_elements for a in result.arrays))
        require(len({a.ndim for a in result.arrays}) == 1)
        if result.dtype.kind == "f":
            require(result.magnitude < 1e3)
            inherited = gain * sum(v.error for v in operands)
            if inherited or rounds:
                result.error = inherited + 4 * float(np.finfo(result.dtype).eps) * max(rounds, result.magnitude)
            require(result.error < 0.02 * result.magnitude)
        self.nodes.append(node(op, [v.name for v in operands], [result.name], **attributes))
        self.values.append(result)
        return result

    def op_input(self):
        dimensions = ["n", "m", "n", "m", "n", *self.lengths, *SIZES[:6], 0]
        shape = [self.pick(dimensions) for _ in range(self.pick([0, 1, 2, 2, 3, 3, 4, 4]))]
        require(not self.is_large or math.prod(max(self.symbols.get(d, [d])) for d in shape) >= 4000)
        self.values.append(self.input(shape, self.pick(DTYPES)))

    def op_smooth(self):
        op, function = self.pick(
            [
                ("Tanh", np.tanh),
                ("Erf", erf),
                ("Sigmoid", lambda x: 1 / (1 + np.exp(-x))),
                ("Softplus", lambda x: np.logaddexp(x, 0)),
                ("Gelu", lambda x: x * (1 + erf(x / math.sqrt(2))) / 2),
                ("HardSwish", lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
                ("HardSigmoid", lambda x: np.clip(x * float(np.float32(0.2)) + 0.5, 0, 1)),
                ("LeakyRelu", lambda x: np.where(x < 0, x * float(np.float32(0.01)), x)),
                ("Sin", np.sin),
                ("Cos", np.cos),
            ]
        )
        self.emit(op, [self.value("f")], lambda x: function(wide(x)), gain=1.5, rounds=2)

    def op_steep(self):
        op, function = self.pick([("Exp", np.exp), ("Log", np.log), ("Sqrt", np.sqrt), ("Reciprocal", np.reciprocal)])
        x = self.value("f", exact=True)
        require(all(np.all((a != 0) & ~(np.abs(a) > 6)) and np.all(~(np.abs(a) < 1e-3)) for a in x.arrays))
        self.emit(op, [x], lambda x: function(wide(x)), rounds=1)

    def op_piecewise(self):
        op, function = self.pick([("Abs", np.abs), ("Neg", np.negative), ("Relu", lambda x: np.maximum(x, 0))])
        self.emit(op, [self.value("if")], function)

    def op_step(self):
        x = self.value("f", exact=True)
        op, function = self.pick([("Floor", np.floor), ("Ceil", np.ceil), ("Round", np.rint), ("Sign", np.sign)])
        if self.chance(0.3):
            self.emit("IsNaN", [x], np.isnan, dtype="bool")
        else:
            self.emit(op, [x], function)

    def op_arithmetic(self):
        x = self.value("iuf")
        y = self.partner(x)
        op, function = self.pick(
            [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Min", np.minimum), ("Max", np.maximum)]
        )
        gain = max(x.magnitude, y.magnitude) if op == "Mul" else 1
        self.emit(op, [x, y] if self.chance(0.5) else [y, x], function, gain=gain)

    op_more_arithmetic = op_yet_more_arithmetic = op_arithmetic

    def op_divide(self):
        x = self.value("iuf", exact=True)
        y = (
            self.constant(np.array(self.pick([2, 3, 7, -1, -3])).astype(x.dtype))
            if self.chance(0.7)
            else self.partner(x, True)
        )
        require(all(np.all(a != 0) for a in y.arrays))
        if x.dtype.kind == "f":
            self.emit("Div", [x, y], np.divide)
        else:
            op, function, options = self.pick(
                [("Div", trunc_div, {}), ("Mod", np.mod, {}), ("Mod", np.fmod, {"fmod": 1})]
            )
            self.emit(op, [x, y], function, **options)

    def op_square(self):
        x = self.value("f")
        self.emit("Pow", [x, self.constant(np.array(2, x.dtype))], lambda x, _: x * x, gain=2 * x.magnitude)

    def op_clip(self):
        x = self.value("if")
        self.emit(
            "Clip",
            [x, self.operand([], x.dtype), self.operand([], x.dtype)],
            lambda x, a, b: np.minimum(np.maximum(x, a), b),
        )

    def op_compare(self):
        x = self.value("iuf", exact=True)
        op, function = self.pick([("Equal", np.equal), ("Less", np.less), ("GreaterOrEqual", np.greater_equal)])
        self.emit(op, [x, self.partner(x, True)], function, dtype="bool")

    def op_logic(self):
        x = self.value("b")
        op, function = self.pick(
            [("And", np.logical_and), ("Or", np.logical_or), ("Xor", np.logical_xor), ("Not", np.logical_not)]
        )
        self.emit(op, [x] if op == "Not" else [x, self.partner(x)], function)

    def op_where(self):
        x = self.value()
        self.emit("Where", [self.value("b"), x, self.partner(x)], np.where, dtype=x.dtype)

    def op_cast(self):
        dtype = np.dtype(self.pick(DTYPES))
        x = self.value(exact=dtype.kind != "f")
        if x.dtype.kind == "f" and dtype.kind in "iu":
            require(all(np.all((a >= (0 if dtype.kind == "u" else -100)) & (a <= 100)) for a in x.arrays))
        require(x.magnitude < 1e3 or dtype.kind != "f")
        self.emit("Cast", [x], lambda x: x.astype(dtype), dtype=dtype, to=onnx_type(dtype))

    def op_transpose(self):
        x = self.value(rank=2)
        order = self.rng.permutation(x.rank).tolist()
        self.emit("Transpose", [x], lambda x: x.transpose(order), perm=order)

    def op_reshape(self):
        x = self.value()
        shape = self.pick([[-1], [-1, 2], [3, -1], [2, -1, 4], [1, -1, 1], [-1, 16]])
        self.emit("Reshape", [x, self.sizes(shape)], np.reshape)

    def op_computed_shape(self):
        """Reshapes, expands or fills by the dimensions of a tensor, as exporters do."""
        x = self.value(rank=1)
        source = x if self.chance(0.6) else self.value(rank=1)
        shape = self.emit("Shape", [source], lambda x: i64(x.shape), dtype="int64")
        picked = self.emit("Gather", [shape, self.constant(self.rng.permutation(source.rank))], np.take)
        if self.chance(0.4):
            self.emit("Reshape", [x, picked], np.reshape, allowzero=1)
        elif self.chance(0.5):
            stretched = self.value()
            require(
                all(
                    a.size * b.size <= 100 * self.most_elements
                    for a, b in zip(stretched.arrays, source.arrays, strict=True)
                )
            )
            self.emit(
                "Expand", [stretched, shape], lambda x, s: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(s)))
            )
        else:
            fill = self.random([1], x.dtype)
            self.emit(
                "ConstantOfShape",
                [picked],
                lambda s: np.full(s, fill[0]),
                dtype=x.dtype,
                value=numpy_helper.from_array(fill),
            )

    def op_range(self):
        size = self.emit("Size", [self.value()], np.size, dtype="int64")
        start, step = self.constant(i64(self.pick([0, 1, -2]))), self.constant(i64(self.pick([1, 2, -1, 5])))
        self.emit("Range", [size, start, step] if self.chance(0.3) else [start, size, step], np.arange)

    def op_flatten(self):
        x = self.value(rank=1)
        axis = self.axis(x)
        self.emit("Flatten", [x], lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), axis=axis)

    def op_squeeze(self):
        x = self.value(rank=1)
        op, function = self.pick([("Squeeze", np.squeeze), ("Unsqueeze", np.expand_dims)])
        self.emit(op, [x, self.constant(i64([self.axis(x)]))], lambda x, axes: function(x, tuple(axes)))

    def op_slice(self):
        x = self.value(rank=1)
        start, end = self.pick([0, 1, 2, -1, -2, 40]), self.pick([1, 3, -1, 2**63 - 1, 2**63 - 1, -(2**63)])
        self.slice(x, self.axis(x), start, end, self.pick([1, 1, 2, -1, -3]), self.sizes)

    def slice(self, x, axis, start, end, step, vector):
        """`vector` makes an operand from a list of integers."""

        def function(x, *_):
            # ONNX clamps a start before the beginning to 0, where Python gives nothing.
            first = max(start, -x.shape[axis])
            return np.moveaxis(np.moveaxis(x, axis, 0)[first:end:step], 0, axis)

        return self.emit(
            "Slice", [x, vector([start]), vector([end]), self.constant(i64([axis])), vector([step])], function
        )

    def op_concat(self):
        x = self.value(rank=1)
        parts = [x, *(x if self.chance(0.4) else self.value(dtype=x.dtype) for _ in range(self.pick([1, 2])))]
        axis = self.axis(x)
        self.emit("Concat", parts, lambda *xs: np.concatenate(xs, axis), axis=axis)

    def op_tile(self):
        x = self.value(rank=1)
        self.emit("Tile", [x, self.sizes([self.pick([1, 1, 2, 3]) for _ in range(x.rank)])], np.tile)

    def op_pad(self):
        x = self.value(rank=1)
        pads = [self.pick([0, 0, 1, 2]) for _ in range(2 * x.rank)]
        mode = self.pick(["constant", "constant", "edge", "reflect", "wrap"])
        self.emit("Pad", [x, self.sizes(pads)], lambda x, p: np.pad(x, p.reshape(2, -1).T, mode), mode=mode)

    def op_triangle(self):
        upper = self.pick([0, 1])
        self.emit("Trilu", [self.value(rank=2), self.operand([], "int64")], np.triu if upper else np.tril, upper=upper)

    def op_gather(self):
        x = self.value(rank=1)
        axis = self.axis(x)
        indices = self.value(dtype="int64") if self.chance(0.3) else self.operand(self.pick([[], [3], [2, 2]]), "int64")
        require(
            all(
                np.all((i >= -a.shape[axis]) & (i < a.shape[axis]))
                for a, i in zip(x.arrays, indices.arrays, strict=True)
            )
        )
        self.emit("Gather", [x, indices], lambda x, i: np.take(x, i, axis), axis=axis)

    def op_reduce(self):
        x = self.value("iuf", rank=1)
        axes = tuple(self.rng.choice(x.rank, self.rng.integers(1, x.rank + 1), replace=False).tolist())
        keep = bool(self.chance(0.7))
        result = self.reduce(x, (-1,) if self.chance(0.4) else axes, keep)
        if keep and self.chance(0.6):
            require(all(np.all(~np.isinf(a)) for a in result.arrays))
            self.emit("Sub", [x, result], np.subtract)

    def reduce(self, x, axes, keep):
        count = max(math.prod(a.shape[axis] for axis in axes) for a in x.arrays)
        total = count * x.magnitude
        low, high = (-np.inf, np.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        choices = [
            ("ReduceMax", lambda x: np.max(x, axes, keepdims=keep, initial=low), 1, 0),
            ("ReduceMin", lambda x: np.min(x, axes, keepdims=keep, initial=high), 1, 0),
            ("ReduceSum", lambda x: wide(x).sum(axes, keepdims=keep), count, 0 if sums_are_exact(total, x) else total),
        ]
        if x.dtype.kind == "f":
            mean = lambda x: wide(x).sum(axes, keepdims=keep) / np.float64(math.prod(x.shape[a] for a in axes))  # noqa: E731
            choices.append(("ReduceMean", mean, 1, 4 * x.magnitude))
        op, function, gain, rounds = self.pick(choices)
        operands = [x, self.constant(i64(axes))]
        return self.emit(op, operands, lambda x, _: function(x), gain=gain, rounds=rounds, keepdims=int(keep))

    op_more_reductions = op_reduce

    def op_argmax(self):
        x = self.value("iuf", rank=1, exact=True)
        axis = self.axis(x)
        op, function = self.pick([("ArgMax", np.argmax), ("ArgMin", np.argmin)])
        self.emit(op, [x], lambda x: function(x, axis, keepdims=True), dtype="int64", axis=axis)

    def op_cumsum(self):
        x = self.value("if", rank=1)
        axis = self.axis(x)
        gain = max(a.shape[axis] for a in x.arrays)
        rounds = not sums_are_exact(gain * x.magnitude, x)
        self.emit(
            "CumSum", [x, self.constant(i64(axis))], lambda x, _: np.cumsum(wide(x), axis), gain=gain, rounds=rounds
        )

    def op_softmax(self):
        x = self.value("f", rank=1)
        axis = self.pick([-1, self.axis(x)])
        op, finish = self.pick([("Softmax", np.exp), ("LogSoftmax", np.asarray)])
        self.emit(op, [x], lambda x: finish(log_softmax(x, axis)), gain=2, rounds=4 * x.magnitude, axis=axis)

    def op_layer_norm(self):
        x = self.value("f", rank=1)
        scale, bias = (self.operand([x.fixed(-1)], x.dtype) for _ in range(2))
        require(x.fixed(-1) > 0)

        def function(x, scale, bias):
            centred = wide(x) - wide(x).mean(-1, keepdims=True)
            return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1) * scale + bias

        self.emit("LayerNormalization", [x, scale, bias], function, gain=16, rounds=16 * x.magnitude, epsilon=1.0)

    def op_matmul(self):
        x = self.value("if", rank=1)
        if self.chance(0.3):
            y = self.value(dtype=x.dtype)
        elif self.chance(0.3) and x.rank > 1:
            y = self.emit(
                "Transpose", [x], lambda x: x.swapaxes(-1, -2), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]
            )
        else:
            y = self.operand([x.fixed(-1), self.pick([*self.lengths, 70])], x.dtype)
        depth = max(a.shape[-1] for a in x.arrays)
        require(
            all(
                a.size * b.size <= 4 * self.most_elements * max(a.shape[-1], 1) ** 2
                for a, b in zip(x.arrays, y.arrays, strict=True)
            )
        )
        gain, total = depth * max(x.magnitude, y.magnitude), depth * x.magnitude * y.magnitude
        rounds = 0 if sums_are_exact(total, x, y) else total
        self.emit("MatMul", [x, y], lambda x, y: wide(x) @ wide(y), gain=gain, rounds=rounds)

    op_more_matmuls = op_matmul

    def window(self):
        x = self.value("f", rank=4)
        require(x.rank == 4 and all(min(a.shape[2:]) > 0 for a in x.arrays))
        size = [self.pick([1, 2, 3]) for _ in range(2)]
        return x, size, [self.pick([1, 1, 2]) for _ in range(2)], [int(self.rng.integers(s)) for s in size * 2]

    def op_conv(self):
        x, size, strides, pads = self.window()
        channels = x.fixed(1)
        groups = self.pick([g for g in (1, 1, 2, channels) if g and channels % g == 0])
        outputs = groups * self.pick([1, 1, 4, 5, 16, *[24, 64] * self.is_large])
        require(all(a.size * outputs <= self.most_elements * channels for a in x.arrays))
        operands = [x, self.operand([outputs, channels // groups, *size], x.dtype), self.operand([outputs], x.dtype)]

        def function(x, w, b):
            view = windows(wide(x), size, strides, pads, 0)
            view = view.reshape(len(x), groups, channels // groups, *view.shape[2:])
            y = np.einsum(
                "ngchwij,gocij->ngohw", view, wide(w).reshape(groups, outputs // groups, *w.shape[1:]), optimize=True
            )
            return y.reshape(len(x), outputs, *y.shape[3:]) + b[:, None, None]

        gain = 2 * channels // groups * math.prod(size) + 1
        y = self.emit(
            "Conv", operands, function, gain=gain, rounds=gain * x.magnitude, group=groups, strides=strides, pads=pads
        )
        if self.chance(0.4):
            statistics = [
                *(self.operand([outputs], x.dtype) for _ in range(3)),
                self.constant(np.full(outputs, 3, x.dtype)),
            ]

            def norm(y, *vectors):
                scale, bias, mean, _ = (wide(v)[:, None, None] for v in vectors)
                return (y - mean) / 2 * scale + bias

            self.emit("BatchNormalization", [y, *statistics], norm, rounds=gain * x.magnitude, epsilon=1.0)

    op_more_convs = op_conv

    def op_pool(self):
        x, size, strides, pads = self.window()
        options = {"kernel_shape": size, "strides": strides, "pads": pads}
        if self.chance(0.5):
            self.emit("MaxPool", [x], lambda x: windows(x, size, strides, pads, -np.inf).max((4, 5)), **options)
            return

        def average(x):
            return windows(wide(x), size, strides, pads, 0).sum((4, 5)) / windows(
                np.ones(x.shape), size, strides, pads, 0
            ).sum((4, 5))

        self.emit("AveragePool", [x], average, rounds=4 * x.magnitude, **options)

    def op_roi(self):
        x = self.window()[0]
        require(x.dtype == np.float32 and all(len(a) > 0 and np.isfinite(a).all() for a in x.arrays))
        corners = self.rng.integers(-3, 9, (3, 2))
        boxes = np.column_stack([corners, corners + self.rng.integers(0, 9, (3, 2))]).astype("f4")
        rois = np.column_stack([np.zeros(3, "f4"), boxes])

        def by_torchvision(function):
            return lambda x, *_: function(torch.tensor(x), torch.tensor(rois), (2, 3), 0.5).numpy()

        if self.chance(0.5):
            self.emit(
                "MaxRoiPool",
                [x, self.constant(rois)],
                by_torchvision(torchvision.ops.roi_pool),
                pooled_shape=[2, 3],
                spatial_scale=0.5,
            )
            return
        options = {
            "output_height": 2,
            "output_width": 3,
            "spatial_scale": 0.5,
            "coordinate_transformation_mode": "output_half_pixel",
        }
        operands = [x, self.constant(boxes), self.constant(i64([0] * 3))]
        self.emit("RoiAlign", operands, by_torchvision(torchvision.ops.roi_align), rounds=16 * x.magnitude, **options)

    def op_nonzero(self):
        self.emit("NonZero", [self.value(rank=1, exact=True)], np.nonzero, dtype="int64")

    def op_compress(self):
        x, mask = self.value(rank=1), self.value("b", rank=1)
        flat = self.emit("Reshape", [mask, self.constant(i64([-1]))], np.reshape)
        axis = self.pick([None, self.axis(x)])
        require(
            all(
                len(f) <= (a.size if axis is None else a.shape[axis])
                for f, a in zip(flat.arrays, x.arrays, strict=True)
            )
        )
        self.emit("Compress", [x, flat], lambda x, mask: np.compress(mask, x, axis), axis=axis)

    def op_topk(self):
        x = self.value("iuf", rank=1, exact=True)
        axis = self.axis(x)
        k = int(self.rng.integers(min(a.shape[axis] for a in x.arrays) + 1))
        require(k > 0)
        self.emit(
            "TopK", [x, self.sizes([k])], lambda x, _: np.sort(x, axis).take(range(k), axis), axis=axis, largest=0
        )
        self.nodes[-1].output.append(next(self.names))

    def op_unique(self):
        self.emit("Unique", [self.value(exact=True)], np.unique)

    def op_cumprod(self):
        x = self.value("f", rank=1, exact=True)
        axis = self.axis(x)
        self.emit("CumProd", [x, self.constant(i64(axis))], lambda x, _: np.cumprod(wide(x), axis), rounds=1)

    def op_scatter(self):
        x = self.value("iu", rank=1)
        size = min(len(a) for a in x.arrays)
        require(size > 0)
        indices = self.constant(self.rng.integers(-size, size, (3, 1)))
        updates = self.emit("GatherND", [x, indices], lambda x, i: x[i[:, 0]])

        def scatter(x, i, updates):
            np.add.at(x := x.copy(), i[:, 0], updates)
            return x

        self.emit("ScatterND", [x, indices, updates], scatter, reduction="add")

    def op_resize(self):
        x = self.value("iuf", rank=1)
        axis, times = self.axis(x), self.pick([2, 3])
        self.emit("Resize", [x, self.constant(np.float32([times]))], lambda x, _: x.repeat(times, axis), axes=[axis])
        self.nodes[-1].input.insert(1, "")

    def op_loop(self):
        x, count = self.value("if", exact=True), int(self.rng.integers(4))
        i, on, carried, again, after = (next(self.names) for _ in range(5))
        body = graph_of(
            [node("Identity", [on], [again]), node("Sub", [x.name, carried], [after])],
            {i: i64(0), on: np.array(True), carried: (x.dtype, (None,) * x.rank)},
            [again, after],
        )
        limit = self.input([], "int64", [i64(count)] * CALLS)
        self.emit(
            "Loop",
            [limit, x],
            lambda _, x: x if count == 0 else x - x if count % 2 else x - (x - x),
            dtype=x.dtype,
            body=body,
        )
        self.nodes[-1].input.insert(1, "")

    def op_if(self):
        x = self.value("if", rank=1)
        condition = self.pick([self.input([], "bool"), *(v for v in self.values if v.dtype == bool and v.rank == 0)])
        first, second = next(self.names), next(self.names)
        arms = {
            "then_branch": graph_of([node("Concat", [x.name, x.name], [first], axis=0)], outputs=[first]),
            "else_branch": graph_of([node("Neg", [x.name], [second])], outputs=[second]),
        }
        result = self.emit("If", [condition, x], lambda c, x: np.concatenate([x, x]) if c else -x, dtype=x.dtype)
        self.nodes[-1] = helper.make_node("If", [condition.name], [result.name], **arms)
