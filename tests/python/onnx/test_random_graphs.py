"""Optimised code, in the checking mode, against the unoptimised interpreter, NumPy, ONNX Runtime and PyTorch.

TREADLE_RANDOM_GRAPHS=first:end and TREADLE_RANDOM_FUNCTIONS=first:end run other seeds.
"""

import contextlib
import os

import numpy as np
import onnxruntime
import pytest
import torch
import treadle as td
from random_dataflow import DataflowGenerator
from random_ops import CALLS, UnfitError
from random_torch import random_function
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from support import interpret, model_of

SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_GRAPHS", "0:200").split(":")))
FUNCTION_SEEDS = range(*map(int, os.environ.get("TREADLE_RANDOM_FUNCTIONS", "0:40").split(":")))
FAULTS = onnxruntime.capi.onnxruntime_pybind11_state


@pytest.fixture(autouse=True)
def _checking_mode(monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")


def is_large(seed):
    return seed % 7 == 6


def random_graph(seed):
    """Returns a model, its feeds for each call, its outputs as `Value`s, and all its values."""
    g = DataflowGenerator(seed, is_large(seed))
    ops = g.ops(is_narrow=seed % 2 == 1)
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
    # Its float32 DFT of thousands of points is further from NumPy's than the tolerance.
    if any(n.op_type == "DFT" for n in model.graph.node) and any(
        max(v.arrays[call].shape, default=0) > 1024 for v in values
    ):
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
@pytest.mark.sample(0.12)
def test_random_graph(seed, target):
    model, calls, outputs, values = random_graph(seed)
    compiled = td.compile(model, target=target)
    for call, feeds in enumerate(calls):
        results, theirs = compiled.run(feeds), by_onnx_runtime(model, feeds, values, call)
        # The interpreter is too slow for a large graph, which is compared with NumPy directly.
        plain = [output.arrays[call] for output in outputs] if is_large(seed) else interpret(model, feeds)
        for output, interpreted in zip(outputs, plain, strict=True):
            label = f"{output.name} in call {call}"
            assert_within(interpreted, output.arrays[call], output.error, f"interpreted {label}")
            assert_within(results[output.name], interpreted, output.error, f"compiled {label}")
            if theirs:
                assert_within(results[output.name], theirs[output.name], 2 * output.error, f"ONNX Runtime's {label}")


def test_onnx_runtime_judges_many_of_the_graphs():
    graphs = [random_graph(seed) for seed in range(60)]
    assert sum(bool(by_onnx_runtime(model, calls[0], values, 0)) for model, calls, _, values in graphs) >= 15


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize("seed", FUNCTION_SEEDS)
@pytest.mark.sample(0.25)
def test_random_function(seed):
    """Every dimension is `Dim.AUTO`. A call may be refused only if it breaks what PyTorch assumed in its trace."""
    function, calls = random_function(seed)
    shapes = [dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) for x in calls[0]]
    try:
        exported = torch.export.export(Function(function), tuple(calls[0]), dynamic_shapes=shapes)
    except GuardOnDataDependentSymNode:
        with pytest.raises(td.Error):
            td.from_torch(function, calls[0], dynamic_shapes=shapes)
        return
    model = td.compile(td.from_torch(function, calls[0], dynamic_shapes=shapes))
    for call in calls:
        if holds_what_was_assumed(exported, call):
            torch.testing.assert_close(model(*call), function(*call), rtol=0, atol=0)
            continue
        with contextlib.suppress(td.Error):
            torch.testing.assert_close(model(*call), function(*call), rtol=0, atol=0)


def holds_what_was_assumed(exported, call):
    """By PyTorch's own record of the trace: the sizes of the inputs, their ranges, and the guards."""
    traced = [n.meta["val"] for n in exported.graph.find_nodes(op="placeholder")][-len(call) :]
    environment = traced[0].fake_mode.shape_env
    return environment.evaluate_guards_for_args(traced, call, ignore_static=False)
