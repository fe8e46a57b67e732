"""Ops for the random graphs that make tensors share memory, loops and symbols.

Drawn one at a time, operands seldom fit a concatenation, a selection or an update. So each op here makes operands that
fit, from a value that is already there, which that value's other readers then share.
"""

import numpy as np
from random_layers import LayerGenerator
from random_ops import CALLS, Value, require

from support import graph_of, i64, node

# The ends that exporters and people write for "to the end". Those within the limit on sizes stay in the shapes.
FAR = [2**63 - 1, 2**63 - 1, 2**47, 2**47 - 1, 2**46, 2**31 - 1]

# What `DataflowGenerator.ops` keeps of the other generators' ops, when it is asked for a narrow choice.
NEIGHBOURS = "arithmetic piecewise cast transpose reshape reduce matmul conv pool softmax layer_norm cumsum pad topk if"


class DataflowGenerator(LayerGenerator):
    def ops(self, is_narrow):
        names = [name for name in dir(self) if name.startswith("op_")]
        if is_narrow:
            own = [name for name in names if name in vars(DataflowGenerator)]
            names = own * 2 + [f"op_{name}" for name in NEIGHBOURS.split()]
        return [getattr(self, name) for name in names]

    def integers(self, numbers):
        return self.constant(i64(numbers))

    def shared(self, kinds="biuf", rank=1, exact=False):
        """Often a value that something has read already."""
        x = self.value(kinds, rank, exact)
        read = {name for n in self.nodes for name in n.input}
        others = [v for v in self.values if v.name in read and v.rank >= rank and v.dtype == x.dtype and not v.error]
        return self.pick(others) if others and self.chance(0.4) else x

    def view(self, x, axis):
        far = self.pick(FAR)
        bounds = [(-1, -far, -1), (-1, -far, -1), (-2, -far, -2), (0, far, 2), (1, far, 3), (1, far, 1), (-far, -1, 1)]
        return self.slice(x, axis, *self.pick(bounds), self.integers)

    def computed(self, x):
        """A result of the same shape, which a kernel writes."""
        if x.dtype == bool:
            return self.emit("Not", [x], np.logical_not)
        return self.emit("Add", [x, self.constant(self.random([], x.dtype))], np.add)

    def op_view(self):
        x = self.shared()
        self.view(self.computed(x) if self.chance(0.4) else x, self.axis(x))

    def op_image(self):
        """A convolution's result has its channels innermost, and so has what follows it."""
        side = self.pick([40, 66, 130] if self.is_large else [4, 7, 9])
        shape = [self.pick([1, 1, 2]), self.pick([3, 16, 32]), self.pick([side, "n"]), side]
        self.values.append(self.input(shape, "float32"))
        self.op_conv()

    def part_for(self, x, axis):
        """A value that can be concatenated with `x`."""

        def others(value):
            return [np.delete(a.shape, axis).tolist() for a in value.arrays]

        kind = self.pick(["computed", "computed", "view", "reduced", "new", "known", "known"])
        if kind == "computed":
            return self.computed(x)
        if kind == "view":
            return self.view(x, axis)
        if kind == "reduced" and x.dtype != bool:
            return self.reduce(x, (axis,), keep=True)
        if kind == "new" and all(shape == others(x)[0] for shape in others(x)):
            return self.operand(np.insert(i64(others(x)[0]), axis, self.pick([1, 2, 16])).tolist(), x.dtype)
        return self.pick([v for v in self.values if (v.dtype, v.rank) == (x.dtype, x.rank) and others(v) == others(x)])

    def op_join(self):
        x = self.shared()
        axis = self.pick([0, min(1, x.rank - 1), self.axis(x) % x.rank])
        parts = [x, *(self.part_for(x, axis) for _ in range(self.pick([1, 1, 2, 3])))]
        parts = [parts[i] for i in self.rng.permutation(len(parts))]
        if self.chance(0.05):
            parts = [self.pick(parts) for _ in range(self.pick([20, 35, 70]))]
        whole = self.emit("Concat", parts, lambda *xs: np.concatenate(xs, axis), axis=axis)
        if self.chance(0.3) and whole.dtype != bool:
            self.emit("Concat", [x, self.reduce(whole, (axis,), True)], lambda *xs: np.concatenate(xs, axis), axis=axis)

    op_more_joins = op_join

    def op_select(self):
        """Keeps the slices of a value that pass a test of their own elements."""
        x = self.shared("iuf", exact=True)
        axis = self.pick([0, self.axis(x) % x.rank])
        line = x
        for other in reversed([other for other in range(x.rank) if other != axis]):
            require(all(a.shape[other] for a in line.arrays))
            line = self.emit("Gather", [line, self.integers(0)], lambda x, _, at=other: x.take(0, at), axis=other)
        threshold = self.constant(np.array(self.pick([0, 0, 1, 100, *[-100] * (x.dtype.kind != "u")]), x.dtype))
        mask = self.emit("GreaterOrEqual", [line, threshold], np.greater_equal, dtype="bool")
        if self.chance(0.5):
            self.emit("Compress", [x, mask], lambda x, mask: np.compress(mask, x, axis), axis=axis)
            return
        found = self.emit("NonZero", [mask], np.nonzero, dtype="int64")
        positions = self.emit("Squeeze", [found, self.integers([0])], lambda x, _: x[0])
        self.emit("Gather", [x, positions], lambda x, i: np.take(x, i, axis), axis=axis)

    def op_update(self):
        """Scatters rows of a value into it, once or several times over."""
        x = first = self.computed(self.shared("iuf"))
        size = min(len(a) for a in x.arrays)
        require(size > 0)
        for _ in range(self.pick([1, 2, 3])):
            to, source = (self.constant(self.rng.permutation(size)[:2, None]) for _ in range(2))
            rows = self.emit("GatherND", [self.pick([x, x, first]), source], lambda x, i: x[i[:, 0]])

            def scatter(x, i, rows):
                (x := x.copy())[i[:, 0]] = rows
                return x

            x = self.emit("ScatterND", [x, to, self.computed(rows)], scatter)

    def op_carry(self):
        """A loop whose two carried values are updated, appended to, swapped or left alone, and read before or after."""
        x = self.shared("if", exact=True)
        require(all(len(a) for a in x.arrays) and x.dtype != np.float16)
        body = LoopBody(self, x)
        carried = [Value(next(self.names), x.arrays) for _ in range(2)]
        after = [body.step(carried[i].name, carried[1 - i].name) for i in range(2)]
        seen = body.first_row(self.pick([*(v.name for v in carried), *after]))
        inputs = {body.iteration: i64(0), body.on: np.array(True)} | {
            v.name: (x.dtype, (None,) * x.rank) for v in carried
        }
        graph = graph_of(body.nodes, inputs, [body.on, *after, seen])
        limit = self.input([], "int64", [i64(self.pick([1, 2, 3, 9])) for _ in range(CALLS)])

        def results(limit, x):
            state, stack = [x, x], []
            for iteration in range(limit):
                values = body.evaluate(x, iteration, dict(zip((v.name for v in carried), state, strict=True)))
                state = [values[name] for name in after]
                stack.append(values[seen])
            return *state, np.stack(stack)

        count = len(self.nodes), len(self.values)
        try:
            outputs = [self.emit("Loop", [limit, x], lambda *a, i=i: results(*a)[i], dtype=x.dtype) for i in range(3)]
        finally:
            del self.nodes[count[0] :], self.values[count[1] :]
        self.values += outputs
        self.nodes.append(node("Loop", [limit.name, "", x.name, x.name], [v.name for v in outputs], body=graph))


class LoopBody:
    """The nodes of a loop's body, each with a NumPy function. All its values have the rows of `x`."""

    def __init__(self, generator, x):
        self.g, self.x = generator, x.name
        self.iteration, self.on = next(generator.names), next(generator.names)
        self.nodes, self.functions = [], []
        self.rows = generator.integers(min(len(a) for a in x.arrays)).name

    def add(self, op, inputs, function, **attributes):
        self.nodes.append(node(op, inputs, [name := next(self.g.names)], **attributes))
        self.functions.append(function)
        return name

    def evaluate(self, x, iteration, carried):
        values = self.g.constants | carried | {self.x: x, self.iteration: i64(iteration)}
        for n, function in zip(self.nodes, self.functions, strict=True):
            values[n.output[0]] = function(*(values[name] for name in n.input))
        return values

    def first_row(self, name):
        return self.add("Gather", [name, self.g.integers([0]).name], lambda x, i: x[i])

    def step(self, own, other):
        """The name of the next value of `own`."""

        def scatter(x, i, row):
            (x := x.copy())[i[:, 0]] = row
            return x

        if self.g.chance(0.15):
            return self.add("Identity", [self.g.pick([own, own, other])], np.array)
        for _ in range(self.g.pick([1, 1, 2])):
            row = self.add("Sub", [self.first_row(self.x), self.first_row(self.g.pick([own, other]))], np.subtract)
            row = self.add("Neg", [row], np.negative)
            if self.g.chance(0.5):
                parts = [own, row] if self.g.chance(0.8) else [row, own]
                own = self.add("Concat", parts, lambda *xs: np.concatenate(xs), axis=0)
                continue
            position = self.add("Mod", [self.iteration, self.rows], np.mod)
            position = self.add("Reshape", [position, self.g.integers([1, 1]).name], np.reshape)
            own = self.add("ScatterND", [own, position, row], scatter)
        return own
