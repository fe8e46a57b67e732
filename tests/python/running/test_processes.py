"""Living beside other threads and libraries in one process."""

import os
import subprocess
import sys
import threading

import numpy as np
import treadle as td
from forked import in_child

from support import compiled

# Fails a child that is stuck. No amount of load makes one of these compiles take so long.
STUCK_SECONDS = 120


def test_a_child_that_is_forked_during_a_compile_can_compile():
    def compile_and_run(size):
        assert compiled(lambda x: td.tanh(x) * 0 + size, ("float32", (size,)))(np.ones(size, "f4"))[0] == size

    def keep_compiling():
        while not stop.is_set():
            compile_and_run(2)

    stop = threading.Event()
    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(40):
            in_child(lambda: compile_and_run(3), wall_seconds=STUCK_SECONDS)
    finally:
        stop.set()
        thread.join()


def test_the_gil_is_released_during_a_run():
    """The kernel wakes another Python thread, and waits for its answer."""
    (asked, ask), (answered, answer) = os.pipe(), os.pipe()
    write, read = (td.CFunction("libc.so.6", name) for name in ("write", "read"))

    def body(out):
        td.ir.emit(td.call(write, ask, out[:].pointer, 1))
        td.ir.emit(td.call(read, answered, out[:].pointer, 1))

    model = td.compile(td.Graph([], [td.loops((1,), "uint8", body)]))

    def talk():
        threading.Thread(target=lambda: os.read(asked, 1) and os.write(answer, b"\x07")).start()
        assert model() == 7

    in_child(talk, wall_seconds=STUCK_SECONDS)


def test_openmps_binding_of_the_main_thread_does_not_bind_the_workers():
    program = """
import os
cpus = os.sched_getaffinity(0)
import treadle as td
x = td.input("x", (1,))
graph = td.Graph([x], [x + 1])
threads = td.compile(graph)._native.threads
import torch
torch.ones(1_000_000).sum()
assert len(os.sched_getaffinity(0)) < len(cpus) or threads == 1
assert td.compile(graph)._native.threads == threads
before = set(os.listdir("/proc/self/task"))
model = td.compile(graph, threads=3)
workers = set(os.listdir("/proc/self/task")) - before
while not all(os.sched_getaffinity(int(worker)) == cpus for worker in workers):
    os.sched_yield()
"""
    environment = os.environ | {"OMP_PROC_BIND": "true"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True, timeout=STUCK_SECONDS)
