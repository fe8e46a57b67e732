"""Optimised code against the unoptimised interpreter, NumPy and ONNX Runtime.

TREADLE_RANDOM_GRAPHS=first:end runs other seeds.
"""

import os

import numpy as np
import onnxruntime
import pytest
import treadle as td
from random_layers import LayerGenerator
from random_ops import CALLS, UnfitError

from support import interpret, model_of

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_GRAPHS", "0:200").split(":")))
FAULTS = onnxruntime.capi.onnxruntime_pybind11_state


def random_graph(seed):
    """Returns a model, its feeds for each call, its outputs as `Value`s, and all its values."""
    g = LayerGenerator(seed)
    ops = [getattr(g, name) for name in dir(g) if name.startswith("op_")]
    count = g.pick([4, 8, 12, 20])
    while len(g.nodes) < count:
        try:
            g.pick(ops if len(g.values) >= 2 else [g.op_input])()
        except UnfitError:
            continue
    read = {name for n in g.nodes for name in n.input}
    outputs = [v for v in g.values if v.name not in read or g.chance(0.1)]
    feeds = [{name: arrays[call] for name, arrays in g.feeds.items()} for call in range(CALLS)]
    model = model_of(g.nodes, g.inputs, [v.name for v in outputs], g.constants, opset=23)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model, feeds, outputs, g.values


def assert_within(actual, expected, error, label):
    if error:
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error, err_msg=label, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label, strict=True)


def by_onnx_runtime(model, feeds, values, call):
    """None where it is no oracle: it lacks some dtypes and pads, drops NaN, and mishandles empty tensors."""
    if not all(a.size and np.isfinite(a).all() for a in [*feeds.values(), *(v.arrays[call] for v in values)]):
        return None
    # Nor does it round a quotient to float16 before the next op.
    halves = {v.name for v in values if v.dtype == np.float16}
    if any(n.op_type == "Div" and n.output[0] in halves for n in model.graph.node):
        return None
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except (FAULTS.NotImplemented, FAULTS.InvalidGraph, FAULTS.Fail):
        return None
    try:
        return dict(zip((output.name for output in model.graph.output), session.run(None, feeds), strict=True))
    except FAULTS.InvalidArgument as error:
        if "Pad reflect" not in str(error):
            raise
        return None


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed, target):
    model, calls, outputs, values = random_graph(seed)
    compiled = td.compile(model, target=target)
    for call, feeds in enumerate(calls):
        results, theirs = compiled.run(feeds), by_onnx_runtime(model, feeds, values, call)
        for output, interpreted in zip(outputs, interpret(model, feeds), strict=True):
            label = f"{output.name} in call {call}"
            assert_within(interpreted, output.arrays[call], output.error, f"interpreted {label}")
            assert_within(results[output.name], interpreted, output.error, f"compiled {label}")
            if theirs:
                assert_within(results[output.name], theirs[output.name], 2 * output.error, f"ONNX Runtime's {label}")


def test_onnx_runtime_judges_many_of_the_graphs():
    graphs = [random_graph(seed) for seed in range(60)]
    assert sum(bool(by_onnx_runtime(model, calls[0], values, 0)) for model, calls, _, values in graphs) >= 15
