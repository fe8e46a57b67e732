"""Programs that import onnxruntime get Treadle, by one line of code or from the command line."""

import subprocess
import sys
import textwrap

import pytest

import onnx
from support import model_of, node

LIBRARY = """
    import numpy as np
    import onnxruntime as ort
    from onnxruntime import GraphOptimizationLevel, InferenceSession
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

    OPTIONS = ort.SessionOptions()
    OPTIONS.add_free_dimension_override_by_name("n", 2)
    LEVEL = GraphOptimizationLevel.ORT_ENABLE_BASIC

    def engine():
        ort.SessionOptions().graph_optimization_level = LEVEL
        session = InferenceSession("model.onnx", OPTIONS)
        assert session.run(None, {"x": np.float32([-1, 2])}, ort.RunOptions())[0].tolist() == [0, 2]
        try:
            session.run(None, {"x": np.float32([1])})
        except InvalidArgument:
            return type(session).__module__
"""
# Takes the packages that are installed off the search path, but for NumPy.
UNINSTALL = """
    import importlib.util, site, sys
    import numpy
    sys.path = [folder for folder in sys.path if folder not in site.getsitepackages()]
    assert importlib.util.find_spec("onnxruntime") is None
"""
REPLACE = "import treadle; treadle.replace_onnxruntime()"
LAUNCHER = [sys.executable, "-m", "treadle", "replace-onnxruntime"]


@pytest.fixture
def run(tmp_path):
    onnx.save(model_of([node("Relu", "x")], {"x": ("n",)}), tmp_path / "model.onnx")
    (tmp_path / "library.py").write_text(textwrap.dedent(LIBRARY))

    def run(*parts, launcher=()):
        (tmp_path / "program.py").write_text("\n".join(map(textwrap.dedent, parts)))
        done = subprocess.run([*launcher, sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run


@pytest.mark.parametrize("before", ["", UNINSTALL, "import library"], ids=["installed", "absent", "imported"])
def test_one_line_replaces_it(run, before):
    checks = """
        import importlib.metadata, importlib.util
        import library, onnxruntime
        import onnxruntime.capi._pybind_state as C
        from onnxruntime.capi import build_and_package_info
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

        assert C.InferenceSession is InferenceSession is treadle.InferenceSession
        assert importlib.util.find_spec("onnxruntime") and not importlib.util.find_spec("onnxruntime.training")
        assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__ == treadle.get_version_string()
        assert build_and_package_info.__version__ == onnxruntime.__version__
        print(library.engine())
    """
    assert run(before, REPLACE, REPLACE, checks) == ["treadle"]


def test_importing_loads_neither_engine(run):
    program = """
        import onnxruntime
        maps = open("/proc/self/maps").read()
        print("_compiler" in maps, "onnxruntime_pybind11_state" in maps)
    """
    assert run(REPLACE, program) == ["False", "False"]


def test_workers_get_it_too(run):
    program = """
        import multiprocessing

        if __name__ == "__main__":
            import treadle; treadle.replace_onnxruntime()
            import library

            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(library.engine))
    """
    assert run(program) == ["treadle"]


def test_the_command_reaches_every_python_process(run):
    program = """
        import importlib.metadata, subprocess, sys

        print("treadle" in sys.modules, "Treadle" in importlib.metadata.metadata("onnxruntime")["Summary"], flush=True)
        subprocess.run([sys.executable, "-c", "import library; print(library.engine())"], check=True)
    """
    assert run(program, launcher=LAUNCHER) == ["False", "True", "treadle"]


@pytest.mark.parametrize(
    ("command", "code", "message"), [([], 2, "Usage"), (["./absent"], 1, "cannot run"), (["sh", "-c", "exit 7"], 7, "")]
)
def test_the_commands_exit_code(command, code, message):
    done = subprocess.run([*LAUNCHER, *command], capture_output=True, text=True)
    assert done.returncode == code
    assert message in done.stderr


def test_compare_never_compares_treadle_with_itself(run):
    program = """
        import numpy as np

        try:
            print(bool(treadle.compare("model.onnx", [np.float32([1, 2])])))
        except treadle.Error as error:
            print("replaced" in str(error) and "refused")
    """
    assert run(REPLACE, program) == ["refused"]
    assert run("import onnxruntime", REPLACE, program) == ["True"]


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "import onnxruntime.quantization"], ids=["installed", "imported"])
def test_onnx_runtimes_own_tools_calibrate_on_treadle(run, before):
    program = """
        import numpy as np
        import onnxruntime.quantization

        class Reader(onnxruntime.quantization.CalibrationDataReader):
            feeds = [{"x": np.float32([-1, 5])}]

            def get_next(self):
                return self.feeds.pop() if self.feeds else None

        calibrator = onnxruntime.quantization.create_calibrator("model.onnx")
        calibrator.collect_data(Reader())
        print(type(calibrator.infer_session).__module__, calibrator.compute_data()["y"].range_value[1].item())
    """
    assert run(before, REPLACE, program) == ["treadle", "5.0"]
