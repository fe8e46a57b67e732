"""What the runtime keeps between calls."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import treadle as td
from forked import in_child

from support import resident_megabytes

X = td.input("x", ("n",))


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
def test_a_steady_stream_of_calls_takes_no_new_pages(place, tmp_path, monkeypatch):
    """In a new process: a forked one takes a fault for each page of its parent's heap that it comes to use."""
    # To catch late uses, AddressSanitizer gives each small allocation and each stack frame new memory.
    reusing = ":quarantine_size_mb=0:thread_local_quarantine_size_kb=0:detect_stack_use_after_return=0"
    monkeypatch.setenv("ASAN_OPTIONS", os.getenv("ASAN_OPTIONS", "") + reusing)
    td.compile(td.Graph([X], [PLACES[place]()])).save(tmp_path / "model.tdl")
    program = """
import numpy, resource, treadle
model, x = treadle.load("model.tdl", threads=1), numpy.ones(600_000, "f4")
for _ in range(2):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(250):
        model(x)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)) < 50
