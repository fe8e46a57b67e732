"""Libraries that wrap ONNX Runtime, unedited, with Treadle in its place and without.

ONNX Runtime has its arena on, and is timed with and without spinning threads; the faster counts. Both engines get the
threads that the library asks for. Run this file to print the table for some programs without publishing it.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from timing import print_table, relative_error, sample_side_by_side

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parent / "build" / "programs" / "bin" / "python"

# By the name of each in program_workloads.py.
PROGRAMS = {
    "fastembed": "fastembed: MiniLM on 32 paragraphs",
    "rapidocr": "RapidOCR: a page of 6 lines",
    "piper": "piper-tts: a sentence",
    "magika": "Magika: 8 files",
    "faster_whisper": "faster-whisper's VAD: a minute of sound, 1 thread",
    "optimum": "Optimum's `ORTModel`: MiniLM on 8 paragraphs",
    "optimum_bound": "The same with I/O binding",
}


def write_inputs(name: str, folder: Path) -> None:
    """The one input that a workload cannot make alike on both engines: speech, with pauses."""
    if name == "faster_whisper":
        import real_inputs

        spoken = np.concatenate([real_inputs.sound(), np.zeros(3 * 16000)])
        np.save(folder / "speech.npy", np.resize(spoken, 60 * 16000).astype("f4"))


class Program:
    """A workload in a process of its own. It has run once, and has `results`."""

    def __init__(
        self, name: str, folder: Path, *, on_treadle: bool, spinning: str | None = None, python: Path = PYTHON
    ) -> None:
        if not python.exists():
            raise FileNotFoundError(f"{python} is missing; `make build/programs/done` installs it")
        launcher = [str(python), "-m", "treadle", "replace-onnxruntime"] if on_treadle else []
        command = [*launcher, str(python), str(HERE / "program_workloads.py"), name, str(folder)]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [*command, *([spinning] if spinning else [])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"},
        )
        answer = json.loads(self._read_line())
        self.start_seconds, self.loaded_onnxruntime = answer["start"], answer["loaded_onnxruntime"]
        self.results = dict(np.load(answer["results"]))
        self.session_seconds: list[float] = []  # The median of each round.

    def _read_line(self) -> str:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            raise RuntimeError(f"{self._process.args!r} failed:\n{self._log.read()[-4000:]}")
        return line

    def sample(self, seconds: float) -> list[float]:
        print(seconds, file=self._process.stdin, flush=True)
        whole, inside = json.loads(self._read_line())
        self.session_seconds.append(statistics.median(inside))
        return list(whole)

    def close(self) -> None:
        self._process.communicate()
        self._log.close()


def require_same_results(ours: Program, theirs: Program) -> None:
    """Floats may differ by rounding. Text, labels and positions may not."""
    if ours.loaded_onnxruntime or not theirs.loaded_onnxruntime:
        raise SystemExit("a program did not run on the engine that it was meant to")
    for key, expected in theirs.results.items():
        actual = ours.results[key]
        if actual.shape != expected.shape or (expected.dtype.kind != "f" and (actual != expected).any()):
            raise SystemExit(f"wrong result: the {key} are {actual}, not {expected}")
        if expected.dtype.kind == "f":
            relative_error(actual, expected)


def measure(name: str) -> list[object]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_inputs(name, Path(folder))
        engines = {
            engine: stack.enter_context(
                contextlib.closing(Program(name, Path(folder), on_treadle=engine == "treadle", spinning=spinning))
            )
            for engine, spinning in {"spinning": "1", "sleeping": "0", "treadle": "1"}.items()
        }
        require_same_results(engines["treadle"], engines["spinning"])
        times = sample_side_by_side({engine: each.sample for engine, each in engines.items()}, 7, 0.25)
    best = min(("spinning", "sleeping"), key=lambda engine: times[engine].median)
    rounds = zip(engines[best].session_seconds, engines["treadle"].session_seconds, strict=True)
    ratios = times[best].over(times["treadle"]), statistics.median(theirs / ours for theirs, ours in rounds)
    starts = f"{engines['sleeping'].start_seconds:.1f}, {engines['treadle'].start_seconds:.1f}"
    return [PROGRAMS[name], times[best], times["treadle"], *(f"{ratio:.2f}x" for ratio in ratios), starts]


def programs(names: Sequence[str] = ()) -> None:
    header = ["Program", "ONNX Runtime, ms", "Treadle, ms", "Ratio", "In sessions alone", "First result of each, s"]
    print_table("programs", header, [measure(name) for name in names or PROGRAMS], publish=not names)


if __name__ == "__main__":
    os.environ["TREADLE_CACHE_MB"] = "0"
    programs(sys.argv[1:] or list(PROGRAMS))
