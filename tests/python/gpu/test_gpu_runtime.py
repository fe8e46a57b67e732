"""Memory, streams, files and failures on a GPU."""

import gc
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64

import devices
import numpy as np
import pytest
import treadle as td
from conftest import GPU
from deployed import IS_X86, ROOT
from devices import failure_in_new_process

from support import assert_close, assert_equal, compiled, normal

WEIGHT = normal(24, 40)


def layer(target, **options):
    x = td.input("x", ("n", 24))
    y = x @ td.constant(WEIGHT)
    return td.compile(td.Graph([x], {"y": y, "kept": td.masked_select(x, x > 0)}), target=target, **options)


def check(x, y, kept):
    assert_close(y, x @ WEIGHT)
    assert_equal(kept, x[x > 0])


@pytest.fixture(scope="module", params=[GPU])
def model(request):
    return layer(request.param)


@pytest.fixture
def device(model):
    return devices.device_for(GPU)


def test_host_arrays_of_any_layout_are_copied(model):
    for x in (normal(9, 24), normal(24, 50).T, normal(0, 24), normal(20, 48)[::-1, ::2]):
        check(x, *model(x))
    x, y = normal(7, 24), np.zeros((40, 7), "f4").T
    check(x, y, model.run({"x": x}, out={"y": y})["kept"])


@pytest.mark.parametrize("offset", [0, 4, 256])
def test_results_stay_on_the_gpu_with_their_inputs(model, device, offset):
    batches = [normal(count, 24) for count in (9, 0, 300, 9, 1)]
    results = [model(device.put(x, offset)) for x in batches]
    assert repr(results[0][0]) == f"<float32[9, 40] on {GPU}:0>"
    for x, own in zip(batches, results, strict=True):
        check(x, *map(device.get, own))


def test_a_result_outlives_its_model_and_feeds_another(gpu):
    device, x = devices.device_for(gpu), normal(5, 24)
    y = layer(gpu)(device.put(x))[0]
    gc.collect()
    assert_close(device.get(compiled(lambda y: y + 1, ("float32", [5, 40]), target=gpu)(y)), x @ WEIGHT + 1)


def test_outputs_go_into_the_callers_arrays(gpu):
    device, x = devices.device_for(gpu), normal(30, 30)
    model = td.compile(td.Graph([t := td.input("x", x.shape)], {"y": t.T + 1}), target=gpu)
    for given in (x, device.put(x)):
        y = device.put(x * 0, offset=8)
        assert model.run({"x": given}, out={"y": y})["y"] is y
        assert_equal(device.get(y), x.T + 1)
    assert_equal(model.run({"x": given}, out={"y": x * 0})["y"], x.T + 1)
    assert_equal(device.get(model.run({"x": given}, out={"y": given})["y"]), x.T + 1)


def test_work_takes_its_turn_on_the_callers_stream(model, device):
    streams = [device.new_stream() for _ in range(3)]
    calls = []
    for turn in range(9):
        x, stream = normal(20 + turn % 2, 24) + turn, streams[turn % 3]
        given = device.put(x, stream=stream)
        calls.append((x, given, stream, model.run({"x": given}, stream=stream)))
        assert given.streams == [stream if GPU == "cuda" else None]
    for x, _, stream, results in calls:
        # DLPack has streams only for CUDA, where a result must also be ready for another one.
        check(x, *(device.get(result, None if GPU == "cuda" else stream) for result in results.values()))


@pytest.mark.parametrize("second_has_stream", [False, True])
def test_a_call_waits_for_a_result_of_another_stream(gpu, second_has_stream):
    """The first model has so much work that a call which did not wait would read its result too early."""

    def powers(x):
        for _ in range(8):
            x = x @ x
        return x

    device, x = devices.device_for(gpu), np.eye(128, dtype="f4")
    first, second = (compiled(f, ("float32", x.shape), target=gpu) for f in (powers, lambda x: x + 1))
    given, streams = device.put(x), [device.new_stream(), device.new_stream() if second_has_stream else None]
    second(given)
    (result,) = first.run({"x0": given}, stream=streams[0]).values()
    (result,) = second.run({"x0": result}, stream=streams[1]).values()
    assert_equal(device.get(result), x + 1)


def test_threads_share_a_model(model):
    batches = [normal(count, 24) for count in range(1, 40)]
    with ThreadPoolExecutor(4) as pool:
        for x, results in zip(batches, pool.map(model, batches), strict=True):
            check(x, *results)


def test_saving_loading_and_pickling(model, tmp_path):
    model.save(tmp_path / "first.tdl")
    layer(GPU).save(tmp_path / "second.tdl")
    assert (tmp_path / "first.tdl").read_bytes() == (tmp_path / "second.tdl").read_bytes()
    for loaded in (td.load(tmp_path / "first.tdl"), pickle.loads(pickle.dumps(model))):
        assert repr(loaded).endswith(f"+{GPU}>")
        check(x := normal(6, 24), *loaded(x))


@pytest.mark.skipif(not IS_X86, reason="its host code is for x86-64")
def test_a_saved_model_whose_code_takes_its_weights_as_one_piece():
    x, weight = np.arange(12, dtype="f4").reshape(3, 4), np.arange(32, dtype="f4").reshape(4, 8)
    model = td.load(ROOT / "tests" / "formats" / "1-table-4-opencl.tdl")
    assert_equal(model(x), np.cumsum(x @ weight + np.arange(8, dtype="f4"), axis=1))


def test_arrays_that_cannot_be_used_are_refused(model, device):
    x = normal(6, 24)
    strided, elsewhere = device.put(x), device.put(x)
    strided.managed.strides = (c_int64 * 2)(1, 6)
    elsewhere.managed.id = 99
    for given, message in [
        (strided, 'input "x": an array on a GPU must be row-major'),
        (device.put(x, offset=2), "aligned to its elements"),
        (device.put(x.astype("f8")), 'input "x": expected dtype float32, but got float64'),
        (elsewhere, "has no (GPU|device) number 99"),
    ]:
        with pytest.raises(td.Error, match=message):
            model(given)
    with pytest.raises(td.Error, match=f'input "x": it is in the memory of {GPU}, but the model was compiled for'):
        layer("native")(device.put(x))
    with pytest.raises(td.Error, match="compiled for a CPU, so it takes no stream"):
        layer("native").run({"x": x}, stream=device.stream)
    with pytest.raises(td.Error, match="stream must be an integer"):
        model.run({"x": x}, stream="default")
    check(x, *model(x))


def test_a_failed_check_names_its_value_and_the_next_call_works(gpu):
    model = compiled(lambda x, i: td.nn.softmax(x[i], axis=1), ("float32", [9, 70]), ("int64", ["n"]), target=gpu)
    x, rows = normal(9, 70), np.arange(500) % 9
    with pytest.raises(td.Error, match=r"index 12345678901 .*out of range"):
        model(x, np.where(np.arange(500) == 321, 12345678901, rows))
    assert_close(model(x, rows), np.exp(x[rows]) / np.exp(x[rows]).sum(axis=1, keepdims=True))


def test_running_out_of_device_memory(gpu):
    model = compiled(lambda x: x[:, None] + x, ("float32", ["n"]), target=gpu)
    with pytest.raises(td.Error, match=r"out of memory: .*4000000000000"):
        model(np.zeros(10**6, "f4"))
    assert_equal(model(np.ones(2, "f4")), np.full((2, 2), 2, "f4"))
    with pytest.raises(td.Error, match=r"out of memory: .* limit is 10000"):
        layer(gpu, memory_limit=10000)(normal(90, 24))


def test_no_device(gpu, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OCL_ICD_VENDORS": str(tmp_path), "OCL_ICD_FILENAMES": ""}
    message = "the NVIDIA driver finds no GPU" if gpu == "cuda" else "OpenCL, which finds no device"
    assert message in failure_in_new_process(gpu, **hidden)


def test_no_driver(gpu, tmp_path):
    for name in ("libcuda.so.1", "libOpenCL.so.1"):
        (tmp_path / name).touch()
    message = "there is no NVIDIA driver" if gpu == "cuda" else "OpenCL, which is not installed"
    assert message in failure_in_new_process(gpu, LD_LIBRARY_PATH=f"{tmp_path}:{os.getenv('LD_LIBRARY_PATH', '')}")


def test_a_forked_process_is_refused(gpu):
    assert 'start the process by "spawn"' in failure_in_new_process(
        gpu, "model([1.0]); os.wait() if os.fork() else model([1.0])"
    )


def test_an_unknown_opencl_device_is_named():
    assert 'is "abacus", but the devices are "' in failure_in_new_process("opencl", TREADLE_OPENCL_DEVICE="abacus")


if GPU == "opencl":

    def test_what_opencl_cannot_share(model, device):
        x, other = normal(6, 24), devices.OpenCl()
        with pytest.raises(td.Error, match='input "x": its buffer belongs to another OpenCL context'):
            model.run({"x": other.put(x)}, stream=device.stream)
        with pytest.raises(td.Error, match="must run its commands in order"):
            model.run({"x": x}, stream=device.new_stream(properties=1))
        short = device.put(x)
        short.managed.offset = 4
        with pytest.raises(td.Error, match="its buffer has 577 bytes, too few"):
            model(short)


if GPU == "cuda":

    def test_each_cuda_gpu_runs_its_own_code_and_keeps_no_context(device):
        model, x = layer("cuda+sm_80+sm_90"), normal(6, 24)
        for own in map(devices.Cuda, range(device.count())):
            check(x, *map(own.get, model(own.put(x))))
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(lambda: model(x) and device.has_context()).result()

    def test_cuda_code_for_an_older_or_a_newer_gpu(device):
        last, x = devices.Cuda(device.count() - 1), normal(6, 24)
        check(x, *map(last.get, layer("cuda+sm_75")(last.put(x))))
        with pytest.raises(td.Error, match=r"no code for this GPU; compile it for the target cuda\+sm_"):
            layer("cuda+sm_121")(x)

    def test_a_host_pointer_is_not_taken_for_cuda_memory(model, device):
        given = device.put(x := normal(6, 24))
        given.managed.data = x.ctypes.data
        with pytest.raises(td.Error, match='input "x": its data is not in the memory of CUDA\'s GPU 0'):
            model(given)

    def test_cuda_memory_stays_flat_and_is_given_back(device):
        gc.collect()
        model = layer("cuda")
        model(normal(300, 24))
        before = device.free_bytes()
        for count in range(1, 300, 7):
            model(normal(count, 24))
        assert device.free_bytes() > before - (4 << 20)
        del model
        gc.collect()
        assert device.free_bytes() >= before
