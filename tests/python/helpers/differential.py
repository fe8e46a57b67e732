"""Random nodes of one op, run by Treadle and by ONNX Runtime."""

import contextlib
import zlib
from dataclasses import dataclass, field

import numpy as np
import onnxruntime
import treadle as td

import onnx
from support import model_of, node


class Draw:
    """A seeded source of sizes, options and arrays."""

    def __init__(self, op, seed):
        self.op = op
        self.rng = np.random.default_rng([zlib.crc32(op.encode()), seed])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def maybe(self, value, chance=0.5):
        return value if self.rng.random() < chance else None

    def flag(self):
        """An attribute that is left out, off or on."""
        return self.pick(None, 0, 1, 1)

    def shape(self, least_rank=1, most_rank=4):
        return self.ints(self.int(least_rank, most_rank), 1, 4)

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def broadcast(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick(size, size, 1) for size in shape[self.int(0, len(shape)) :]]

    def floats(self, *shape, dtype="f4"):
        return np.asarray(self.rng.standard_normal(shape)).astype(dtype)

    def integers(self, low, high, *shape, dtype="i8"):
        return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)

    def codes(self, dtype, *shape):
        return self.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)

    def weights(self, dtype, *shape):
        """Bytes of 7 bits. With larger ones, ONNX Runtime's sums of pairs saturate on a CPU that lacks VNNI."""
        return self.codes(dtype, *shape) // np.array(2, dtype)

    def scales(self, *shape):
        return np.asarray(self.rng.uniform(0.01, 0.05, shape), "f4")


@dataclass
class Case:
    """An input or an attribute that is None is left out. `fixed` has the positions of the inputs that are constants."""

    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: tuple = ("y",)
    opset: int = 20
    fixed: tuple = ()
    rounds: bool = False  # Whether an integer result is rounded from floats, and so may differ by 1.

    def feeds(self):
        return {f"x{i}": np.asarray(x) for i, x in enumerate(self.inputs) if x is not None and i not in self.fixed}

    def model(self, op, is_symbolic=False):
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        # ONNX Runtime's quantized ops need a name, if only an empty one, for each zero point.
        while names and not names[-1] and "microsoft.QLinear" not in op:
            names.pop()
        domain, _, name = op.rpartition(".")
        one = node(name, names, list(self.outputs), domain=domain)
        for key, value in self.attributes.items():
            if value is not None:
                kind = onnx.AttributeProto.INTS if isinstance(value, list) and not value else None
                one.attribute.append(onnx.helper.make_attribute(key, value, attr_type=kind))
        constants = {name: self.inputs[i] for i, name in enumerate(names) if name and i in self.fixed}
        specs = {
            name: (x.dtype, (None,) * x.ndim) if is_symbolic and name == "x0" else x for name, x in self.feeds().items()
        }
        model = model_of([one], specs, list(filter(None, self.outputs)), constants, self.opset)
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        return model

    def __str__(self):
        def show(x):
            return x if x is None else x.tolist() if x.size < 9 and x.dtype.kind == "i" else f"{x.dtype}{list(x.shape)}"

        attributes = {key: value for key, value in self.attributes.items() if value is not None}
        inputs = [show(x if x is None else np.asarray(x)) for x in self.inputs]
        return f"opset {self.opset}: {inputs} {attributes} -> {self.outputs}"


def by_onnx_runtime(model, feeds):
    """The results, or None if ONNX Runtime refuses the node."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=0
        )
        return session.run(None, feeds)
    except Exception as error:
        if not (type(error).__module__.startswith("onnxruntime") or isinstance(error, RuntimeError)):
            raise
        return None


def assert_agrees(case, actual, expected):
    has_halves = any(x.dtype == np.float16 for x in [*case.feeds().values(), *expected])
    for mine, theirs in zip(actual, expected, strict=True):
        mine = np.asarray(mine)
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape), str(case)
        tolerance = int(case.rounds)
        if theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)].astype("f8")).max(initial=0.1)
            tolerance = scale * (5e-3 if has_halves else 1e-4)
        np.testing.assert_allclose(mine.astype("f8"), theirs.astype("f8"), rtol=0, atol=tolerance, err_msg=str(case))


def check_case(op, case, *, compiles, is_symbolic=False):
    """Returns whether ONNX Runtime ran the case. Unless it `compiles`, Treadle interprets the imported graph."""
    model, feeds = case.model(op, is_symbolic), case.feeds()
    expected = by_onnx_runtime(model, feeds)
    if expected is None:
        return False
    actual = None
    if not compiles:
        # For some symbolic sizes, only `td.compile` makes the second version of the model that they need.
        with contextlib.suppress(*[td.Error] * is_symbolic):
            actual = td.from_onnx(model)._graph.interpret(list(feeds.values()))
    if actual is None:
        actual = td.compile(model, threads=1).run(feeds).values()
    assert_agrees(case, actual, expected)
    return True
