"""Runs saved models with the C example: on this CPU, or on an emulated AArch64 one."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tdl
import treadle as td
from treadle import _arrays, _runtime

ROOT = Path(__file__).resolve().parents[2]
IS_X86 = os.uname().machine == "x86_64"
ARM = "aarch64-linux+dotprod+fp16"
LOCAL_MODEL = _runtime.Model


def plain_environment():
    """For programs that were built without sanitizers."""
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def emulator(cpu="cortex-a76"):
    """The oldest Cortex with both extensions, by default."""
    return [
        "qemu-aarch64",
        "-cpu",
        cpu,
        "-L",
        "/usr/aarch64-linux-gnu",
        ROOT / "build-aarch64/examples/deploy/run_model",
    ]


def run_saved(command, data, arrays):
    """NumPy's lacking dtypes come back as their bits."""
    with tempfile.TemporaryDirectory() as name:
        folder, arguments = Path(name), []
        (folder / "model.tdl").write_bytes(data)
        for i, array in enumerate(arrays):
            (folder / f"in{i}").write_bytes(array.tobytes())
            arguments += [folder / f"in{i}", ",".join(map(str, array.shape))]
        command = [*command, folder / "model.tdl", folder, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=plain_environment())
        assert done.returncode in (0, 1), done.stderr
        if done.returncode:
            raise td.Error(done.stderr.strip().partition(": ")[2])
        results = []
        for i, (line, output) in enumerate(
            zip(done.stdout.splitlines(), _runtime.Image.from_bytes(data).outputs, strict=True)
        ):
            dtype = _arrays.numpy_dtype(output[1])
            values = np.fromfile(
                folder / f"{i}.bin", f"u{dtype.itemsize}" if output[1] in _arrays.EXTRA_DTYPES else dtype
            )
            results.append(values.reshape([int(size) for size in line.split(" ")[0].split(",") if size]))
        return results


class EmulatedModel:
    """Stands in for `_runtime.Model`."""

    def __init__(self, image):
        self._image = image

    def call(self, arrays):
        return None

    def run(self, inputs, out, timeout):
        assert (out, timeout) == ([], None)
        arrays = [np.asarray(array[0] if isinstance(array, tuple) else array) for array in inputs]
        for array, given, (name, dtype, *_) in zip(arrays, inputs, self._image.inputs, strict=True):
            assert (given[1] if isinstance(given, tuple) else array.dtype.name) == dtype, name
        return run_saved(emulator(), self._image.to_bytes(), arrays)

    def profile(self, inputs):
        """Every kernel of the model, with no times."""
        kernels = tdl.fields(tdl.read(self._image.to_bytes())[0].signature, 4)
        texts = [[text.decode() for number in (1, 3) for text in tdl.fields(kernel, number)] for kernel in kernels]
        return [(name, tuple(nodes), 0.0, 0, 0) for name, *nodes in texts]


def model_for_any_cpu(image, *arguments):
    return EmulatedModel(image) if IS_X86 and image.target == "aarch64-linux" else LOCAL_MODEL(image, *arguments)
