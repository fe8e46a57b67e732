"""What the runtime keeps between calls."""

import gc
import resource
import threading

import numpy as np
import pytest
import treadle as td
from forked import in_child

X = td.input("x", ("n",))


def resident_megabytes():
    with open("/proc/self/statm") as sizes:
        return int(sizes.read().split()[1]) * resource.getpagesize() / 1e6


def in_scratch():
    def body(out):
        with td.ir.loop(2, kind="parallel") as i:
            own = td.ir.alloc(X.shape, "float32")
            own[X[0].astype("int64")] = X[0]
            out[i] = own[1]

    return td.loops((2,), "float32", body)


PLACES = {"an output": lambda: X + 1, "the arena": lambda: td.cumsum(X).max(), "scratch": in_scratch}


@pytest.mark.parametrize("place", PLACES)
def test_small_calls_give_back_what_a_large_one_took(place):
    model = td.compile(td.Graph([X], [PLACES[place]()]), threads=2)

    def serve():
        large, small = np.ones(20_000_000, "f4"), np.ones(10, "f4")
        expected = model(small)
        before = resident_megabytes()
        model(large)
        for _ in range(3000):
            model(small)
        assert resident_megabytes() < before + 20
        assert np.array_equal(model(small), expected)

    in_child(serve)


def test_the_arenas_of_a_burst_of_calls_go_too():
    meeting = threading.Barrier(3)

    def meet(total):
        if total > 10:
            meeting.wait()

    model = td.compile(td.Graph([X], [td.cumsum(X).max().named("total")]), hooks={"total": meet})

    def serve():
        large, small = np.ones(10_000_000, "f4"), np.ones(10, "f4")
        before = resident_megabytes()
        callers = [threading.Thread(target=model, args=[large]) for _ in range(3)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, callers))
        for _ in range(500):
            model(small)
        assert resident_megabytes() < before + 20

    in_child(serve)


@pytest.mark.parametrize("place", PLACES)
def test_a_steady_stream_of_calls_takes_no_new_pages(place):
    model, x = td.compile(td.Graph([X], [PLACES[place]()]), threads=1), np.ones(600_000, "f4")

    def serve():
        gc.disable()  # It would write to the pages that the child shares with its parent.
        for _ in range(250):
            model(x)
        # The heap of a forked child takes a few dozen faults by itself.
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(250):
            model(x)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt < before + 150

    in_child(serve)
