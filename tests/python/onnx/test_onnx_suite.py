"""ONNX's own node tests, from the installed package, through `treadle.onnx_backend`."""

import os
import re
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import treadle as td
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from treadle import _compiler, onnx_backend
from treadle._ort.values import ELEMENT_TYPES, tensor_type

from onnx import TensorProto, numpy_helper
from support import session_of

ROOT = Path(__file__).parents[3]
TARGET = os.environ.get("TREADLE_NODE_TARGET", "native")
SUPPORTED_OPS = set(_compiler.supported_ops())
# This case's own data counts the part of a window that hangs past the padding as padding. PyTorch, which the op's
# specification cites, and ONNX Runtime do not, so its expected result comes from ONNX Runtime.
OVERHANG_CASE = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# Outside the refused kinds, only these are refused.
REFUSED = {
    "test_dequantizepacked_iq4_nl_float16": "format",
    "test_dequantizepacked_mxfp4": "format",
    "test_dequantizepacked_empty": "format",
}

# The expected values of these hold the rounding errors of NumPy's float32 or float16, by more than the tolerance. They
# do not count as passed, and are compared with the same model in float64 instead.
ROUGH = {"test_dft_inverse", "test_dft_inverse_opset19", "test_attention_4d_causal_fp16_expanded"}

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = load_model_tests(kind="node")


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


def is_of_a_refused_kind(case):
    graph = case.model.graph
    return any(
        value.type.tensor_type.elem_type == TensorProto.STRING for value in [*graph.input, *graph.output]
    ) or any(
        node.domain in ("ai.onnx.ml", "ai.onnx.preview.training") or node.op_type in ("ImageDecoder", "TfIdfVectorizer")
        for node in graph.node
    )


def is_random(case):
    return bool(re.match("test_(bernoulli|training_dropout(?!_zero_ratio))", case.name))


def as_value(value):
    if value is None or isinstance(value, list):
        return value and [as_value(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def check(actual, expected, case):
    """With the tolerances of ONNX's own runner."""
    if expected is None or isinstance(expected, list):
        assert type(actual) is type(expected)
        for mine, theirs in zip(actual or [], expected or [], strict=True):
            check(mine, theirs, case)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if is_random(case):
        return
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=rtol, atol=case.atol)


def exact_results(case, feeds):
    (plain,) = (other for other in CASES if other.name == case.name.removesuffix("_expanded"))
    results = ReferenceEvaluator(plain.model).run(
        None, {name: x.astype("f8") if x.dtype.kind == "f" else x for name, x in feeds.items()}
    )
    return [result.astype(next(iter(feeds.values())).dtype) for result in results]


def run(case, call, is_ours=True):
    names = [value.name for value in case.model.graph.input]
    for inputs, outputs in case.data_sets:
        feeds = dict(zip(names, map(as_value, inputs), strict=True))
        if case.name == OVERHANG_CASE:
            outputs = session_of(case.model).run(None, feeds)
        if case.name in ROUGH and is_ours:
            outputs = exact_results(case, feeds)
        for actual, expected in zip(call(feeds), outputs, strict=True):
            check(actual, as_value(expected), case)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sample(0.2)
def test_node(case):
    if is_of_a_refused_kind(case) or case.name in REFUSED:
        with pytest.raises(td.Error, match=REFUSED.get(case.name, "string|training|image decoding|machine learning")):
            onnx_backend.prepare(case.model, target=TARGET)
    else:
        run(case, onnx_backend.prepare(case.model, target=TARGET).run)


def passes_in_onnx_runtime(case):
    try:
        session = session_of(case.model)
        run(case, lambda feeds: session.run(None, feeds), is_ours=False)
    except Exception:
        return False
    return True


@pytest.mark.slow
def test_the_share_that_passes():
    """`test_node` holds each case that is not refused to its result."""
    counted = [case for case in CASES if not is_of_a_refused_kind(case) and not is_random(case)]
    ours = sum(case.name not in {*REFUSED, *ROUGH, OVERHANG_CASE} for case in counted)
    theirs = sum(passes_in_onnx_runtime(case) for case in CASES if not is_random(case))
    print(f"Of {len(CASES)} cases, {len(counted)} count. Treadle passes {ours}, and ONNX Runtime {theirs}.")
    assert ours >= 0.99 * len(counted)
    assert ours > theirs


def test_the_docs_have_the_table_of_ops():
    """tools/op_table.py writes it."""
    tool = runpy.run_path(str(ROOT / "tools" / "op_table.py"))
    assert tool["PAGE"].read_text() == tool["page"](CASES)


def test_every_op_of_the_default_domain_is_supported_or_refused_by_name():
    import onnx.defs

    ops = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    refused = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"}
    assert ops - SUPPORTED_OPS == refused


def test_each_dtype_is_spelled_as_in_the_standard():
    import onnx.defs

    assert {tensor_type(dtype) for dtype in ELEMENT_TYPES} <= set(onnx.defs.get_schema("Cast").inputs[0].types)
