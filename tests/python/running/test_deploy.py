"""The installed libraries and headers, and other CPUs."""

import os
import re
import subprocess
from functools import partial

import deployed
import detr
import models
import numpy as np
import pytest
import timm
import torch
import treadle as td
from treadle import _compiler

import onnx
from support import assert_close, assert_equal, compiled, f32, model_of, node, normal

EXAMPLES = deployed.ROOT / "examples" / "deploy"


def output_of(*command, **variables):
    return subprocess.check_output(command, text=True, env=deployed.plain_environment() | variables)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    output_of("cmake", "--install", deployed.ROOT / "build", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture(scope="module")
def built_by_cmake(prefix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    output_of("cmake", "-S", EXAMPLES, "-B", folder, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", folder)
    return folder


@pytest.fixture(scope="module", params=["static, by CMake", "shared, by pkg-config"])
def run_model(request, prefix, built_by_cmake):
    if request.param.startswith("static"):
        return partial(deployed.run_program, built_by_cmake / "run_model")
    flags = output_of("pkg-config", "--cflags", "--libs", "treadle-runtime", PKG_CONFIG_PATH=prefix / "lib/pkgconfig")
    strict = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{prefix}/lib"]
    output_of("cc", *strict, EXAMPLES / "run_model.c", *flags.split(), "-o", built_by_cmake / "shared")
    return partial(deployed.run_program, built_by_cmake / "shared")


def saved(model):
    return model._saveable_image().to_bytes()


def test_the_runtime_is_small_and_stands_alone(prefix):
    shared, static = (prefix / "lib" / f"libtreadle_runtime.{kind}" for kind in ("so", "a"))
    needed = set(re.findall(r"NEEDED.*\[(.*)\.so", output_of("readelf", "-d", shared)))
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libstdc++", "libgcc_s"}
    declared = set(re.findall(r"(treadle_\w+)\(", (prefix / "include/treadle/treadle.h").read_text()))
    for library, table in ((shared, "-D"), (static, "-g")):
        assert library.stat().st_size < 500_000
        exported = output_of("nm", table, "--defined-only", "--format=just-symbols", library).split()
        assert set(exported) == declared - {"treadle_compile"}


@pytest.fixture(scope="module")
def detector():
    return td.compile(detr.export())


@pytest.mark.slow
def test_the_c_example_runs_detr(run_model, detector):
    pixels = detr.preprocess(detr.sample_photograph())[..., ::3, ::3]
    for actual, expected in zip(
        deployed.run_saved(run_model, saved(detector), [pixels]), detector(pixels), strict=True
    ):
        assert_equal(actual, expected)


def test_the_c_example_runs_masked_select(run_model):
    model, x = compiled(td.masked_select, ("float32", ("h", "w")), ("bool", ("h", "w"))), normal(300, 70)
    for mask in (x > 0, x > 99):
        assert_equal(deployed.run_saved(run_model, saved(model), [x, mask])[0], x[mask])


def test_a_model_that_calls_python_is_refused_in_c(run_model):
    td.register("deployed.print", print)
    model = td.compile(model_of([node("Neg", "x")], {"x": (1,)}), hooks={"y": "deployed.print"})
    with pytest.raises(td.Error, match=r'calls the Python function "deployed.print", so it runs only from Python'):
        deployed.run_saved(run_model, saved(model), [f32([1])])


def test_cpp_compiles_with_tuning_records(prefix, tmp_path):
    (tmp_path / "tuned.cpp").write_text("""
        #include <cstdio>
        #include <treadle/treadle.hpp>
        int main(int, char** argv) try {
          treadle::Model::compile(argv[1], {.tuning = argv[2]}).save(argv[3]);
        } catch (const treadle::Error& error) {
          std::puts(error.what());
        }""")
    flags = output_of("pkg-config", "--cflags", "--libs", "treadle", PKG_CONFIG_PATH=prefix / "lib/pkgconfig").split()
    output_of("c++", "-std=c++20", tmp_path / "tuned.cpp", *flags, f"-Wl,-rpath,{prefix}/lib", "-o", tmp_path / "tuned")
    source, records, result = tmp_path / "model.onnx", tmp_path / "records.jsonl", tmp_path / "model.tdl"
    onnx.save(model_of([node("MatMul", "x w")], {"x": (8, 8)}, constants={"w": np.eye(8, dtype="f4")}), source)
    assert "records.jsonl: cannot open" in output_of(tmp_path / "tuned", source, records, result)
    td.tune(source, records, budget=2, progress=False)
    assert output_of(tmp_path / "tuned", source, records, result) == ""
    assert_equal(td.load(result)(np.ones((8, 8), "f4")), np.ones((8, 8), "f4"))


def test_the_cpp_example_compiles_saves_and_runs(built_by_cmake, tmp_path):
    onnx.save(model_of([node("CumSum", "x axis")], {"x": ("n",)}, constants={"axis": 0}), tmp_path / "sums.onnx")
    command = [built_by_cmake / "compile_model", tmp_path / "sums.onnx", tmp_path / "sums.tdl"]
    assert output_of(*command, "1", "2", "3.5") == "y: 1 3 6.5\n"
    assert_equal(td.load(tmp_path / "sums.tdl")([4, 5]), f32([4, 9]))
    (tmp_path / "sums.onnx").write_bytes(b"")
    failed = subprocess.run(command, capture_output=True, text=True, env=deployed.plain_environment())
    assert (failed.returncode, "the file is empty" in failed.stderr) == (1, True)


def test_missing_packages_are_named_together(tmp_path):
    command = ["cmake", "-S", deployed.ROOT, "-B", tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_LLVM=ON"]
    command += ["-DCMAKE_IGNORE_PATH=/usr/include;/include"]
    failed = subprocess.run(command, capture_output=True, text=True, env=deployed.plain_environment())
    assert failed.returncode != 0
    assert re.search(r"apt-get install libfmt-dev .* llvm-19-dev liblld-19-dev lld-19", failed.stderr)


def test_resnet18_on_aarch64(emulation, tmp_path):
    module, x = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), torch.tensor(normal(1, 3, 224, 224))
    model = td.compile(models.export(module, {"x": x}, tmp_path / "model.onnx", {0: "batch"}), target="aarch64-linux")
    with torch.no_grad():
        assert_close(model(x.numpy()), module(x).numpy(), 1e-4)


def test_float16_arithmetic_uses_the_extension():
    x = td.input("x", ("n",), "float16")
    graph = td.Graph([x], [x * x])._graph
    for name, is_native in (("aarch64-linux", False), ("aarch64-linux+fp16", True)):
        code = graph.show(_compiler.Options(name, None, [], [], {}), "asm")
        assert bool(re.search(r"fmul\s+v\d+\.[48]h", code)) == is_native


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="The emulator is set up on x86-64 only.")
def test_a_model_needs_only_the_extensions_that_it_uses():
    old_cpu = deployed.emulator("cortex-a53")
    models_by_dtype = {t: compiled(lambda x: x * x, (t, (2,)), target=deployed.ARM) for t in ("float32", "float16")}
    assert_equal(deployed.run_saved(old_cpu, saved(models_by_dtype["float32"]), [f32([2, 3])])[0], f32([4, 9]))
    with pytest.raises(td.Error, match="compiled for fullfp16, which this CPU cannot run"):
        deployed.run_saved(old_cpu, saved(models_by_dtype["float16"]), [np.ones(2, "f2")])
