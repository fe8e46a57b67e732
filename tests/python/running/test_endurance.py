"""What a server puts a model through. Each job runs in a process of its own, to be measured, forked or signalled."""

import ctypes
import gc
import os
import pickle
import resource
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import treadle as td

JOBS = {}


def job(function):
    JOBS[function.__name__] = function
    return function


def usage():
    """Resident megabytes, descriptors, mappings and threads."""
    gc.collect()
    with open("/proc/self/statm") as sizes, open("/proc/self/maps") as maps:
        megabytes = int(sizes.read().split()[1]) * resource.getpagesize() / 1e6
        return np.array(
            [megabytes, len(os.listdir("/proc/self/fd")), len(list(maps)), len(os.listdir("/proc/self/task"))]
        )


def heap_bytes():
    """What malloc has handed out and not got back. It shows leaks that are too small to move the resident size."""

    class Statistics(ctypes.Structure):
        _fields_ = [("before", ctypes.c_size_t * 7), ("uordblks", ctypes.c_size_t), ("after", ctypes.c_size_t * 2)]

    process = ctypes.CDLL(None)
    if sanitized := getattr(process, "__sanitizer_get_current_allocated_bytes", None):
        sanitized.restype = ctypes.c_size_t
        return sanitized()
    process.mallinfo2.restype = Statistics
    return process.mallinfo2().uordblks


WEIGHT = (np.arange(64 * 48, dtype="f4") % 7 - 3).reshape(64, 48)


def selector(**options):
    x = td.input("x", ("n", 64))
    y = x @ WEIGHT
    return td.compile(td.Graph([x], [y, td.masked_select(y, y > 0)]), **options)


ROWS = (np.arange(900 * 64, dtype="f4") % 11 - 5).reshape(900, 64)
PRODUCTS = np.einsum("ik,kj->ij", ROWS, WEIGHT)


def check_call(model, start, count):
    product, positive = model(ROWS[start : start + count])
    expected = PRODUCTS[start : start + count]
    assert np.array_equal(product, expected)
    assert np.array_equal(positive, expected[expected > 0])


@job
def eight_threads_share_a_model():
    model = selector(threads=2)

    def serve(seed):
        for start, size in np.random.default_rng(seed).integers(0, 100, (1250, 2)):
            check_call(model, start, size * 8 if start < 5 else size)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(24)))
        warm = usage()
        list(pool.map(serve, range(24, 80)))
        assert usage()[0] < warm[0] + 8, (warm, usage())


@job
def a_thousand_compiles_leak_nothing():
    def compile_and_drop(i):
        x = td.input("x", (3,), "int64")
        assert td.compile(td.Graph([x], [x + i]), threads=1 + i % 3)([1, 2, 3])[0] == i + 1

    for i in range(200):
        compile_and_drop(i)
    warm, warm_heap = usage(), heap_bytes()
    for i in range(1000):
        compile_and_drop(i)
    assert (usage() - warm <= [3, 0, 8, 0]).all(), (warm, usage())
    # LLVM keeps a list node for each file that the linker ever made, four for a compile.
    assert heap_bytes() - warm_heap < 400_000


@job
def a_model_works_after_a_fork_whatever_other_threads_do():
    model, stop = selector(threads=2), threading.Event()

    def keep_busy():
        while not stop.is_set():
            check_call(model, 0, 800)

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(keep_busy) for _ in range(2)]
        try:
            for i in range(60):
                if (child := os.fork()) == 0:
                    code = 1
                    try:
                        signal.alarm(60)
                        check_call(model, i, 800)
                        assert usage()[3] == 2
                        check_call(selector() if i == 0 else pickle.loads(pickle.dumps(model)), i, 800)
                        code = 0
                    finally:
                        os._exit(code)
                assert os.waitpid(child, 0)[1] == 0
        finally:
            stop.set()
    assert [future.result() for future in busy] == [None, None]


def interrupt_after(cpu_seconds):
    """As Ctrl-C does. A busy machine does not move the point in the work at which it comes."""
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)


def endless_loop(body):
    import onnx.parser

    result = "z" if body else "a"
    return onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 20]>
        g (bool go, float[2] x) => (float[2] y) {{
            y = Loop("", go, x) <body = b (int64 i, bool c, float[2] a) => (bool c, float[2] {result}) {{ {body} }}>
        }}""")


@job
def ctrl_c_and_timeouts_stop_an_endless_loop():
    x = np.ones(2, "f4")
    for body in ("z = Neg(a)", "z = Identity(a)", ""):
        model = td.compile(endless_loop(body))
        for call in (model, lambda go, x, model=model: model.run({"go": go, "x": x}, timeout=1e6)):
            interrupt_after(0.1)
            with pytest.raises(KeyboardInterrupt):
                call(np.array(True), x)
        with pytest.raises(td.Error, match="timeout"):
            model.run({"go": True, "x": x}, timeout=0.01)
        assert np.array_equal(model(False, x), x)


@job
def ctrl_c_stops_a_compile():
    from support import model_of, node

    nodes = [node("MatMul", f"v{i} w{i}", f"v{i + 1}") for i in range(8, 400)]
    weights = {f"w{i}": np.ones((i, i + 1), "f4") for i in range(8, 400)}
    source = model_of(nodes, {"v8": ("n", 8)}, "v400", weights).SerializeToString()
    check_call(selector(), 0, 5)
    with tempfile.TemporaryDirectory() as cache:
        os.environ |= {"TREADLE_CACHE_DIR": cache, "TREADLE_CACHE_MB": "1000"}
        interrupt_after(0.3)
        with pytest.raises(KeyboardInterrupt):
            td.compile(source)
        # A compile that had gone on to its end would have left an entry.
        assert not os.listdir(cache)
    check_call(selector(), 0, 5)


@job
def a_compile_leaves_the_programs_signal_handlers_alone():
    received = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: received.append(number))
        check_call(selector(), 0, 5)
        signal.raise_signal(number)
        assert received.pop() == number


@job
def running_out_of_memory_is_an_error():
    x = td.input("x", ("n",))
    outer, sorter = (
        td.compile(td.Graph([x], [y])) for y in (x[:, None] * x, td.sort((x[:, None] * x).reshape(-1))[:1])
    )
    weights = td.constant(np.ones(10**8, "f4"))
    with open("/proc/self/statm") as sizes:
        cap = int(sizes.read().split()[0]) * resource.getpagesize() + (300 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for model in (outer, sorter):
        for size in (20_000, 3_000_000):
            with pytest.raises(td.Error, match="out of memory"):
                model(np.ones(size, "f4"))
        assert model(np.full(1, 3, "f4")).item() == 9
    with pytest.raises(td.Error, match="out of memory"):
        td.compile(td.Graph([x], [x + weights]))


@job
def a_process_that_may_start_no_threads_still_compiles():
    # No stack of this size can be mapped, so each new thread is refused, as at a container's limit.
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
    assert libc.pthread_setattr_default_np(attributes) == 0
    with pytest.raises(RuntimeError, match="can't start new thread"):
        threading.Thread().start()
    os.environ["TREADLE_CACHE_MB"] = "0"
    check_call(selector(threads=1), 0, 800)


@pytest.mark.parametrize("name", JOBS)
def test_job(name):
    done = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    JOBS[sys.argv[1]]()
