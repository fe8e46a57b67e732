"""Toolkits, drivers, graph capture and callers' allocators. Without TREADLE_TEST_GPU=cuda there are no tests here."""

import gc
import time
from ctypes import c_void_p

import devices
import numpy as np
import pytest
import treadle as td
from conftest import GPU
from devices import IS_EMULATED, failure_in_new_process

from support import assert_close, assert_equal, compiled, model_of, node, normal

__test__ = GPU == "cuda"
WEIGHT = normal(300, 300)
only_emulated = pytest.mark.skipif(not IS_EMULATED, reason="it changes the stand-in's version and GPUs")


@pytest.fixture
def device():
    return devices.device_for("cuda")


def layer():
    return compiled(
        lambda x: td.cumsum(td.reshape(x @ td.constant(WEIGHT), (-1,))), ("float32", ["n", 300]), target="cuda"
    )


def expected_of(x):
    return np.cumsum(x @ WEIGHT, dtype="f8").astype("f4")


@only_emulated
def test_ptx_that_is_too_new_for_the_driver():
    assert failure_in_new_process("cuda", EMULATED_DRIVER="13000") == ""
    message = failure_in_new_process("cuda+sm_75", EMULATED_DRIVER="13000")
    assert "newer than this driver, which is for CUDA 13.0; compile it for the target cuda+sm_86" in message
    assert "with this driver, which is for CUDA 12.4" in failure_in_new_process("cuda", EMULATED_DRIVER="12040")


@only_emulated
def test_gpus_that_nvrtc_does_not_know():
    for gpus in ("90,70", "90,61", "130,130"):
        assert failure_in_new_process("cuda", EMULATED_GPUS=gpus) == ""
    for target, gpus in [("cuda", "70,70"), ("cuda+sm_70+sm_90", "90,90")]:
        assert "and not for sm_70; set CUDA_HOME to a toolkit of CUDA 12" in failure_in_new_process(
            target, EMULATED_GPUS=gpus
        )


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_graph_replays_calls_and_outlives_their_model(is_warm, device):
    model, stream, given = layer(), device.new_stream(), device.put(normal(20, 300))
    if is_warm:
        model.run({"x0": given}, stream=stream)
    with device.capturing(stream) as graph:
        results = [model.run({"x0": given}, stream=stream) for _ in range(2)]
    # A larger call would free the arena, if it shared that with the graph.
    model.run({"x0": device.put(normal(90, 300))}, stream=stream)
    del model
    gc.collect()
    layer()(normal(20, 300) + 9)
    for turn in range(2):
        device.overwrite(given, x := normal(20, 300) + turn)
        device.replay(graph)
        for (result,) in map(dict.values, results):
            assert_close(device.get(result), expected_of(x))


def test_a_capture_survives_frees_and_calls_on_other_streams(device):
    model, stream, given = layer(), device.new_stream(), device.put(x := normal(20, 300))
    doomed = layer()
    garbage = [doomed, doomed(given), doomed.run({"x0": given}, stream=device.stream)]
    del doomed
    with device.capturing(stream):
        garbage.clear()
        gc.collect()
        assert_close(model(x), expected_of(x))


def test_the_memory_of_a_graph_is_given_back(device):
    small, x = compiled(lambda x: x + 1, ("float32", [1]), target="cuda"), np.ones(1, "f4")
    model = compiled(lambda x: x[:, None] + x, ("float32", [4096]), target="cuda")
    stream, given = device.new_stream(), device.put(normal(4096))
    small(x)
    before = device.free_bytes()
    with device.capturing(stream) as graph:
        model.run({"x0": given}, stream=stream)
    del model
    gc.collect()
    small(x)
    assert device.free_bytes() <= before - (60 << 20)
    device.call("cuGraphExecDestroy", graph)
    # The driver tells of that on another thread, in its own time.
    for _ in range(600):
        small(x)
        if device.free_bytes() > before - (32 << 20):
            return
        time.sleep(0.1)
    pytest.fail("the graph's memory is still held")


def test_what_a_graph_cannot_repeat_is_refused_and_the_capture_goes_on(device):
    stream, given, x, total = device.new_stream(), device.put(normal(9)), td.input("x0", (9,)), td.input("total", (9,))
    plain = td.compile(td.Graph([x], [x + 1]), target="cuda")
    counter = td.compile(td.Graph([x, total], {"y": x + 1, "next": x + total}), target="cuda", state={"total": "next"})
    noise = td.compile(model_of([node("RandomUniformLike", "x0")], {"x0": (9,)}), target="cuda")
    cases = [
        (td.compile(td.Graph([x], [x[x > 0]]), target="cuda"), given, None, "a shape that depends on data"),
        (plain, normal(9), None, "copies to or from the host"),
        (plain, given, 9, "for a timeout"),
        (counter.start(), given, None, "changes a state"),
        (noise, given, None, "draws random numbers"),
    ]
    with device.capturing(stream) as graph:
        for model, array, timeout, cause in cases:
            with pytest.raises(td.Error, match=f"cannot be captured in a CUDA graph, since it .*{cause}"):
                model.run({"x0": array}, stream=stream, timeout=timeout)
        (result,) = plain.run({"x0": given}, stream=stream).values()
    device.replay(graph)
    assert_equal(device.get(result), normal(9) + 1)


@only_emulated
@pytest.mark.parametrize("name", ["cuCtxSynchronize", "cuStreamGetId", "cuStreamSynchronize", "cuMemAlloc_v2"])
def test_the_stand_in_refuses_what_breaks_a_capture(name, device):
    stream, answer = c_void_p(device.new_stream()), (c_void_p * 1)()
    arguments = (answer, c_void_p(64)) if "Mem" in name else (stream, answer)
    with pytest.raises(AssertionError, match="cuStreamEndCapture"), device.capturing(stream.value):
        device.call(name, *arguments)


def test_results_come_from_the_callers_allocator(device, monkeypatch):
    class Allocator(dict):
        """As for PyTorch's tensors, which need a card."""

        def __call__(self, output, shape):
            self[output] = device.put(np.zeros(shape, "f4"))
            return self[output].managed.data

        def __bool__(self):
            return True

        finish = dict.copy

    monkeypatch.setattr("treadle._model.allocator_for", lambda *_: Allocator())
    x, total, values = td.input("x", (9,)), td.input("total", (9,)), normal(9)
    outputs = {"kept": x[x > 0], "next": x + total, "none": x[x > 99], "given": x * 2, "sum": total + 1}
    state = td.compile(td.Graph([x, total], outputs), target="cuda", state={"total": "next"}).start()
    for turn in range(2):
        out = {"given": device.put(values)}
        results = state.run({"x": device.put(values)}, out=out, stream=device.stream)
        assert {type(result) for result in results.values()} == {devices.Array}
        assert results["given"] is out["given"]
        expected = [values[values > 0], values[:0], values * 2, values * turn + 1]
        for result, own in zip(results.values(), expected, strict=True):
            assert_equal(device.get(result), own)
