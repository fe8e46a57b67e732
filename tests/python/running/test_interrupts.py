"""Timeouts, Ctrl-C and cancellation inside a kernel. Each kernel here would run for minutes or days."""

import signal
import threading

import numpy as np
import pytest
import treadle as td
from forked import in_child

X = td.input("x", ("n",))


def product():
    """Its factors are computed on the fly, so they take no memory."""
    n, k = X.shape[0], td.reduce_axis(X.shape[0] ** 2)
    return td.compute((16, 16), lambda i, j: td.sum(X[(i + k) % n] * X[(j + 2 * k) % n], axis=k))


def convolution():
    return td.nn.conv(X[None, None], np.ones((1, 1, 500_001), "f4"), padding=250_000)


def sum_to_one_value():
    return td.tanh(X[:, None] * X).sum()


def serial_loop():
    def body(out):
        with td.ir.loop(X.shape[0] ** 2):
            out[0] = td.sqrt(out[0] + X[0])

    return td.loops((1,), "float32", body)


def empty_inner_loops():
    def body(out):
        with td.ir.loop(X.shape[0] ** 2), td.ir.loop((X[0] - 1).astype("int64")):
            out[0] = out[0] + 1

    return td.loops((1,), "float32", body)


def uneven_iterations():
    """With two threads, the caller soon has nothing to do but wait for the worker."""

    def body(out):
        with td.ir.loop(2, kind="parallel") as i, td.ir.loop(X.shape[0] ** 2 * i + X.shape[0] * 5):
            out[i] = td.sqrt(out[i] + X[0])

    return td.loops((2,), "float32", body)


def c_function():
    cosine = td.CFunction("libm.so.6", "cosf")
    k = td.reduce_axis(X.shape[0])
    return td.compute(X.shape, lambda i: td.sum(td.call(cosine, X[i] * X[k], dtype="float32"), axis=k))


KERNELS = [product, convolution, sum_to_one_value, serial_loop, empty_inner_loops, uneven_iterations, c_function]
SMALL, HUGE = np.ones(3, "f4"), np.ones(4_000_000, "f4")


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_timeout_or_ctrl_c_stops_a_kernel(kernel, threads):
    model = td.compile(td.Graph([X], [kernel()]), threads=threads)
    expected = model(SMALL)

    def interrupt():
        with pytest.raises(td.Error, match=r"longer than its timeout of 0\.02 s"):
            model.run({"x": HUGE}, timeout=0.02)
        assert np.array_equal(model(SMALL), expected)
        # The signal comes once the call has computed for a while, however busy the machine is.
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            model(HUGE)
        assert np.array_equal(model(SMALL), expected)

    in_child(interrupt, cpu_seconds=4)


def test_a_call_goes_on_after_a_signal_handler_that_returns():
    def body(out):
        with td.ir.loop(2**62) as i, td.ir.when(flag[i % 2] == 0):
            out[0] = out[0] + 1

    flag, seen = td.input("flag", (2,), "int64"), []
    model = td.compile(td.Graph([flag], [td.loops((1,), "int64", body)]))

    def handle(number, frame):
        seen.append(number)
        if len(seen) == 3:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)

    def interrupt():
        signal.signal(signal.SIGVTALRM, handle)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            model([0, 0])
        assert len(seen) == 3

    in_child(interrupt, cpu_seconds=4)


@pytest.mark.parametrize("threads", [1, 2])
def test_loops_that_poll_run_each_iteration_once(threads):
    def body(out):
        with td.ir.loop(2, kind="parallel") as row, td.ir.loop(count[0]) as i:
            out[row] = out[row] + i

    count = td.input("count", (1,), "int64")
    model = td.compile(td.Graph([count], [td.loops((2,), "int64", body)]), threads=threads)
    # Around the length of a chunk, whatever the compiler takes an iteration's work to be.
    for n in [0, 1, *((1 << 20) // work * 2 + more for work in range(1, 12) for more in range(4))]:
        assert model([n]).tolist() == [n * (n - 1) // 2] * 2


def test_another_thread_cancels_a_call():
    from treadle._model import cancelled_by
    from treadle._runtime import Cancellation

    started = threading.Event()
    model = td.compile(td.Graph([X], [serial_loop()]), hooks={"x": lambda x: started.set()})

    def cancel():
        cancellation = Cancellation()
        threading.Thread(target=lambda: started.wait() and setattr(cancellation, "is_set", True)).start()
        with cancelled_by(cancellation), pytest.raises(td.Error, match="the call was cancelled"):
            model._run({"x": HUGE}, None, None)
        assert model._run({"x": SMALL[:1]}, None, None) == [1]

    in_child(cancel, cpu_seconds=4)
