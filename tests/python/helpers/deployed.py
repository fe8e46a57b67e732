"""Runs saved models with the C example: on this CPU, or on an emulated AArch64 one."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tdl
import treadle as td
from treadle import _runtime
from treadle._running.arrays import EXTRA_DTYPES, numpy_dtype

ROOT = Path(__file__).resolve().parents[3]
IS_X86 = os.uname().machine == "x86_64"
ARM = "aarch64-linux+dotprod+fp16"
LOCAL_MODEL = _runtime.Model


def plain_environment():
    """For programs that were built without sanitizers."""
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def raise_failure(code, message):
    assert code == 1, message
    raise td.Error(message.strip().partition(": ")[2])


def run_program(path, arguments):
    """Returns the lines that it prints."""
    done = subprocess.run([path, *arguments], capture_output=True, text=True, env=plain_environment())
    if done.returncode:
        raise_failure(done.returncode, done.stderr)
    return done.stdout.splitlines()


class Emulator:
    """Like `run_program`, in a process that lasts until a failure."""

    def __init__(self, cpu, architecture="aarch64"):
        build, libraries = ("build-aarch64", "/usr/aarch64-linux-gnu") if architecture == "aarch64" else ("build", "/")
        self._command = [f"qemu-{architecture}", "-cpu", cpu, "-L", libraries, ROOT / build / "tests/emulation/serve"]
        self._process = None

    def __call__(self, arguments):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self._process or subprocess.Popen(self._command, text=True, env=plain_environment(), **pipes)
        self._process, lines = None, []
        print(*arguments, sep="\t", file=process.stdin, flush=True)
        for line in process.stdout:
            if line == "done\n":
                self._process = process
                return lines
            lines.append(line)
        message = process.communicate()[1]
        return raise_failure(process.returncode, message)


@functools.cache
def emulator(cpu="cortex-a76"):
    """By default, a CPU with both extensions."""
    return Emulator(cpu)


def run_saved(example, data, arrays):
    """`example` takes the C example's arguments. A dtype that NumPy lacks comes back as its bits."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = [folder / "model.tdl", folder]
        arguments[0].write_bytes(data)
        for i, array in enumerate(arrays):
            (folder / f"in{i}").write_bytes(array.tobytes())
            arguments += [folder / f"in{i}", ",".join(map(str, array.shape))]
        results = []
        for line, (_, dtype, *_) in zip(example(arguments), _runtime.Image.from_bytes(data).outputs, strict=True):
            stored = f"u{numpy_dtype(dtype).itemsize}" if dtype in EXTRA_DTYPES else dtype
            shape = [int(size) for size in line.split(" ")[0].split(",") if size]
            results.append(np.fromfile(folder / f"{len(results)}.bin", stored).reshape(shape))
        return results


def as_array(given):
    return np.asarray(given[0] if isinstance(given, tuple) else given)


class EmulatedModel:
    """Stands in for `_runtime.Model`."""

    def __init__(self, image):
        self._image = image

    def call(self, arrays):
        return None

    def run(self, inputs, out, timeout, stream, cancellation, allocator):
        assert timeout is None
        assert not stream
        for given, (name, dtype, *_) in zip(inputs, self._image.inputs, strict=True):
            assert (given[1] if isinstance(given, tuple) else as_array(given).dtype.name) == dtype, name
        results = run_saved(emulator(), self._image.to_bytes(), map(as_array, inputs))
        for i, given in enumerate(out):
            if given is not None:
                as_array(given)[...], results[i] = results[i], None
        return results

    def profile(self, inputs):
        """Every kernel of the model, with no times."""
        kernels = tdl.fields(tdl.read(self._image.to_bytes())[0].signature, 4)
        texts = [[text.decode() for number in (1, 3) for text in tdl.fields(kernel, number)] for kernel in kernels]
        return [(name, tuple(nodes), 0.0, 0, 0, "cpu") for name, *nodes in texts]


def model_for_any_cpu(image, *arguments):
    return EmulatedModel(image) if IS_X86 and image.target == "aarch64-linux" else LOCAL_MODEL(image, *arguments)
