"""Bad input gets a `td.Error` that names the cause and the place."""

import os
import pickle

import numpy as np
import pytest
import torch
import treadle as td

import onnx
from onnx import TensorProto
from support import assert_equal, f32, graph_of, i64, model_of, node, normal

W = normal(300, 4)
SOURCE = model_of([node("MatMul", "x w", name="dense")], {"x": ("n", 300)}, constants={"w": W})
X = normal(2, 300)


@pytest.fixture(scope="module")
def model():
    return td.compile(SOURCE)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (pickle.dumps({}), "PyTorch checkpoint"),
        (b'\x02\0\0\0\0\0\0\0{"a":1}', "safetensors"),
        (b"<!DOCTYPE html>", "web page"),
        (b"some notes\n", "not an ONNX model"),
        (SOURCE.SerializeToString()[:2000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(contents, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(contents)
    with pytest.raises(td.Error, match=f"model.onnx: .*{message}"):
        td.compile(tmp_path / "model.onnx")


def test_paths_that_are_not_models(model, tmp_path):
    torch.save({"w": torch.zeros(2)}, tmp_path / "model.pt")
    model.save(tmp_path / "model.tdl")
    for name, message in [
        ("model.pt", "PyTorch checkpoint"),
        ("model.tdl", "already compiled"),
        ("absent.onnx", "No such file"),
        (".", "directory"),
    ]:
        with pytest.raises(td.Error, match=message):
            td.compile(tmp_path / name)
    with pytest.raises(td.Error, match="cannot compile a Linear"):
        td.compile(torch.nn.Linear(1, 1))


def test_every_truncation_is_refused():
    data = model_of([node("Add", "x w")], {"x": (3,)}, constants={"w": normal(3)}).SerializeToString()
    for size in range(len(data)):
        with pytest.raises(td.Error, match=r"truncated|empty"):
            td.compile(data[:size])


def test_damaged_bytes_never_crash_the_importer():
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Reshape", "c shape", "r"), node("Softmax", "r", axis=1)]
    data = model_of(
        nodes, {"x": ("n", 1, 3, 3)}, constants={"w": normal(2, 1, 1, 1), "shape": i64([0, -1])}
    ).SerializeToString()
    rng = np.random.default_rng(0)
    refused = 0
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[rng.integers(len(data))] = rng.choice([0, 1, 2, 127, 255, rng.integers(256)])
        try:
            td.from_onnx(damaged)
        except td.Error as error:
            assert "internal error" not in str(error)  # noqa: PT017
            refused += 1
    assert 1000 < refused < 3000


def test_unsupported_ops_are_listed_together():
    arm = graph_of([node("Odd", "x", "d", name="inner")], outputs="d")
    nodes = [
        node("Rare", "x", "a", name="first"),
        node("Rare", "a", "b"),
        node("FusedThing", "b", "c", domain="com.example"),
        node("If", "c", then_branch=arm, else_branch=arm),
    ]
    expected = (
        r'3 unsupported ops: Odd \(node "inner" and 1 more\), Rare \(node "first" and 1 more\), com.example.Fused'
    )
    with pytest.raises(td.Error, match=expected):
        td.compile(model_of(nodes, {"x": (2,)}))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [node("MatMul", "x x", name="square")],
            r'node "square" \(MatMul\): cannot multiply \(2, 3\) by \(2, 3\): 3 != 2',
        ),
        ([node("Add", "x i")], 'one dtype, but "x" is float32 and "i" is int64'),
        ([node("Add", "x")], "input 1 is missing"),
        ([node("Relu", "nothing")], '"nothing" is not an input'),
        ([node("Relu", "x", "z")], '"y" is not an input'),
        ([node("Relu", "x"), node("Neg", "x")], '"y" is defined twice'),
        ([node("Softmax", "x", axis=2)], "axis 2 is out of range for rank 2"),
        ([node("Softmax", "x", axis="last")], 'attribute "axis" must be an integer'),
        ([node("Add", "x x", axis=0)], 'attribute "axis" is not supported'),
        ([node("Transpose", "x", perm=[0, 0])], "name axis 0 twice"),
        ([node("Sqrt", "i")], "not defined on int64"),
        ([node("Cast", "x", to=TensorProto.STRING)], "string is not supported"),
    ],
)
def test_invalid_graphs(nodes, message):
    with pytest.raises(td.Error, match=message):
        td.compile(model_of(nodes, {"x": (2, 3), "i": i64([0])}))


def test_axes_from_an_input_cannot_be_imported_as_one_graph():
    with pytest.raises(td.Error, match='"i" decides ranks or axes'):
        td.from_onnx(model_of([node("ReduceSum", "x i")], {"x": (2, 3), "i": i64([0])}))


def test_inputs_that_are_not_tensors():
    source = model_of([node("Identity", "x")])
    source.graph.input.add(name="x").type.map_type.key_type = TensorProto.INT64
    with pytest.raises(td.Error, match='input "x": it is a map'):
        td.compile(source)


def test_external_data(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(
        onnx.ModelProto.FromString(SOURCE.SerializeToString()), path, save_as_external_data=True, location="weights"
    )
    assert_equal(td.compile(path)(X), td.compile(SOURCE)(X))
    with pytest.raises(td.Error, match="has to be given by its path"):
        td.compile(path.read_bytes())
    (tmp_path / "weights").write_bytes(b"short")
    with pytest.raises(td.Error, match='tensor "w": the file "weights" is truncated'):
        td.compile(path)
    (tmp_path / "weights").unlink()
    with pytest.raises(td.Error, match="weights: cannot open"):
        td.compile(path)
    for location in ("../weights", str(tmp_path / "weights")):
        source = onnx.load(path, load_external_data=False)
        source.graph.initializer[0].external_data[0].value = location
        path.write_bytes(source.SerializeToString())
        with pytest.raises(td.Error, match="outside the model's folder"):
            td.compile(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(), 'input "x" is missing'),
        (lambda m: m(X, X), r'takes 1 input \("x"\), but got 2'),
        (lambda m: m(X, x=X), "both by position and by name"),
        (lambda m: m({"x": X}), "model.run"),
        (lambda m: m.run(X), "must be a dict"),
        (lambda m: m.run({"z": X}), 'no input "z"; its inputs are "x"'),
        (lambda m: m(X.astype("f8")), "expected dtype float32, but got float64"),
        (lambda m: m(X.astype("c8")), "expected dtype float32, but got complex64"),
        (lambda m: m(X.astype(object)), "but got object"),
        (lambda m: m(torch.zeros(2, 300, dtype=torch.complex64)), "dtype is not supported"),
        (lambda m: m(torch.zeros(2, 300).to_sparse()), "dense tensor on the CPU"),
        (lambda m: m(X[:, :5]), r"expected shape \(n, 300\), but got \(2, 5\)"),
        (lambda m: m(None), "but got NoneType"),
        (lambda m: m([[1], [1, 2]]), 'input "x"'),
        (lambda m: m.run({"x": X}, out={"z": X}), 'no output "z"'),
        (lambda m: m.run({"x": X}, out={"y": f32([0])}), r"has shape \(2, 4\), but the array given for it has \(1\)"),
        (lambda m: m.run({"x": X}, out={"y": np.zeros((2, 4))}), "has dtype float32"),
        (lambda m: m.run({"x": X}, out={"y": np.broadcast_to(f32(0), (2, 4))}), "read-only"),
        (lambda m: m.run({"x": X}, timeout="soon"), "number of seconds"),
        (lambda m: m.save("/no/such/folder/m.tdl"), "cannot write the file: No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls_leave_the_model_working(model, call, message):
    expected = model(X)
    with pytest.raises(td.Error, match=message):
        call(model)
    assert_equal(model(X), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "z80"}, "the targets are native, x86-64-v4"),
        ({"threads": 0}, "threads must be from 1"),
        ({"dims": [1]}, "must be a dict"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(td.Error, match=message):
        td.compile(SOURCE, **options)


def test_external_data_behind_links(tmp_path):
    """Laid out as Hugging Face's cache is."""
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    source = onnx.ModelProto.FromString(SOURCE.SerializeToString())
    onnx.save(source, blobs / "1a", save_as_external_data=True, location="weights")
    (blobs / "weights").rename(blobs / "2b")
    (snapshot / "model.onnx").symlink_to("../../blobs/1a")
    (snapshot / "weights").symlink_to("../../blobs/2b")
    assert_equal(td.compile(snapshot / "model.onnx")(X), td.compile(SOURCE)(X))

    (blobs / "2b").rename(tmp_path / "private")
    (blobs / "2b").symlink_to("../private")
    with pytest.raises(td.Error, match=r"a link to .*private, which is outside the model's folder"):
        td.compile(snapshot / "model.onnx")
    os.mkfifo(blobs / "weights")
    with pytest.raises(td.Error, match="not a plain file"):
        td.compile(blobs / "1a")
