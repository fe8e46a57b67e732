"""Small ONNX models, and the oracles to hold them to."""

import contextlib
import resource

import numpy as np
import treadle as td

import onnx
from onnx import helper, numpy_helper

# The GPU kit runs the tests that can do without it.
with contextlib.suppress(ModuleNotFoundError):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    onnxruntime.set_default_logger_severity(3)


def node(op, inputs, outputs="y", **attributes):
    """Names are given as a list, or as one string with spaces between them."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attributes)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def graph_of(nodes, inputs=None, outputs="y", constants=None):
    """`inputs` maps names to arrays, to float32 shapes, or to a dtype and a shape."""

    def describe(name, spec):
        if isinstance(spec, np.ndarray | np.generic):
            spec = (spec.dtype, spec.shape)
        dtype, shape = spec if len(spec) == 2 and isinstance(spec[1], tuple) else ("float32", spec)
        return helper.make_tensor_value_info(name, onnx_type(dtype), shape)

    return helper.make_graph(
        nodes,
        "test",
        [describe(name, spec) for name, spec in (inputs or {}).items()],
        [onnx.ValueInfoProto(name=name) for name in (outputs.split() if isinstance(outputs, str) else outputs)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()],
    )


def model_of(nodes, inputs=None, outputs="y", constants=None, opset=20):
    graph = graph_of(nodes, inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def normal(*shape, dtype="float32"):
    return np.asarray(np.random.default_rng([len(shape), *shape]).standard_normal(shape)).astype(dtype)


def session_of(source):
    import onnxruntime

    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])


def interpret(model, feeds):
    """The unoptimised graph, in the interpreter."""
    return td.from_onnx(model)._graph.interpret([feeds[value.name] for value in model.graph.input])


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    """Within `tolerance` of the largest expected magnitude."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def compiled(function, *specs, **options):
    """`function` of inputs that are each given as a dtype and a shape."""
    inputs = [td.input(f"x{i}", shape, dtype) for i, (dtype, shape) in enumerate(specs)]
    return td.compile(td.Graph(inputs, function(*inputs)), **options)


def assert_all_equal(actual, expected):
    for mine, theirs in zip(actual, expected, strict=True):
        assert_equal(mine, np.asarray(theirs))


def op_results(op, operands, target, opset=20, fixed=(), **attributes):
    """One op's result with fixed shapes, with symbolic ones, and folded from constants.

    The operands at the positions `fixed` are constants every time, and vectors of integers keep their lengths.
    """
    named = {f"x{i}": np.asarray(operand) for i, operand in enumerate(operands)}
    constants = {f"x{i}": named[f"x{i}"] for i in fixed}
    feeds = {name: array for name, array in named.items() if name not in constants}
    symbolic = {
        name: array if array.ndim == 1 and array.dtype.kind == "i" else (array.dtype, (None,) * array.ndim)
        for name, array in feeds.items()
    }
    nodes = [node(op, list(named), **attributes)]
    return [
        td.compile(model_of(nodes, feeds, constants=constants, opset=opset), target=target)(**feeds),
        td.compile(model_of(nodes, symbolic, constants=constants, opset=opset), target=target)(**feeds),
        td.compile(model_of(nodes, constants=named, opset=opset), target=target)(),
    ]


def check_op(op, operands, expected, target, tolerance=0, **options):
    for result in op_results(op, operands, target, **options):
        if tolerance:
            assert_close(result, np.asarray(expected), tolerance)
        else:
            assert_equal(result, np.asarray(expected))


def kernels_run(model, feeds):
    return [row.kernel for row in model.profile(feeds, runs=1)]


def uses(name, model, feeds):
    """Whether the name of a kernel that runs has this in it."""
    return any(name in kernel for kernel in kernels_run(model, feeds))


def saved_size(model, path):
    model.save(path)
    return path.stat().st_size


def norm_error(actual, expected, axis=None):
    """The greatest, if there is one for each slice along `axis`."""
    actual, expected = np.asarray(actual, "f8"), np.asarray(expected, "f8")
    assert actual.shape == expected.shape
    return np.max(np.linalg.norm(actual - expected, axis=axis) / np.linalg.norm(expected, axis=axis))


def is_cpu(target):
    return target not in ("cuda", "opencl")


def tokens(batch, length, vocabulary=30522):
    """Every row but the first is padded."""
    rng = np.random.default_rng([batch, length])
    mask = (np.arange(length) < np.r_[length, rng.integers(1, length + 1, batch - 1)][:, None]).astype("i8")
    ids = rng.integers(2, vocabulary, (batch, length)) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": rng.integers(0, 2, (batch, length))}


def resident_megabytes():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize() / 1e6
