"""The kernels that only GPUs have. The op tests run there too, through the `target` fixture."""

import re
import subprocess
import sys

import devices
import gpu_samples
import numpy as np
import pytest
import treadle as td
from deployed import plain_environment

from support import assert_close, assert_equal, compiled, normal


@pytest.mark.parametrize("name", gpu_samples.SAMPLES)
def test_each_kind_runs_on_the_gpu_and_matches_the_cpu(name, gpu):
    model, feeds = gpu_samples.check(name, gpu)
    assert {row.device for row in model.profile(feeds, runs=1)} == {gpu}


def under_oclgrind(*arguments):
    """It misreads the 3-bit integers that its own optimiser makes, so that is off."""
    checks = ["--data-races", "--check-api", "--build-options", "-cl-opt-disable"]
    command = ["oclgrind", *checks, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=plain_environment() | {"PYTHONPATH": ""})
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), re.sub(r"\d+ warnings? generated.\n", "", done.stderr)


def test_oclgrind_finds_no_race_and_no_stray_access():
    assert under_oclgrind(gpu_samples.__file__, "opencl") == (list(gpu_samples.SAMPLES), "")


def test_oclgrind_does_find_a_race():
    program = """if True:
        import treadle as td
        x = td.input("x", (8,))
        def body(out):
            with td.ir.loop(8, kind="threadIdx.x") as i:
                out[0] = x[i]
        td.compile(td.Graph([x], [td.loops((1,), "float32", body)]), target="opencl")([*range(8)])
    """
    assert "data race" in under_oclgrind("-c", program)[1]


@pytest.mark.parametrize("blocks_at_once", [1, 3, 140])
def test_a_scan_repeats_its_bits_however_its_blocks_overlap(blocks_at_once, gpu, monkeypatch):
    """The emulated driver overlaps them as it is told to. 140 is more than one block looks back at."""
    model, x = compiled(td.cumsum, ("float32", ["n"]), target=gpu), normal(1_700_000)
    first = model(x)
    assert_close(first, np.cumsum(x, dtype="f8").astype("f4"), 1e-6)
    monkeypatch.setenv("EMULATED_BLOCKS", str(blocks_at_once))
    assert_equal(model(x), first)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("shape", [("n",), (2, 2_100_000)])
def test_a_scan_of_long_lines(shape, dtype, gpu):
    """On CUDA, these have the largest tiles."""
    x = (normal(2, 2_100_000) * 4).round().astype(dtype)
    x = x[0, :50_000] if len(shape) == 1 else x
    model = compiled(lambda x: td.cumsum(x, axis=-1), (dtype, shape), target=gpu)
    assert_equal(model(x), x.cumsum(-1))


@pytest.mark.parametrize("shape", gpu_samples.ROW_SHAPES)
def test_a_kernel_sees_its_own_stores(shape, gpu):
    model = td.compile(gpu_samples.beside_their_sums(shape), target=gpu)
    for scale in (100, 1000):
        x = (normal(*shape) * scale).astype("int64")
        assert_equal(model(x)[1], np.c_[x, x.sum(1)])


@pytest.mark.parametrize("shape", [(700, 40, 1300), (2100, 19, 2100), (3000, 33, 30), (9, 300, 9)])
def test_each_shape_of_tile(shape, gpu):
    m, k, n = shape
    a, b = normal(m, k), normal(k, n)
    assert_close(td.jit(lambda a, b: a @ b, target=gpu)(a, b), a @ b)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_a_long_product_with_few_tiles_is_split(dtype, gpu):
    a, b = ((normal(*shape) * 0.7).round().astype(dtype) for shape in [(2, 37, 1536), (1536, 45)])
    x = td.input("x", a.shape, dtype)
    graph = td.Graph([x], [td.maximum(x @ td.constant(b), 3)])
    assert "partial" in devices.source_of(graph, gpu)
    assert_equal(td.compile(graph, target=gpu)(a), np.maximum(a @ b, 3))


def test_the_profile_says_what_ran_on_the_cpu(gpu):
    def add_up(x, places):
        return td.cumsum(td.scatter_elements(np.zeros(10, "f4"), places, x, reduction="add"))

    model = compiled(add_up, ("float32", ["n"]), ("int64", ["n"]), target=gpu)
    x, places = normal(1000), np.arange(1000) % 10
    assert_close(model(x, places), np.cumsum(x.reshape(100, 10).sum(axis=0)))
    devices = [row.device for row in model.profile({"x0": x, "x1": places}, runs=1)]
    assert (devices.count("cpu"), devices[-1]) == (1, gpu)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "uint8"])
def test_vectors_at_any_length_and_alignment(dtype, gpu):
    device, x, y = devices.device_for(gpu), td.input("x", ("n", "m"), dtype), td.input("y", ("n", "m"), dtype)
    graph = td.Graph([x, y], {"z": x * y + x})
    model, size = td.compile(graph, target=gpu), np.dtype(dtype).itemsize
    assert devices.source_of(graph, gpu).count("} Vector;") == 3
    for shape, offset in [((3, 111), 0), ((1, 1), 0), ((5, 256), size), ((0, 4), 0)]:
        a, b = (np.abs(normal(*shape) * scale).round().astype(dtype) for scale in (3, 4))
        z = device.put(a, offset)
        model.run({"x": device.put(a, 2 * offset), "y": device.put(b)}, out={"z": z})
        assert_equal(device.get(z), a * b + a)


def test_vectors_beside_a_broadcast_and_a_guarded_load(gpu):
    x, bias = td.input("x", ("n", 24)), td.input("bias", (24,))
    shifted = td.compute(x.shape, lambda i, j: td.where(i > 0, x[i - 1, j], 0.0) + bias[j])
    graph, values = td.Graph([x, bias], [shifted]), normal(7, 24)
    assert devices.source_of(graph, gpu).count("} Vector;") == 2
    assert_equal(td.compile(graph, target=gpu)(values, values[0]), np.r_[values[:1] * 0, values[:-1]] + values[0])


def test_a_shape_from_data_reads_back_one_number(gpu):
    x, mask = td.input("x", ("n",)), td.input("mask", ("n",), "bool")
    loops = str(td.lower(td.Graph([x, mask], [td.masked_select(x, mask)]), target=gpu))
    assert (loops.count("fetch"), loops.count("copy")) == (1, 0)


def test_callbacks_and_hooks_run_on_the_cpu(gpu):
    def flip(values):
        values[0] = -1

    x, seen = td.input("x", (4,)), []
    doubled = td.compute((4,), lambda i: x[i] * 2, name="doubled")
    called = td.compute((4,), lambda i: td.call(lambda v: seen.append(v) or v + 1, doubled[i], dtype="float32"))
    model = td.compile(td.Graph([x], [td.cumsum(called)]), target=gpu, hooks={"doubled": flip})
    assert (model(np.arange(4, dtype="f4")).tolist(), seen) == ([0, 3, 8, 15], [-1, 2, 4, 6])


def test_a_pass_rewrites_a_gpu_kernel(gpu):
    def negate(kernel):
        return kernel.rewrite(td.ir.Store, lambda s: td.ir.Store(s.buffer, s.indices, -s.value))

    model, x = compiled(lambda x: x + 1, ("float32", ["n"]), target=gpu, passes=[negate]), normal(1000)
    assert_equal(model(x), -(x + 1))
    assert [row.device for row in model.profile({"x0": x}, runs=1)] == [gpu]
