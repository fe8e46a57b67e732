import os
import zlib

import deployed
import local_cluster
import pytest

# Some tests start Python processes, which need the helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(deployed.__file__), os.getenv("PYTHONPATH")]))
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.update(local_cluster.ENVIRONMENT)
# Every test compiles for real. The cache's own tests switch it back on.
os.environ["TREADLE_CACHE_MB"] = "0"
# On a GPU, PyTorch is an oracle only if it multiplies in full float32.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"


LOCAL_TARGETS = ["native", "x86-64-v3"] if deployed.IS_X86 else ["native"]

# With the kernels of CPUs that have dot products or wider registers, spelled out where this one has not.
CPUS = ["native", "native+_dots", "x86-64-v3+_wide", "x86-64-v3+_wide+_dots", deployed.ARM]

# The kind of GPU that the tests run on.
GPU = os.environ.get("TREADLE_TEST_GPU", "opencl")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests, and sample the long suites")


def is_in_quick_run(item):
    """A case's name decides, so the sample is the same everywhere, and stays as other cases come and go."""
    sample = item.get_closest_marker("sample")
    return not item.get_closest_marker("slow") and (
        not sample or zlib.crc32(item.name.encode()) < sample.args[0] * 2**32
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_in_quick_run(item)])
        items[:] = filter(is_in_quick_run, items)


@pytest.fixture(params=[GPU])
def gpu(request):
    return request.param


@pytest.fixture(params=LOCAL_TARGETS)
def local_target(request):
    """For what is too large to emulate."""
    return request.param


@pytest.fixture
def emulation(monkeypatch):
    """Makes models for AArch64 run under QEMU."""
    monkeypatch.setattr("treadle._runtime.Model", deployed.model_for_any_cpu)


@pytest.fixture(params=CPUS)
def any_cpu(request, emulation):
    return request.param


@pytest.fixture(params=LOCAL_TARGETS + [deployed.ARM] * deployed.IS_X86 + [GPU])
def target(request, emulation):
    return request.param
