"""The `treadle` command of an installed package, which shares one copy of LLVM with the Python API."""

import os
import signal
import sys

from treadle._error import Error
from treadle._native import native
from treadle._ort.replacement import run_replaced
from treadle._running.devices import cuda_homes


def _replace_onnxruntime(command: list[str]) -> None:
    """This command is only in the Python package, since it is for Python programs."""
    if not command or command[0].startswith("-"):
        usage = "Usage: python -m treadle replace-onnxruntime COMMAND [ARGUMENT ...]"
        print(f"{usage}\nRuns a command in which `import onnxruntime` gives Treadle.", file=sys.stderr)
        sys.exit(0 if command[:1] in (["-h"], ["--help"]) else 2)
    # Python ignores this signal, and the command would inherit that.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        run_replaced(command)
    except Error as error:
        sys.exit(f"treadle: {error}")


def _main() -> None:
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    if sys.argv[1:2] == ["replace-onnxruntime"]:
        _replace_onnxruntime(sys.argv[2:])
    sys.exit(native.run_command([os.fsencode(word) for word in sys.argv], cuda_homes()))


if __name__ == "__main__":
    _main()
