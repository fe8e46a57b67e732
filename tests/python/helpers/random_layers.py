"""More families of ops for the random graphs. ONNX's reference evaluator gives their values, in float64."""

import numpy as np
from onnx.reference import ReferenceEvaluator
from random_ops import CALLS, Generator, UnfitError, require, wide

from support import f32, graph_of, i64, model_of, node


class LayerGenerator(Generator):
    def refer(self, op, operands, *, gain=1.0, rounds=1.0, dtype=None, opset=23, **attributes):
        """The evaluator is slow, and has faults of its own with empty tensors and NaN, so these ops get neither."""
        require(all(0 < a.size <= 6000 and np.isfinite(a).all() for v in operands for a in v.arrays))
        names = [f"x{i}" for i in range(len(operands))]

        def function(*arrays):
            feeds = dict(zip(names, map(wide, arrays), strict=True))
            try:
                model = model_of([node(op, names, **attributes)], feeds, opset=opset)
                return ReferenceEvaluator(model).run(None, feeds)[0]
            except (OverflowError, RuntimeError, TypeError) as error:
                raise UnfitError from error

        return self.emit(op, operands, function, gain=gain, rounds=rounds, dtype=dtype, **attributes)

    def floats(self, rank, exact=False):
        """A value of just this rank, which is a new input if there is none."""
        if not any(v.rank == rank and v.dtype == np.float32 for v in self.values):
            self.values.append(self.input([self.pick("nm"), *(self.pick([2, 3, 4, 8]) for _ in range(rank - 1))], "f4"))
        return self.pick([v for v in self.values if (v.rank, v.dtype) == (rank, "f4") and not (exact and v.error)])

    def weights(self, *shapes):
        return [self.operand(shape, "float32") for shape in shapes]

    def op_activation(self):
        op = self.pick(["Atan", "Asinh", "Elu", "Selu", "Softsign", "Mish"])
        x = self.value("f")
        self.refer(op, [x], gain=2, rounds=4 * x.magnitude)

    def op_bits(self):
        x = self.value("iu")
        self.refer(self.pick(["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), [x, self.partner(x)])

    def op_norms_of_axes(self):
        x = self.value("f", rank=1)
        count = max(a.size for a in x.arrays)
        op = self.pick(["ReduceL1", "ReduceL2", "ReduceLogSumExp"])
        self.refer(op, [x, self.constant(i64([self.axis(x)]))], gain=count, rounds=count * x.magnitude)

    def op_normalization(self):
        x = self.floats(self.pick([3, 4]))
        op, operands = self.pick([("InstanceNormalization", [[x.fixed(1)]] * 2), ("RMSNormalization", [[x.fixed(-1)]])])
        self.refer(op, [x, *self.weights(*operands)], gain=16, rounds=16 * x.magnitude, epsilon=1.0)

    def op_blocks(self):
        x = self.floats(4)
        if self.chance(0.5):
            require(x.fixed(1) % 4 == 0)
            self.refer("DepthToSpace", [x], rounds=0, blocksize=2, mode=self.pick(["DCR", "CRD"]))
        else:
            require(x.fixed(2) % 2 == x.fixed(3) % 2 == 0)
            self.refer("SpaceToDepth", [x], rounds=0, blocksize=2)

    def op_one_hot(self):
        x = self.value(dtype="int64")
        require(all(np.all((a >= -5) & (a < 5)) for a in x.arrays))
        operands = [x, self.constant(i64(5)), self.constant(f32([-1, 2]))]
        self.refer("OneHot", operands, rounds=0, dtype="float32", axis=self.pick([0, -1]))

    def op_einsum(self):
        x = self.floats(3)
        equation, shape = self.pick([("bij,jk->bki", [x.fixed(2), 5]), ("...ij,i->...j", [x.fixed(1)])])
        gain = 2 * shape[0]
        self.refer("Einsum", [x, *self.weights(shape)], gain=gain, rounds=gain * x.magnitude, equation=equation)

    def op_transposed_conv(self):
        x, size = self.floats(self.pick([3, 4])), self.pick([2, 3])
        axes, gain = x.rank - 2, 2 * x.fixed(1) * size**2
        require(all(a.size < 400 for a in x.arrays))
        options = {"strides": [self.pick([1, 2])] * axes, "pads": [self.pick([0, 1])] * axes + [0] * axes}
        operands = [x, *self.weights([x.fixed(1), 3, *[size] * axes])]
        self.refer("ConvTranspose", operands, gain=gain, rounds=gain * x.magnitude, **options)

    def op_sample(self):
        x = self.floats(4)
        require(all(len(a) * a.shape[1] < 100 for a in x.arrays))
        grid = self.input([x.fixed(0), 2, 3, 2], "float32")
        mode = self.pick(["zeros", "border", "reflection"])
        self.refer("GridSample", [x, grid], rounds=64 * x.magnitude, padding_mode=mode, align_corners=self.pick([0, 1]))

    def op_recurrent(self):
        x, (op, gates) = self.floats(3, exact=True), self.pick([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        state = self.constant(self.random([1, 3 * gates, 3], "f4") / 16)
        operands = [x, *self.weights([1, 3 * gates, x.fixed(2)]), state]
        self.refer(op, operands, rounds=16 * x.fixed(2) * x.magnitude, hidden_size=3)

    def op_attention(self):
        q = self.floats(4, exact=True)
        require(q.magnitude <= 2)
        self.refer("Attention", [q, q, q], rounds=32 * q.fixed(3), is_causal=self.pick([0, 1]))

    def op_fourier(self):
        x = self.floats(2)
        gain = 2 * max(a.shape[1] for a in x.arrays)
        signal = self.emit("Unsqueeze", [x, self.constant(i64([2]))], lambda x, _: x[..., None])
        self.refer("DFT", [signal], gain=gain, rounds=gain * x.magnitude, onesided=self.pick([0, 1]))

    def op_quantize(self):
        x, scale = self.value(dtype="float32", exact=True), self.constant(f32(0.5))
        require(all(np.isfinite(a).all() for a in x.arrays))
        zero = self.constant(np.array(3, self.pick(["int8", "uint8"])))
        limits = np.iinfo(zero.dtype)
        narrow = self.emit(
            "QuantizeLinear",
            [x, scale, zero],
            lambda x, *_: np.clip(np.rint(x * 2) + 3, limits.min, limits.max),
            dtype=zero.dtype,
        )
        self.emit("DequantizeLinear", [narrow, scale, zero], lambda q, *_: (q - 3.0) / 2, dtype="float32")

    def op_noise(self):
        """Its range leaves the floor of a random number no choice."""
        x = self.value(dtype="float32")
        self.nodes.append(node("RandomUniformLike", [x.name], [noise := next(self.names)], low=3.25, high=3.75))
        self.emit("Floor", [x], lambda x: np.full(x.shape, 3))
        self.nodes[-1].input[0] = noise

    def op_sequence(self):
        x = self.value("if", rank=1)
        require(all(len(a) for a in x.arrays))
        self.nodes.append(node("SplitToSequence", [x.name], [rows := next(self.names)], keepdims=0))
        if self.chance(0.5):
            self.emit(
                "SequenceAt",
                [x, self.constant(i64(-1)) if self.chance(0.5) else self.input([], "int64", [i64(-1)] * CALLS)],
                lambda x, _: x[-1],
            )
        else:
            self.emit("ConcatFromSequence", [x], lambda x: np.moveaxis(x, 0, -1), axis=x.rank - 1, new_axis=1)
        self.nodes[-1].input[0] = rows

    def op_scan(self):
        x = self.value("if", rank=1, exact=True)
        require(all(len(a) for a in x.arrays))
        row, result = next(self.names), next(self.names)
        body = graph_of([node("Abs", [row], [result])], {row: (x.dtype, (None,) * (x.rank - 1))}, [result])
        self.emit("Scan", [x], lambda x: abs(x[::-1]), body=body, num_scan_inputs=1, scan_input_directions=[1])

    def op_fused(self):
        x = self.value(dtype="float32")
        self.emit("QuickGelu", [x], lambda x: x / (1 + np.exp(-2 * wide(x))), gain=2, rounds=2, alpha=2.0)
        self.nodes[-1].domain = "com.microsoft"
