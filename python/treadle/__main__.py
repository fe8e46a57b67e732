"""The `treadle` command of an installed package, which shares one copy of LLVM with the Python API."""

import os
import signal
import sys

from treadle._native import native
from treadle._running.devices import cuda_homes


def _main() -> None:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    sys.exit(native.run_command([os.fsencode(word) for word in sys.argv], cuda_homes()))


if __name__ == "__main__":
    _main()
