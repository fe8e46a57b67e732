"""The kit's runner goes on past whatever a test or a benchmark does."""

import runpy
import shutil
import sys
import time

from deployed import ROOT

TESTS = """
import os, time, pytest

def test_crashes(): os.abort()
def test_fails(): assert 1 + 1 == 3
def test_hangs(): time.sleep(999)
def test_lacks_a_package(): import no_such_package
def test_passes(): pass
"""


def test_the_runner_reports_failures_crashes_and_hangs(tmp_path):
    shutil.copytree(ROOT / "tools" / "gpu_kit", tmp_path / "tools" / "gpu_kit")
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--quick', action='store_true')"
    )
    (tmp_path / "test_all.py").write_text(TESTS)
    kit = runpy.run_path(ROOT / "tools" / "gpu_kit" / "kit_runner.py")["Kit"](
        tmp_path, "opencl", tmp_path / "report.md"
    )
    kit.patience = 3
    kit.run_tests("Tests", ["test_all.py"], time.monotonic() + 600, 1)
    kit.show("Endless", [sys.executable, "-c", "while True: pass"], time.monotonic() + 0.2)
    kit.show("Wrong", [sys.executable, "-c", "raise SystemExit('wrong result')"], time.monotonic() + 600)
    assert sorted(kit.failures) == ["Wrong", *(f"test_all.py::test_{name}" for name in ("crashes", "fails", "hangs"))]
    assert kit.unfinished == ["Endless"]
    report = (tmp_path / "report.md").read_text()
    for part in ("1 passed", "1 skipped", "2 crashed or hung", "assert (1 + 1) == 3", "in test_hangs", "wrong result"):
        assert part in report
