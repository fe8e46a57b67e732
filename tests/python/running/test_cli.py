import json
import os
import pty
import re
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import onnx
from support import assert_close, assert_equal, f32, model_of, node, normal

COMMAND = Path(sys.prefix) / "bin" / "treadle"
W, X = normal(40, 30), normal(5, 40)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model_of([node("MatMul", "x w", name="dense")], {"x": ("batch", 40)}, constants={"w": W}), "model.onnx")
    np.save("x.npy", X)


def treadle(*arguments, code=0):
    result = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result.stderr if code else result.stdout


def test_compile_then_run():
    treadle("compile", "model.onnx", "--dim", "batch=5")
    treadle("run", "model.tdl", "--input", "x=x.npy", "--output", "results/")
    assert_close(np.load("results/y.npy"), X @ W)
    assert treadle("run", "--input", "x.npy", "model.onnx").startswith(f"y: float32 (5, 30) [{(X @ W)[0, 0]:.3f}"[:-2])


def test_compare():
    onnx.save(model_of([node("MatMul", "x w")], {"x": ("batch", 256)}, constants={"w": normal(256, 256)}), "wide.onnx")
    np.save("x.npy", normal(9, 256))
    report = treadle("compare", "wide.onnx", "--weights", "int4", "-i", "x.npy", "--budget", "0.05")
    assert re.match(r"output y: error [78]\.\de-02 of its norm, least cosine 0\.99\d+\n[\d.]+ times as fast", report)
    assert "needs --precision or --weights" in treadle("compare", "wide.onnx", code=2)


def test_check():
    assert treadle("check", "model.onnx").startswith("model.onnx: supported (opset 20, ")
    onnx.save(model_of([node("Odd", "x", name="first")], {"x": (2,)}), "odd.onnx")
    assert 'unsupported op: Odd (node "first")' in treadle("check", "odd.onnx", code=1)
    onnx.save(model_of([node("ReduceSum", "x axes")], {"x": (2,), "axes": ("int64", (1,))}), "axes.onnx")
    assert 'depends on the value of "axes"' in treadle("check", "axes.onnx", code=1)


@pytest.mark.parametrize("array", [np.asfortranarray(X), X.astype(">f4")], ids=["fortran", "big-endian"])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_variants(array, version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, array, version)
    treadle("run", "model.onnx", "-i", "x=x.npy", "-o", ".")
    assert_close(np.load("y.npy"), X @ W)


def test_odd_names_stay_inside_the_output_folder():
    names = ["gpu_0/y.1", "gpu_0_y.1", "../escape", "出 力"]
    onnx.save(model_of([node("Neg", ["a=b:0"], [name]) for name in names], {"a=b:0": ()}, names), "odd.onnx")
    np.save("one.npy", f32(1))
    treadle("run", "odd.onnx", "--input", "a=b:0=one.npy", "--output", "out")
    assert sorted(os.listdir("out")) == ["_.._escape.npy", "gpu_0_y.1.npy", "gpu_0_y.1_2.npy", "出 力.npy"]
    assert_equal(np.load("out/出 力.npy"), f32(-1))


def test_a_default_input_may_be_fed():
    onnx.save(model_of([node("Neg", "w")], {"w": X}, constants={"w": X * 0}), "default.onnx")
    treadle("run", "default.onnx", "-i", "w=x.npy", "-o", ".")
    assert_equal(np.load("y.npy"), -X)


@pytest.mark.parametrize(
    ("stage", "text"),
    [
        ("graph", "= matmul(x, w)"),
        ("fused", "group matmul"),
        ("loops", "parallel"),
        ("llvm", "llvm.fma"),
        ("asm", "fmla"),
    ],
)
def test_show(stage, text):
    assert text in treadle("show", "model.onnx", "--stage", stage, "--target", "aarch64-linux")


@pytest.mark.parametrize(("stage", "check"), [("graph", "require "), ("fused", "require "), ("loops", "check(")])
def test_show_hides_the_checks_unless_asked(stage, check):
    onnx.save(model_of([node("Add", "x z")], {"x": ("n",), "z": ("m",)}), "sum.onnx")
    assert check not in treadle("show", "sum.onnx", "--stage", stage)
    assert check in treadle("show", "sum.onnx", "--stage", stage, "--checks")


@pytest.mark.parametrize(("stage", "titles"), [("graph", "x MatMul Relu y"), ("fused", "x matmul_relu y")])
def test_show_draws_a_picture(stage, titles):
    nodes = [node("MatMul", "x w", "z"), node("Relu", "z")]
    onnx.save(model_of(nodes, {"x": ("batch", 40)}, constants={"w": W}), "two.onnx")
    treadle("show", "two.onnx", "--stage", stage, "--picture", "two.svg")
    assert [box.find("{*}text").text for box in ElementTree.parse("two.svg").findall("{*}g")] == titles.split()


@pytest.mark.parametrize("model", ["two.onnx", "two.tdl"])
def test_show_writes_a_chrome_trace(model):
    nodes = [node("MatMul", "x w", "z", name="dense"), node("CumSum", "z axis", name='"sums"')]
    onnx.save(model_of(nodes, {"x": ("batch", 40)}, constants={"w": W, "axis": np.array(0)}), "two.onnx")
    treadle("compile", "two.onnx")
    treadle("show", model, "--trace", "trace.json", "-i", "x.npy")
    first, second = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (first["ph"], first["args"]["flops"], second["args"]["nodes"]) == ("X", 2 * 5 * 40 * 30, ['"sums"'])
    assert second["ts"] == first["ts"] + first["dur"] > 0


@pytest.mark.parametrize(("flag", "name"), [("--picture", "link.svg"), ("--trace", "link.json")])
def test_show_does_not_replace_the_model(flag, name):
    Path(name).symlink_to("model.onnx")
    assert "this is the model itself" in treadle("show", "model.onnx", flag, name, code=1)


def test_bench_with_a_profile():
    lines = treadle(
        "bench", "model.onnx", "--shape", "x=64,40", "--budget", "0.05s", "--threads", "1", "--profile"
    ).splitlines()
    assert lines[0] == "input x: float32 (64, 40)"
    assert "on 1 thread" in lines[2]
    assert "of limit" in lines[-2]
    assert lines[-1].endswith("dense")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "Usage"),
        (["fly"], 2, "fly"),
        (["run"], 2, "model is required"),
        (["run", "model.onnx", "--dim", "batch"], 2, "NAME=SIZE"),
        (["run", "model.onnx", "--dim", "batch="], 2, "NAME=SIZE"),
        (["run", "model.onnx", "--dim", "batch=" + "9" * 20], 2, "NAME=SIZE"),
        (["run", "model.onnx", "--dim", "batch=1", "--dim", "batch=2"], 2, "given twice"),
        (["run", "model.onnx", "--shape", "x=1,,2"], 2, "INPUT=SIZE"),
        (["run", "model.onnx", "--shape", "x=5x40"], 2, "INPUT=SIZE"),
        (["run", "model.onnx", "--timeout", "soon"], 2, "a time such as 90s"),
        (["run", "model.onnx", "--target", "+" * 100_000], 2, "unknown target"),
        (["check", "model.onnx", "--target", "cuda"], 2, "not expected"),
        (
            ["show", "model.onnx", "--stage", "gpu", "--target", "opencl", "--precision", "bfloat16"],
            1,
            "no kernels for",
        ),
        (["show", "model.onnx", "--stage", "x"], 2, "graph,fused"),
        (["show", "model.onnx", "--stage", "asm", "--picture", "a.svg"], 2, "needs the stage graph or fused"),
        (["show", "model.onnx", "--picture", "a.png"], 1, "must end in .svg"),
        (["show", "model.onnx", "-i", "x.npy"], 2, "only with --trace"),
        (["run", "absent.onnx"], 1, "absent.onnx: cannot open"),
        (["run", "model.onnx"], 1, 'input "x" is missing'),
        (["run", "model.onnx", "-i", "z=x.npy"], 1, 'no input "z"'),
        (["run", "model.onnx", "-i", "x=model.onnx"], 1, "not a NumPy .npy file"),
        (["run", "model.onnx", "-i", "x.npy", "--dim", "batch=2"], 1, "expected shape (2, 40)"),
        (["compile", "model.onnx", "-o", "model.onnx"], 1, "this is the model itself"),
        (["bench", "model.onnx", "--dim", "bach=2"], 1, 'no dimension named "bach"'),
    ],
)
def test_failures(arguments, code, message):
    assert message in treadle(*arguments, code=code)


def test_pins_of_a_compiled_model():
    treadle("compile", "model.onnx")
    assert "(7, 40)" in treadle("bench", "model.tdl", "--dim", "batch=7", "--budget", "0.01")
    assert "cannot be pinned" in treadle("run", "model.tdl", "--dim", "batch=5", "-i", "x.npy", code=1)
    treadle("compile", "model.onnx", "--dim", "batch=1")
    assert 'no dimension named "batch"' in treadle("bench", "model.tdl", "--dim", "batch=7", code=1)


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_an_input_with_a_default_may_be_fed(command):
    onnx.save(model_of([node("MatMul", "x w")], {"x": X, "w": W}, constants={"w": W}), "model.onnx")
    np.save("w.npy", W[1:])
    assert "expected shape (40, 30)" in treadle(command, "model.onnx", "-i", "w=w.npy", "--budget", "0.1", code=1)


def test_help():
    assert all(name in treadle("--help") for name in ("compile", "run", "bench", "show"))
    assert "--profile" in treadle("bench", "--help")


def test_progress_shows_only_on_a_terminal():
    def compile_slowly(stderr):
        """Once the command has opened the pipe, it is kept waiting, so the compile is long on any machine."""
        with subprocess.Popen([COMMAND, "compile", "pipe", "-o", "out.tdl"], stderr=stderr) as command:
            with open("pipe", "wb") as pipe:
                time.sleep(1)
                pipe.write(Path("model.onnx").read_bytes())
            return command.communicate()[1]

    os.mkfifo("pipe")
    assert compile_slowly(subprocess.PIPE).startswith(b"wrote out.tdl")
    ours, theirs = pty.openpty()
    compile_slowly(theirs)
    assert b"compiling kernels" in os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
