"""A long compile shows its progress on a terminal, and nowhere else."""

import os
import pty
import subprocess
import sys

import pytest

PROGRAM = """
import sys, time, treadle as td
x = td.input("x", ["n"], "float32")
slow = lambda kernel: time.sleep(float(sys.argv[1])) or kernel
td.compile(td.Graph([x], [x + 1]), passes=[slow])
print("done", file=sys.stderr)
"""


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress(is_terminal):
    ours, theirs = pty.openpty() if is_terminal else os.pipe()
    subprocess.run([sys.executable, "-c", PROGRAM, "1.1"], stderr=theirs, check=True)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    if is_terminal:
        assert b"treadle: compiling kernels" in shown
        assert shown.endswith(b"\r\x1b[Kdone\r\n")
    else:
        assert shown == b"done\n"
