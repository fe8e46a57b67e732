"""ONNX's own node tests, from the installed package, for every op that Treadle supports."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import treadle as td
from onnx.backend.test.loader import load_model_tests
from treadle import _compiler

import onnx
from onnx import TensorProto, numpy_helper
from support import session_of

SUPPORTED_OPS = set(_compiler.supported_ops())
UNSUPPORTED_TYPES = {TensorProto.STRING, TensorProto.COMPLEX64, TensorProto.COMPLEX128, *range(17, 64)}
# Inputs that decide ranks or axes have to be constants.
AXES_INPUT = {"CumProd": 1, "CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1}
# This case's own data counts the part of a window that hangs past the padding as padding. PyTorch, which the op's
# specification cites, and ONNX Runtime do not, so its expected result comes from ONNX Runtime.
OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_in_scope(case):
    graph = case.model.graph
    types = [value.type for value in [*graph.input, *graph.output]]
    return (
        # An expanded case is the same op again, written out as a function of others.
        "_expanded" not in case.name
        and all(node.op_type in SUPPORTED_OPS and not node.domain for node in nodes_of(graph))
        and all(t.HasField("tensor_type") and t.tensor_type.elem_type not in UNSUPPORTED_TYPES for t in types)
    )


def documented_refusal(case):
    if "training" in case.name and "zero_ratio" not in case.name:
        return "training mode is not supported"
    return "optional output" if "with_argmax" in case.name else None


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = [case for case in load_model_tests(kind="node") if is_in_scope(case)]


def run(case, inputs, target):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    feeds = {value.name: as_array(array) for value, array in zip(model.graph.input, inputs, strict=True)}
    for node in model.graph.node:
        position = 1 if node.op_type.startswith("Reduce") else AXES_INPUT.get(node.op_type, len(node.input))
        for name in set(node.input[position : position + 1]) & set(feeds):
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    return td.compile(model, target=target).run(feeds).values()


def test_the_suite_covers_every_op():
    """ONNX ships no case for MaxRoiPool, which test_vision.py covers."""
    assert {node.op_type for case in CASES for node in case.model.graph.node} == {
        op for op in SUPPORTED_OPS if "." not in op
    } - {"MaxRoiPool"}


def test_the_docs_list_every_op():
    page = (Path(__file__).parents[2] / "docs" / "onnx.md").read_text()
    listed = {
        prefix + op
        for prefix, heading in [("", "## Ops"), ("com.microsoft.", "`com.microsoft`:")]
        for op in re.findall(r"\w+", page.split(heading)[1].split(".")[0])
    }
    assert listed == SUPPORTED_OPS


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_node(case, target):
    for inputs, outputs in case.data_sets:
        if refusal := documented_refusal(case):
            with pytest.raises(td.Error, match=refusal):
                run(case, inputs, target)
            continue
        if case.name == OVERHANG_CASE:
            outputs = session_of(case.model).run(None, {"x": inputs[0]})
        for actual, expected in zip(run(case, inputs, target), map(as_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=case.rtol, atol=case.atol)
