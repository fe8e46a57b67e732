"""Installs Treadle as users do, far from the checkout. `make test-packages` builds the wheel and runs this."""

import itertools
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import models
import numpy as np
import onnxruntime
import pytest

ROOT = Path(__file__).resolve().parents[2]
UV = Path(sys.prefix) / "bin" / "uv"
FEEDS = {"input_ids": [[101, 7592, 2088, 102]], "attention_mask": [[1] * 4], "token_type_ids": [[0] * 4]}


def environment_with(folder, *packages, python=sys.executable):
    subprocess.run([UV, "venv", "--quiet", "--seed", "--python", python, folder], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", folder / "bin" / "python", *packages], check=True)
    return folder


def run(folder, program, *arguments):
    """With nothing on the path."""
    variables = {"PATH": "", "TREADLE_CACHE_MB": "0", "ORT_DISABLE_TELEMETRY": "1"}
    return subprocess.check_output([folder / "bin" / program, *arguments], cwd=folder, env=variables, text=True)


def check_minilm(folder):
    onnxruntime.disable_telemetry_events()
    expected = onnxruntime.InferenceSession(models.minilm()).run(None, FEEDS)[0]
    for name, value in FEEDS.items():
        np.save(folder / name, value)
    run(folder, "treadle", "run", models.minilm(), "-o", "out", *(f"-i{name}={name}.npy" for name in FEEDS))
    program = f"import numpy, treadle; numpy.save('out/python', treadle.compile({str(models.minilm())!r})(**{FEEDS}))"
    maps = run(folder, "python", "-c", program + "; print(open('/proc/self/maps').read())")
    first, second = (np.load(path) for path in (folder / "out").iterdir())
    for result in (first, second):
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4 * np.abs(expected).max())
    assert str(ROOT) not in maps
    return maps


@pytest.fixture(scope="module")
def wheel():
    return max((ROOT / "dist").glob("treadle-*manylinux*.whl"), key=os.path.getmtime)


def test_the_wheel_needs_no_compiler_linker_or_llvm(wheel, tmp_path):
    assert "libLLVM" not in check_minilm(environment_with(tmp_path / "env", wheel))


def test_the_wheel_stands_in_for_onnx_runtime(wheel, tmp_path):
    folder = environment_with(tmp_path / "env", wheel)
    program = "import importlib.metadata as m, onnxruntime as o; print(m.version('onnxruntime') == o.__version__)"
    assert run(folder, "treadle", "replace-onnxruntime", folder / "bin" / "python", "-c", program) == "True\n"


def test_the_wheel_runs_on_each_python_that_it_claims(wheel, tmp_path):
    """Of those that are installed here."""
    is_stable = "-cp312-abi3-" in wheel.name
    assert is_stable == (sys.version_info >= (3, 12))
    listed = json.loads(subprocess.check_output([UV, "python", "list", "--only-installed", "--output-format", "json"]))
    pythons = {each["version_parts"]["minor"]: each["path"] for each in listed if each["variant"] == "default"}
    for minor, python in (pythons | {sys.version_info.minor: sys.executable}).items():
        if minor >= 12 if is_stable else minor == sys.version_info.minor:
            check_minilm(environment_with(tmp_path / str(minor), wheel, python=python))


def test_the_wheel_has_the_licences_of_its_parts(wheel):
    names = " ".join(zipfile.ZipFile(wheel).namelist())
    texts = " ".join(re.findall(r"treadle/licenses/(\S+)", names))
    compiled_in = [
        "llvm",
        "fmt",
        "cli11",
        "protozero",
        "xxhash",
        "nlohmann",
        "opencl",
        "nanobind",
        "robin-map",
        "Apache-2.0",
    ]
    bundled = re.findall(r"treadle\.libs/lib([a-z]+)", names)
    assert [part for part in compiled_in + bundled if part not in texts] == []


@pytest.fixture(scope="module")
def crowded(wheel, tmp_path_factory):
    return environment_with(tmp_path_factory.mktemp("crowded") / "env", wheel, "torch", "onnxruntime", "numba")


USES = {
    "treadle": "x = treadle.input('x', ('n',)); assert treadle.compile(treadle.Graph([x], [x * x]))([3])[0] == 9",
    "torch": "assert (torch.ones(64, 64) @ torch.ones(64, 64)).sum() == 64**3",
    "onnxruntime": f"assert onnxruntime.InferenceSession(path).run(None, {FEEDS})[0].shape == (1, 4, 384)",
    "numba": "assert numba.njit(lambda n: n * n)(3) == 9",
}


@pytest.mark.parametrize("order", list(itertools.permutations(USES)), ids=" ".join)
def test_any_import_order(order, crowded):
    lines = [f"import {name}; {USES[name]}" for name in order] + [USES["treadle"], USES["numba"], "print('fine')"]
    assert run(crowded, "python", "-c", "\n".join([f"path = {str(models.minilm())!r}", *lines])) == "fine\n"


def test_pip_installs_from_git(tmp_path):
    folder = environment_with(tmp_path / "env", "pip")
    # With the build folder inside the clone, ccache recognises what it has compiled before.
    command = [folder / "bin" / "pip", "install", "--quiet", "-C", "build-dir=build", f"git+{ROOT.as_uri()}"]
    subprocess.run(command, cwd=tmp_path, check=True)
    check_minilm(folder)
