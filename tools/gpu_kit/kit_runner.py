"""Checks and times Treadle on this machine's GPU, and writes one report.

It needs x86-64 Linux, and Python 3.12 with NumPy, onnx and PyTorch. For CUDA it also needs a toolkit and a driver. It
installs nothing, and uses no network.
"""

import argparse
import contextlib
import ctypes
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORES = len(os.sched_getaffinity(0))

# A test of these reads how much memory the GPU has free, so nothing may run beside it.
ALONE = "given_back"
GPU_TESTS = [
    f"tests/python/gpu/test_gpu_{name}.py"
    for name in ("kernels", "runtime", "cuda", "cuda_torch", "sorting", "features", "schedules")
]

DESCRIBE = """
import numpy, onnx, torch
print("NumPy", numpy.__version__, "onnx", onnx.__version__, "PyTorch", torch.__version__)
print("PyTorch's GPU:", torch.cuda.get_device_name() if torch.cuda.is_available() else "none")
"""
FIRST_CALL = """
import sys, treadle as td
x = td.input("x", ("n",))
model = td.compile(td.Graph([x], [td.cumsum(x)]), target=sys.argv[1])
assert model([1, 2, 3]).tolist() == [1, 3, 6]
print(model, "is right")
"""


def can_load(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def tail(text: str, lines: int) -> str:
    return "\n".join(line[:300] for line in text.rstrip().splitlines()[-lines:])


class Job:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command: Sequence[str], folder: Path, environment: dict[str, str]) -> None:
        descriptor, name = tempfile.mkstemp(".log", dir=folder)
        self.log = Path(name)
        self.process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment | {"KIT_LOG": name},
            stdin=subprocess.DEVNULL,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
        )
        os.close(descriptor)

    def stop(self) -> None:
        """It does not wait, since a process that is stuck in a driver may never end."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)


class Kit:
    def __init__(self, folder: Path, target: str, report: Path) -> None:
        self.folder, self.target, self._report = folder, target, report
        self.python = sys.executable
        self.failures: list[str] = []
        self.unfinished: list[str] = []
        self.is_small = True
        self.patience = 60  # The seconds after which a test counts as hung.
        paths = [folder / each for each in ("python", "packages", "tools/gpu_kit", "tests/python/helpers")]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "TREADLE_TEST_GPU": target,
            "TREADLE_CACHE_MB": "0",
            "ORT_DISABLE_TELEMETRY": "1",
            "TMPDIR": str(folder / "tmp"),
        }
        (folder / "tmp").mkdir()
        report.write_text("")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with self._report.open("a") as file:
            print(text, file=file)

    def attempt(self, command: Sequence[str], end: float) -> tuple[int | None, str]:
        """Its exit status, or None if it was stopped at the time `end`; and its output."""
        job = Job(command, self.folder, self.environment)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.process.wait(max(end - time.monotonic(), 0))
            return job.process.returncode, job.log.read_text(errors="replace")
        finally:
            job.stop()

    def show(self, name: str, command: Sequence[str], end: float) -> str:
        status, output = self.attempt(command, end) if time.monotonic() < end else (None, "")
        ending = "" if status == 0 else "stopped: out of time" if status is None else f"FAILED with status {status}"
        self.say(f"### {name}\n\n```\n" + "\n".join(filter(None, [tail(output, 60), ending])) + "\n```\n")
        if status != 0:
            (self.unfinished if status is None else self.failures).append(name)
        return output

    def find_libraries(self, end: float, forces_own: bool) -> None:
        """Uses the machine's own where they are new enough. If not, Python runs on the kit's C library."""
        carried, missing = self.folder / "lib", self.folder / "missing"
        missing.mkdir()
        for library in carried.glob("lib*"):
            if not can_load(library.name):
                (missing / library.name).symlink_to(library)
        self.environment["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.getenv("LD_LIBRARY_PATH"), str(missing)]))
        if not forces_own and self.attempt([self.python, "-c", "import treadle._compiler"], end)[0] == 0:
            return
        self.say("The C and C++ libraries are the kit's own.\n")
        loader, libraries, python = (shlex.quote(str(p)) for p in (next(carried.glob("ld-*")), carried, sys.executable))
        wrapper = self.folder / "python-on-own-libc"
        wrapper.write_text(f'#!/bin/sh\nexec {loader} --library-path {libraries}:"$LD_LIBRARY_PATH" {python} "$@"\n')
        wrapper.chmod(0o755)
        self.python = self.environment["KIT_PYTHON"] = str(wrapper)

    def describe(self, end: float) -> None:
        cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
        self.say(f"Treadle {(self.folder / 'commit').read_text()} on {self.target}, Python {platform.python_version()}")
        self.say(f"{platform.platform()}, {CORES} cores of {cpu.partition(': ')[2]}\n")
        if self.target == "cuda" and shutil.which("nvidia-smi"):
            query = "--query-gpu=name,compute_cap,memory.total,driver_version"
            self.show("GPUs", ["nvidia-smi", query, "--format=csv"], end)
        packages = self.show("Packages", [self.python, "-c", DESCRIBE], end)
        self.is_small = self.target != "cuda" or "PyTorch's GPU: none" in packages
        self.show("A first call", [self.python, "-c", FIRST_CALL, self.target], end)

    def run_tests(self, name: str, arguments: list[str], end: float, workers: int, under: Sequence[str] = ()) -> None:
        """A worker that ends is replaced, as long as it had started a test and others are left."""
        results = Path(tempfile.mkdtemp(dir=self.folder))
        environment = self.environment | {
            "KIT_RESULTS": str(results),
            "KIT_PATIENCE": str(self.patience * (3 if under else 1)),
        }
        options = ["-p", "kit_worker", "-p", "no:faulthandler", "-p", "no:cacheprovider", "-q", "--tb=short", "--quick"]
        command = [*under, self.python, "-m", "pytest", *options, *arguments]

        def names() -> set[str]:
            return set((results / "names").read_text().splitlines()) if (results / "names").exists() else set()

        def outcomes() -> list[dict[str, str]]:
            return [json.loads(text) for file in results.glob("*.json") if (text := file.read_text())]

        running = [Job(command, self.folder, environment) for _ in range(workers)]
        ended: list[Job] = []
        try:
            while running and time.monotonic() < end:
                time.sleep(0.2)
                for job in [job for job in running if job.process.poll() is not None]:
                    job.stop()
                    running.remove(job)
                    ended.append(job)
                    if len(ended) <= len(outcomes()) and names() - {each["name"] for each in outcomes()}:
                        running.append(Job(command, self.folder, environment))
        finally:
            for job in running:
                job.stop()
        self.report_tests(name, names(), outcomes(), {str(job.log) for job in running})
        for job in ended + running:
            output = job.log.read_text(errors="replace")
            # A sanitizer marks its lines so.
            faults = [line for line in output.splitlines() if line.startswith("=========")][1:]
            if (under and any("SUMMARY: 0 " not in line for line in faults)) or (job in ended and not names()):
                self.say("```\n" + (tail("\n".join(faults[:40]), 40) or tail(output, 40)) + "\n```\n")
                self.failures.append(name)
                break

    def report_tests(self, name: str, names: set[str], outcomes: list[dict[str, str]], stopped: set[str]) -> None:
        outcomes = [each for each in outcomes if each["detail"] not in stopped]
        for each in outcomes:
            if each["status"] == "started":
                log = Path(each["detail"]).read_text(errors="replace")
                each.update(status="crashed or hung", detail=re.sub(r".*/(_pytest|pluggy)/.*\n", "", log))
        counts = Counter(each["status"] for each in outcomes)
        counts["not reached in time"] = len(names - {each["name"] for each in outcomes})
        summary = ", ".join(f"{count} {status}" for status, count in counts.items() if count)
        self.say(f"### {name}\n\n{summary or 'No test started.'}\n")
        bad = [each for each in outcomes if each["status"] not in ("passed", "skipped")]
        for number, each in enumerate(bad):
            self.say(f"{each['name']} {each['status']}:\n```\n{tail(each['detail'], 25 if number < 20 else 3)}\n```\n")
        self.failures += [each["name"] for each in bad]
        if counts["not reached in time"] or not names:
            self.unfinished.append(name)

    def test(self, end: float) -> None:
        workers = min(CORES, 8)
        self.run_tests("GPU tests", ["-k", f"{self.target} and not {ALONE}", *GPU_TESTS], end, workers)
        if self.target == "cuda":
            self.run_tests("Memory tests", ["-k", f"cuda and {ALONE}", *GPU_TESTS], end + 15, 1)

    def test_ops(self, end: float) -> None:
        self.run_tests("Op tests", ["-k", self.target, "tests/python/ops"], end, min(CORES, 8))

    def sanitize(self, end: float) -> None:
        places = [os.getenv("PATH", ""), os.getenv("CUDA_HOME", "/usr/local/cuda") + "/bin", "/usr/local/cuda/bin"]
        sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
        if self.target != "cuda" or not sanitizer:
            self.say("Not run: there is no compute-sanitizer for this GPU.\n")
            return
        # Some tests provoke the driver's errors. Some sandboxes do not let the sanitizer work at all.
        base = [sanitizer, "--report-api-errors", "no", "--require-cuda-init", "no", "--print-limit", "5"]
        status, output = self.attempt([*base, self.python, "-c", FIRST_CALL, "cuda"], end)
        if status != 0:
            self.say(f"Not run: the first call does not work under compute-sanitizer.\n```\n{tail(output, 15)}\n```\n")
            self.unfinished.append("compute-sanitizer")
            return
        tests = ["-k", "cuda", *(path for path in GPU_TESTS if "kernels" in path or "sorting" in path)]
        for tool, left in [("memcheck", 3), ("racecheck", 2), ("synccheck", 1)]:
            share = time.monotonic() + (end - time.monotonic()) / left
            self.run_tests(f"Under {tool}", tests, share, min(CORES, 8), [*base, "--tool", tool])

    def run_benchmarks(self, names: Sequence[str], end: float) -> None:
        """Each may take twice its even share of the time that is left."""
        for number, name in enumerate(names):
            share = time.monotonic() + (end - time.monotonic()) * min(2 / (len(names) - number), 1)
            options = ["--target", self.target, *["--small"] * self.is_small]
            self.show(name, [self.python, "bench/gpu.py", *options, name], share)

    def scale(self, end: float) -> None:
        self.show("Cores", [self.python, "bench/scaling.py", *["--small"] * (CORES < 4)], end)


def check(kit: Kit, start: float, seconds: float, forces_own_libraries: bool) -> None:
    def benchmarks(*names: str) -> Callable[[float], None]:
        return lambda end: kit.run_benchmarks(names, end)

    # Each stage ends at this share of the time at the latest, so it inherits what earlier ones leave.
    stages: list[tuple[str, float, Callable[[float], None]]] = [
        ("Libraries", 0.06, lambda end: kit.find_libraries(end, forces_own_libraries)),
        ("The machine", 0.12, kit.describe),
        ("Tests", 0.30, kit.test),
        ("Sanitizer", 0.42, kit.sanitize),
        ("GPU benchmark", 0.68, benchmarks("scans", "irregular", "resnet50", "bert", "detr", "tuning")),
        ("The CPU's scaling", 0.78, kit.scale),
        ("More tests", 0.87, kit.test_ops),
        ("Beside torch.compile", 0.97, benchmarks("resnet50-inductor", "bert-inductor")),
    ]
    for title, share, stage in stages:
        if title != "Libraries":
            kit.say(f"## {title} (from {time.monotonic() - start:.0f} s)\n")
        try:
            stage(start + share * seconds)
        except Exception:
            kit.say(f"```\n{traceback.format_exc()}```\n")
            kit.failures.append(title)
    kit.say(f"## Summary, after {time.monotonic() - start:.0f} s\n")
    kit.say(f"Failed: {', '.join(kit.failures) or 'nothing'}\n\nNot finished: {', '.join(kit.unfinished) or 'nothing'}")


def main() -> None:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=["cuda", "opencl"], help="by default cuda, if NVIDIA's driver is installed")
    parser.add_argument("--report", type=Path, default=Path("treadle-report.md"), help="the file to write")
    parser.add_argument("--seconds", type=float, default=480, help="the longest that it may take")
    parser.add_argument("--own-libraries", action="store_true", help="use the kit's C and C++ libraries in any case")
    options = parser.parse_args()
    if sys.version_info[:2] != (3, 12):
        parser.error(f"the kit is for Python 3.12, and this is {platform.python_version()}")
    # The workers are in process groups of their own, so they have to be stopped from here.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="treadle-kit-", ignore_cleanup_errors=True) as folder:
        with tarfile.open(HERE / "contents.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        kit = Kit(Path(folder), options.target or ("cuda" if can_load("libcuda.so.1") else "opencl"), options.report)
        kit.say("# Treadle's GPU kit\n")
        check(kit, start, options.seconds, options.own_libraries)
    print(f"wrote {options.report}")
    sys.exit(bool(kit.failures))


if __name__ == "__main__":
    main()
