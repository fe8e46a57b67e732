"""Each message in docs/troubleshooting.md is one that Treadle gives, for the mistake that the page describes."""

import platform
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import treadle as td
from deployed import ROOT
from treadle._torch.reports import forget_warnings

import onnx

PAGE = (ROOT / "docs" / "troubleshooting.md").read_text()
QUOTED = [line for block in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL) for line in block.splitlines()]
RELU = "(float[batch, 3] x) => (float[batch, 3] y) { y = Relu(x) }"


def onnx_file(graph=RELU, opset=20, **options):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "example": 1]> g {graph}')
    for tensor in model.graph.initializer:  # Only raw data goes to an external file.
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, "model.onnx", **options)
    return "model.onnx"


def compile_an_lfs_pointer():
    Path("model.onnx").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")
    td.compile("model.onnx")


def compile_without_the_weights():
    graph = "(float[1] x) => (float[1] y) <float[1] w = {2}> { y = Add(x, w) }"
    path = onnx_file(graph, save_as_external_data=True, location="model.onnx.data", size_threshold=0)
    Path("model.onnx.data").unlink()
    td.compile(path)


def load_half_a_file():
    td.compile(onnx_file()).save(path := Path("model.tdl"))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    td.load(path)


def load_for_another_cpu():
    td.compile(onnx_file(), target="aarch64-linux" if platform.machine() == "x86_64" else "x86-64-v3").save("model.tdl")
    td.load("model.tdl")


def compile_function(function, **options):
    x = td.input("x", ("n",))
    return td.compile(td.Graph([x], [function(x)]), **options)


def compile_kernel(element, **options):
    return compile_function(lambda x: td.compute((4,), lambda i: element(x[i]), name="y"), **options)


def call_back_end(function, *, gradients):
    torch.compiler.reset()
    forget_warnings()
    with torch.set_grad_enabled(gradients):
        torch.compile(function, backend="treadle")(torch.ones(2))


# In the order of the page.
MISTAKES = [
    compile_an_lfs_pointer,
    compile_without_the_weights,
    lambda: td.compile(onnx_file("(float[n] x) => (float[n] y) { [warp] y = example.Warp(x) }")),
    lambda: td.compile(onnx_file("(float[n] x) => (float[n] y) { [drop] y = Dropout(x) }", opset=6)),
    lambda: td.compile(onnx_file("(float[n, 3] x, float[4, 4] w) => (float[n, 4] y) { [dense] y = MatMul(x, w) }")),
    lambda: td.compile(onnx_file(), dims={"N": 1}),
    lambda: td.compile(onnx_file(), target="avx2"),
    lambda: td.compile(onnx_file())(np.ones((1, 3))),
    lambda: td.compile(onnx_file()).run({"input": np.ones((1, 3), "float32")}),
    lambda: td.compile(onnx_file())(np.ones(3, "float32")),
    lambda: td.compile(onnx_file("(float[n] x, int64[k] ids) => (float[k] y) {[embed] y = Gather(x, ids)}"))(
        [1, 2], [5]
    ),
    lambda: compile_function(lambda x: x[:, None] * x, memory_limit=1_000_000)(np.ones(1000, "float32")),
    lambda: td.load(onnx_file()),
    load_half_a_file,
    load_for_another_cpu,
    lambda: td.compile(onnx_file("(float[2, 3] x, int64[1] axes) => (float[a, b] y) {y = ReduceSum(x, axes)}")).save(
        "m"
    ),
    lambda: compile_kernel(lambda x: td.call(lambda value: value, x, dtype="float32")).save("model.tdl"),
    lambda: td.compile(torch.nn.Linear(2, 2)),
    lambda: td.compile(td.from_torch(lambda x: x * 2, (torch.ones(2),)))(torch.ones(3)),
    lambda: td.from_torch(lambda x: x * 2 if x.sum() > 0 else x, (torch.ones(2),)),
    lambda: call_back_end(torch.nn.Linear(2, 2), gradients=True),
    lambda: call_back_end(lambda x: x * 2 + torch.rand(2), gradients=False),
    lambda: compile_function(lambda x: x if x > 0 else -x),
    lambda: compile_kernel(lambda x: max(x, 0)),
    lambda: compile_kernel(lambda x: x * 2, schedule={"y": lambda s: s.split("j", 2)}),
    lambda: compile_function(
        lambda x: td.compute((4,), lambda i: x[x[i].astype("int64")], name="y"),
        schedule={"y": lambda s: s.vectorize("i")},
    ),
    lambda: td.InferenceSession(onnx_file(), providers=["CUDAExecutionProvider"]),
]


def messages_of(mistake):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            mistake()
        except td.Error as error:
            return [str(error)]
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(("quoted", "mistake"), list(zip(QUOTED, MISTAKES, strict=True)), ids=range(len(QUOTED)))
def test_the_page_quotes_the_message(quoted, mistake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pattern = ".*".join(map(re.escape, quoted.split("...")))
    messages = messages_of(mistake)
    assert any(re.search(pattern, message, re.DOTALL) for message in messages), messages
