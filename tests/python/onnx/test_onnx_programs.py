"""Libraries that import onnxruntime give the same results on Treadle, unedited. `make test-all` installs them."""

import contextlib
import subprocess
import sys

import pytest
from program_workloads import LINES
from programs import PROGRAMS, PYTHON, Program, require_same_results, write_inputs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python_without_onnxruntime(tmp_path_factory):
    """An environment with a link to every package of build/programs but that one."""
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in PYTHON.parents[1].glob("lib/*/site-packages/*"):
        if not entry.name.startswith("onnxruntime"):
            (packages / entry.name).symlink_to(entry)
    assert subprocess.run([folder / "bin/python", "-c", "import onnxruntime"], capture_output=True).returncode == 1
    return folder / "bin/python"


def results_of(name, folder, **options):
    with contextlib.closing(Program(name, folder, **options)) as program:
        return program


# That each program does its job, so that two empty results cannot pass as equal.
IS_SENSIBLE = {
    "fastembed": lambda embeddings: embeddings.shape == (32, 384),
    "rapidocr": lambda text, **_: list(text) == LINES,
    "piper": lambda audio: audio.size > 3 * 22050,
    "magika": lambda labels, **_: labels[0] == "markdown" and labels[5] == "python",
    "faster_whisper": lambda spans, **_: len(spans) > 5,
    "optimum": lambda states: states.shape[::2] == (8, 384),
    "optimum_bound": lambda states: states.shape[::2] == (8, 384),
    "optimum_generation": lambda tokens, **_: tokens.shape == (2, 10),
}


@pytest.mark.parametrize("name", [*PROGRAMS, "optimum_generation"])
def test_a_program_runs_unedited(name, tmp_path, monkeypatch, python_without_onnxruntime):
    # The second run on Treadle then compiles nothing.
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TREADLE_CACHE_MB", "1000")
    write_inputs(name, tmp_path)
    theirs = results_of(name, tmp_path, on_treadle=False)
    for python in (PYTHON, python_without_onnxruntime):
        ours = results_of(name, tmp_path, on_treadle=True, python=python)
        require_same_results(ours, theirs)
        assert IS_SENSIBLE[name](**ours.results)
