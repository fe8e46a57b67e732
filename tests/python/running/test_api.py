"""The Python API: arrays in and out, saving, threads."""

import os
import pickle
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest
import torch
import treadle as td

from onnx import helper
from support import assert_close, assert_equal, f32, model_of, node, normal

SOURCE = model_of(
    [node("Sub", "a b", "difference"), node("Relu", "a", "positive")],
    {"a": ("n", 3), "b": ("n", 3)},
    "positive difference",
)
A, B = normal(4, 3), normal(4, 3) * 3


@pytest.fixture(scope="module")
def model():
    return td.compile(SOURCE)


def slow_model(threads, layers=6):
    nodes = [node("MatMul", f"v{i} w", f"v{i + 1}") for i in range(layers)]
    return td.compile(
        model_of(nodes, {"v0": ("n", 1024)}, f"v{layers}", {"w": normal(1024, 1024) / 32}), threads=threads
    )


def test_calling(model):
    assert list(model.run({"b": B, "a": A})) == ["positive", "difference"]
    for results in (model(A, B), model(A, b=B), model(b=B, a=A), model(A.tolist(), B.tolist())):
        assert isinstance(results, tuple)
        assert_equal(results[1], A - B)
    assert model.inputs[0] == td.TensorInfo("a", np.dtype("float32"), ("n", 3))
    assert "a: float32[n, 3]" in repr(model)


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(SOURCE.SerializeToString())
    for source in (path, str(path), path.read_bytes(), td.from_onnx(path)):
        assert_equal(td.compile(source)(A, B)[1], A - B)


def test_a_graph_outlives_its_file(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(model_of([node("Add", "x w")], {"x": (5000,)}, constants={"w": normal(5000)}).SerializeToString())
    graph = td.from_onnx(path)
    path.write_bytes(b"")
    assert_equal(td.compile(graph)(normal(5000)), normal(5000) * 2)


def test_metadata():
    source = model_of([node("Relu", "x")], {"x": (1,)})
    helper.set_model_props(source, {"labels": "cat, dog"})
    assert td.compile(source).metadata == {"labels": "cat, dog"}


def test_torch_in_torch_out(model):
    result = model(torch.tensor(A, requires_grad=True), torch.tensor(B.T.copy()).T)[1]
    assert isinstance(result, torch.Tensor)
    assert_equal(result.numpy(), A - B)


def test_bfloat16():
    x = normal(40, dtype=ml_dtypes.bfloat16)
    model = td.compile(model_of([node("Neg", "x")], {"x": x}))
    assert_equal(model(x), -x)
    assert torch.equal(model(torch.ones(40, dtype=torch.bfloat16)), -torch.ones(40, dtype=torch.bfloat16))


class OnlyDLPack:
    def __dlpack__(self, **options):
        return A.__dlpack__(**options)

    def __dlpack_device__(self):
        return A.__dlpack_device__()


def test_arrays_of_any_layout(model):
    read_only = A.copy()
    read_only.flags.writeable = False
    record = np.zeros(A.shape, [("flag", "u1"), ("value", "f4")])
    record["value"] = A
    unaligned = np.frombuffer(b"\0" + A.tobytes(), "f4", offset=1).reshape(A.shape)
    views = [np.asfortranarray(A), A[::-1].copy()[::-1], np.repeat(A, 2, 1)[:, ::2], A.astype(">f4")]
    for a in [*views, read_only, record["value"], unaligned, OnlyDLPack()]:
        assert_equal(model(a, B)[1], A - B)
    assert_equal(model(np.broadcast_to(f32(2), A.shape), B)[1], 2 - B)


def test_a_contiguous_input_is_not_copied():
    # A copy of this terabyte of untouched pages could not be allocated.
    code = """if True:
        import mmap, sys, numpy as np, treadle as td
        table = np.frombuffer(mmap.mmap(-1, 2**40, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
        assert td.compile(sys.stdin.buffer.read())(table, 2**39) == 0
    """
    source = model_of([node("Gather", "x i")], {"x": ("uint8", ("n",)), "i": ("int64", ())})
    subprocess.run([sys.executable, "-c", code], input=source.SerializeToString(), check=True, timeout=60)


def test_out(model):
    for out in (np.zeros((4, 3), "f4"), np.zeros((3, 4), "f4").T, torch.zeros(4, 3)):
        results = model.run({"a": A, "b": B}, out={"difference": out})
        assert results["difference"] is out
        assert_equal(np.asarray(out), A - B)
        assert_equal(results["positive"], np.maximum(A, 0))


def test_out_may_be_an_input():
    x = normal(64, 64)
    expected = x @ x
    td.compile(model_of([node("MatMul", "x x")], {"x": x})).run({"x": x}, out={"y": x})
    assert_close(x, expected)


def test_a_result_that_is_kept_is_never_reused(model):
    big = normal(50_000, 3)
    kept = [model(big, big * i)[1][10:] for i in range(6)]
    for i, result in enumerate(kept):
        assert_equal(result, (big - big * i)[10:])


def test_save_load_and_pickle(model, tmp_path):
    model.save(tmp_path / "model.tdl")
    for copy in (td.load(tmp_path / "model.tdl"), pickle.loads(pickle.dumps(model))):
        assert (copy.inputs, copy.outputs) == (model.inputs, model.outputs)
        assert_equal(copy(A, B)[1], A - B)
    td.compile(SOURCE).save(tmp_path / "again.tdl")
    assert (tmp_path / "again.tdl").read_bytes() == (tmp_path / "model.tdl").read_bytes()


def test_loading_and_running_needs_no_llvm(model, tmp_path):
    model.save(tmp_path / "model.tdl")
    code = """if True:
        import sys, treadle as td
        td.load(sys.argv[1])([[1, 2, 3]], [[1, 1, 1]])
        print(open("/proc/self/maps").read())
    """
    maps = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.tdl"], capture_output=True, text=True, check=True
    )
    assert "_runtime" in maps.stdout
    assert "LLVM" not in maps.stdout


def test_models_that_come_and_go_run_their_own_code():
    kept = []
    for i in range(12):
        model = td.compile(model_of([node("Add", "x c")], {"x": (1,)}, constants={"c": f32(i)}))
        assert model([0]) == i
        kept += [(i, model)] if i % 3 == 0 else []
    assert all(model([0]) == i for i, model in kept)


def test_profile():
    (row,) = slow_model(1, layers=1).profile({"v0": normal(8, 1024)})
    assert (row.nodes, row.flops) == (("v1",), 2 * 8 * 1024 * 1024)
    assert row.seconds > 0


def test_timeout():
    model = slow_model(1)
    with pytest.raises(td.Error, match="longer than its timeout"):
        model.run({"v0": normal(8, 1024)}, timeout=0)
    assert model.run({"v0": normal(8, 1024)}, timeout=600)["v6"].shape == (8, 1024)


def test_runs_repeat_bit_for_bit():
    model, x = slow_model(3), normal(100, 1024)
    first = model(x)
    assert all(np.array_equal(model(x), first) for _ in range(10))


def test_the_default_thread_count_follows_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert td.compile(SOURCE)._native.threads == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_idle_workers_sleep():
    def state(thread):
        with open(f"/proc/self/task/{thread}/stat") as file:
            return file.read().rpartition(")")[2].split()[0]

    before = set(os.listdir("/proc/self/task"))
    model = slow_model(5)
    model(normal(64, 1024))
    workers = set(os.listdir("/proc/self/task")) - before
    assert len(workers) == 4
    for _ in range(600):
        if all(state(worker) == "S" for worker in workers):
            return
        time.sleep(0.05)
    pytest.fail("the workers kept spinning")


def test_the_versions_agree():
    command = subprocess.run([os.path.join(sys.prefix, "bin", "treadle"), "--version"], capture_output=True, text=True)
    assert command.stdout.split() == ["treadle", td.__version__]
