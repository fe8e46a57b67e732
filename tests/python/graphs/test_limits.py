"""Input that asks for too much."""

import os
import pickle
import subprocess
import sys

import deployed
import numpy as np
import pytest
import treadle as td

import onnx
from onnx import helper, numpy_helper
from support import assert_close, assert_equal, compiled, f32, graph_of, i64, model_of, node, normal

X = {"x": (2,)}


def field(number, payload):
    """Of a protocol buffer, for what the onnx package is too slow or too careful to write."""
    size, prefix = len(payload), bytes([number * 8 + 2])
    while size >= 128:
        size, prefix = size >> 7, prefix + bytes([size & 127 | 128])
    return prefix + bytes([size]) + payload


def with_graph(graph):
    return model_of([]).SerializeToString() + field(7, graph)


def nested_graphs(depth):
    graph = b""
    for _ in range(depth):
        graph = field(1, field(5, field(6, graph)))
    return with_graph(graph)


def functions(depth, calls):
    """Each calls the next so many times."""
    model = model_of([node("f0", "x", domain="own")], X)
    for i in range(depth):
        op, domain = (f"f{i + 1}", "own") if i + 1 < depth else ("Neg", "")
        nodes = [node(op, f"v{j}", f"v{j + 1}", domain=domain) for j in range(calls)]
        model.functions.append(helper.make_function("own", f"f{i}", ["v0"], [f"v{calls}"], nodes, model.opset_import))
    return model


def nested_loops(depth):
    """What each carries grows, so its body is imported more than once."""
    nodes = [node("Concat", "x0 x0", "y0", axis=0)]
    for i in range(depth):
        reset = node("Constant", [], f"x{i - 1}s", value=numpy_helper.from_array(f32([1])))
        body = graph_of([reset, *nodes], {f"i{i}": ("i8", ()), f"c{i}": ("?", ()), f"x{i}": (None,)}, f"c{i} y{i}")
        nodes = [
            node("Loop", ["n", "", f"x{i}s"], f"z{i}", body=body),
            node("Concat", f"z{i} x{i + 1}", f"y{i + 1}", axis=0),
        ]
    return model_of(nodes, {"n": ("i8", ()), f"x{depth}": (1,), f"x{depth - 1}s": (1,)}, f"y{depth}")


def huge_sparse_initializer():
    model = model_of([node("Neg", "w")])
    parts = numpy_helper.from_array(f32([1]), "w"), numpy_helper.from_array(i64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [1 << 20, 1 << 20]))
    return model


def doublings(count):
    nodes = [node("Concat", f"v{i} v{i}", f"v{i + 1}", axis=0) for i in range(count)]
    return model_of(nodes, outputs=f"v{count}", constants={"v0": normal(100)})


PAST_A_LIMIT = {
    "subgraphs": (lambda: nested_graphs(5000), "nested more than 32 deep"),
    "calls": (lambda: functions(40, 1), "nested more than 32 deep"),
    "expansion": (lambda: functions(30, 2), "more than 200000 nodes"),
    "loops": (lambda: nested_loops(25), "nested too deeply"),
    "nodes": (lambda: with_graph(field(1, b"") * 20_000_000), "more than 200000 nodes"),
    "tensors": (lambda: with_graph(field(5, b"") * 20_000_000), "more than 1000000 attributes, tensors"),
    "operands": (lambda: with_graph(field(1, field(1, b"") * 20_000_000)), "more than 4096 inputs"),
    "input rank": (lambda: model_of([node("Neg", "x")], {"x": (1,) * 33}), "more than 32 dimensions"),
    "result rank": (
        lambda: model_of([node("Reshape", "x s")], {"x": (1,)}, constants={"s": i64([1] * 33)}),
        "33 dimensions, but the limit is 32",
    ),
    "size": (lambda: model_of([node("ConstantOfShape", "s")], constants={"s": i64([1 << 30] * 2)}), "too large"),
    "allocation": (lambda: model_of([node("ConstantOfShape", "s")], constants={"s": i64([1 << 40])}), "out of memory"),
    "sparse": (huge_sparse_initializer, "more than 4294967296 bytes"),
    "folding": (lambda: doublings(38), "out of memory"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_model_past_a_limit_is_refused_within_2_gb(name, tmp_path):
    make, message = PAST_A_LIMIT[name]
    model = make()
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    command = ["prlimit", f"--as={2 << 30}", "--cpu=60", os.path.join(sys.prefix, "bin", "treadle"), "run", "m.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=deployed.plain_environment())
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr[-500:]


def test_models_at_the_limits_work():
    x = normal(*(1,) * 30, 2, 3)
    assert_equal(td.compile(model_of([node("Transpose", "x")], {"x": x}))(x), x.T)
    assert_equal(td.compile(functions(31, 1))([1, 2]), f32([-1, -2]))
    assert_equal(td.compile(model_of([node("Sum", ["x"] * 4096)], X))([1, 2]), f32([4096, 8192]))
    assert_equal(td.compile(model_of([node("Concat", ["x"] * 1100, axis=0)], X))([1, 2]), f32([1, 2] * 1100))


def repeated(step, count):
    x = td.input("x", (3,), "int64")

    def element(i):
        value = x[i]
        for _ in range(count):
            value = step(value, x[i])
        return value

    return td.compile(td.Graph([x], [td.compute((3,), element)]))


def test_expressions():
    assert_equal(repeated(lambda value, x: (value ^ x) + 1, 450)([0, 0, 0]), i64([450] * 3))
    with pytest.raises(td.Error, match="nested more than 1000 deep"):
        repeated(lambda value, x: value ^ x, 100_000)
    # As a tree, this has 2^100 leaves.
    assert_equal(repeated(lambda value, x: value * value, 100)([0, 1, -1]), i64([0, 1, 1]))


@pytest.mark.parametrize("keeps_it", [True, False], ids=["output", "temporary"])
def test_memory_limit(keeps_it, tmp_path):
    def function(x):
        table = x[:, None] * x
        return table if keeps_it else td.sort(table.reshape(-1))[:1]

    first = compiled(function, ("float32", ("n",)), memory_limit=1_000_000)
    first.save(tmp_path / "model.tdl")
    for model in (first, pickle.loads(pickle.dumps(first)), td.load(tmp_path / "model.tdl", memory_limit=1_000_000)):
        with pytest.raises(
            td.Error, match=r"out of memory: the call needs at least \d+ bytes, but its limit is 1000000"
        ):
            model(np.ones(600, "f4"))
        for _ in range(50):
            assert model(np.ones(100, "f4")).min() == 1
        with pytest.raises(td.Error, match='input "x0": out of memory'):
            model(np.broadcast_to(f32(1), 10**12))
    assert td.load(tmp_path / "model.tdl")(np.ones(600, "f4")).min() == 1


@pytest.mark.parametrize("limit", [0, -1, 1.5, "1GB"])
def test_a_bad_memory_limit(limit):
    with pytest.raises(td.Error, match="memory_limit must be"):
        compiled(td.exp, ("float32", (1,)), memory_limit=limit)


@pytest.mark.parametrize("op", ["Tanh", "Neg"])
def test_a_long_chain_of_elementwise_nodes(op):
    nodes = [node(op, f"v{i}", f"v{i + 1}") for i in range(4000)]
    expected = x = f32([0.5, -2, 0])
    for _ in nodes:
        expected = np.tanh(expected) if op == "Tanh" else -expected
    assert_close(td.compile(model_of(nodes, {"v0": ("n",)}, "v4000"))(x), expected, 1e-3)


def test_a_sum_of_many_inputs():
    inputs = {f"x{i}": ("n",) for i in range(2000)}
    assert td.compile(model_of([node("Sum", list(inputs))], inputs))(*np.ones((2000, 1), "f4")) == 2000
