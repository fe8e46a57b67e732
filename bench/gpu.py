"""Treadle on a GPU, against a plain copy, CUB and PyTorch. It needs no download.

If PyTorch cannot use the GPU, as with OpenCL, the arrays and the peers are on the CPU, and Treadle's times include its
copies.
"""

import argparse
import ctypes
import importlib
import importlib.util
import json
import os
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import treadle as td
from gpu_models import MODELS
from timing import relative_error, time_side_by_side
from treadle._running.devices import cuda_homes

Call = Callable[[], Any]


def build_cub() -> ctypes.CDLL | None:
    homes = [os.getenv("CUDA_HOME", "/usr/local/cuda"), *cuda_homes(), "/usr/local/cuda"]
    home = next((Path(home) for home in homes if Path(home, "bin/nvcc").exists()), None)
    if home is None:
        print(f"CUB is left out: there is no nvcc in {', '.join(homes)}")
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("cub_peer.cu"), f"{folder}/cub_peer.so"
        architecture = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
        flags = [architecture, "-O3", "-shared", "-Xcompiler=-fPIC", f"-L{home}/lib"]
        if subprocess.run([home / "bin/nvcc", *flags, source, "-o", library]).returncode != 0:
            print("CUB is left out: nvcc failed")
            return None
        return ctypes.CDLL(library)


def cub_call(function: Any, count: int, *tensors: Any) -> Call:
    size, arguments = ctypes.c_size_t(), [*(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors), count]

    def call(scratch: Any) -> None:
        if status := function(
            None if scratch is None else ctypes.c_void_p(scratch.data_ptr()), ctypes.byref(size), *arguments
        ):
            raise SystemExit(f"CUB failed with the CUDA error {status}")

    call(None)
    return partial(call, torch.empty(size.value + 1, dtype=torch.uint8, device="cuda"))


def replay_of(call: Call) -> Call:
    """The same work as a CUDA graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


def require_close(actual: Any, expected: Any, tolerance: float) -> None:
    """On the GPU, since the arrays are large."""
    error = float((actual - expected).abs().max() / expected.abs().max()) if actual.shape == expected.shape else 1.0
    if not error <= tolerance:
        raise SystemExit(f"wrong result: the error is {error:.1e} of the largest magnitude")


class Benchmark:
    def __init__(self, target: str, is_small: bool) -> None:
        self.target, self.is_small = target, is_small
        self.is_shared = target == "cuda" and torch.cuda.is_available()
        self.device = "cuda" if self.is_shared else "cpu"

    def compile(self, function: Callable[..., Any], *tensors: Any) -> Call:
        inputs = [td.input(f"x{i}", tuple(tensor.shape), tensor.dtype) for i, tensor in enumerate(tensors)]
        return partial(td.compile(td.Graph(inputs, [function(*inputs)]), target=self.target), *tensors)

    def compare(self, title: str, calls: dict[str, Call], moved_bytes: int = 0) -> None:
        """`moved_bytes` is the least that the job has to read and write."""
        # Calls are queued back to back, as in a program, and timed up to the end of their work.
        repeats = 10 if self.is_shared else 1

        def finished(call: Call) -> None:
            for _ in range(repeats):
                call()
            if self.is_shared:
                torch.cuda.synchronize()

        if moved_bytes:
            source, copy = torch.empty(2, moved_bytes // 32 * 16, dtype=torch.uint8, device=self.device)
            calls = calls | {"a copy": partial(copy.copy_, source)}
        timed = {name: partial(finished, call) for name, call in calls.items()}
        times = time_side_by_side(timed, rounds=1 if self.is_small else 3, block_seconds=0.03)
        ours = times.pop("Treadle")
        ratios = [f"{time.over(ours):.2f} of the speed of {name}" for name, time in times.items()]
        print(f"{title}: {ours.median / repeats * 1e3:.3g} ms", *ratios, sep="; ", flush=True)

    def scans(self) -> None:
        cub = build_cub() if self.is_shared else None
        for size in [1 << 14] if self.is_small else [1 << 28, 1 << 20]:
            self.scans_at(size, cub)

    def scans_at(self, size: int, cub: ctypes.CDLL | None) -> None:
        x, mask = torch.rand(size, device=self.device), torch.rand(size, device=self.device) < 0.5
        y, kept = torch.empty_like(x), torch.zeros(1, dtype=torch.int32, device=self.device)
        calls: dict[str, Call] = {"Treadle": self.compile(td.cumsum, x), "PyTorch": partial(x.cumsum, 0)}
        require_close(calls["Treadle"](), x.cumsum(0, dtype=torch.float64), 1e-5)
        self.compare(f"cumsum of {size}", calls | ({"CUB": cub_call(cub.scan, size, x, y)} if cub else {}), 8 * size)

        calls = {"Treadle": self.compile(lambda x: td.cumsum(x * x + 1), x), "PyTorch": lambda: (x * x + 1).cumsum(0)}
        require_close(calls["Treadle"](), (x * x + 1).cumsum(0, dtype=torch.float64), 1e-5)
        self.compare(f"cumsum of a map of {size}", calls, 8 * size)

        calls = {"Treadle": self.compile(td.masked_select, x, mask), "PyTorch": partial(x.masked_select, mask)}
        if cub:
            flagged = cub_call(cub.compact, size, x, mask, y, kept)
            calls["CUB"] = lambda: flagged() or y[: kept.item()]
        for call in calls.values():
            require_close(call(), x[mask], 0)
        self.compare(f"masked_select of {size}", calls, 5 * size + 4 * int(mask.sum()))

    def beside(self, title: str, ours: Call, theirs: Call, tolerance: float = 0) -> None:
        require_close(ours(), theirs(), tolerance)
        self.compare(title, {"Treadle": ours, "PyTorch": theirs})

    def irregular(self) -> None:
        size, side = (1 << 12, 64) if self.is_small else (1 << 24, 4096)
        x, dense = torch.rand(size, device=self.device), torch.randn(side, 256, device=self.device)
        mask = x < 0.5
        self.beside(f"x * x + 1 of {size}", self.compile(lambda x: x * x + 1, x), lambda: x * x + 1, 1e-6)
        self.beside(f"nonzero of {size}", self.compile(lambda m: td.nonzero(m)[0], mask), lambda: mask.nonzero()[:, 0])
        self.beside(f"sort of {size}", self.compile(td.sort, x), lambda: x.sort().values)
        self.beside(f"top 100 of {size}", self.compile(lambda x: td.topk(x, 100)[0], x), lambda: x.topk(100).values)
        matrix = torch.randn(side, side) * (torch.rand(side, side) < 0.05)
        ours = self.compile(lambda dense: td.sparse.constant(matrix.numpy()) @ dense, dense)
        self.beside(
            f"CSR product, {side} square, 5% full",
            ours,
            partial(torch.mm, matrix.to_sparse_csr().to(self.device), dense),
            1e-4,
        )
        self.boxes()

    def boxes(self) -> None:
        count, channels = (20, 4) if self.is_small else (1000, 256)
        image, scores = torch.randn(1, channels, 100, 136, device=self.device), torch.rand(count, device=self.device)
        boxes = (torch.rand(count, 2, 2, device=self.device) * 50).cumsum(1).flatten(1)
        rois = torch.nn.functional.pad(boxes, (1, 0))
        jobs: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
            "ROI align": (lambda ops, image, rois: ops.roi_align(image, rois, 7, 1.0, 2), (image, rois)),
            "NMS": (lambda ops, boxes, scores: ops.nms(boxes, scores, 0.5), (boxes, scores)),
        }
        for name, (job, tensors) in jobs.items():
            calls = {"Treadle": self.compile(partial(job, td.vision), *tensors)}
            relative_error(calls["Treadle"]().cpu(), td.jit(partial(job, td.vision))(*(t.cpu() for t in tensors)))
            # PyTorch itself has neither.
            if importlib.util.find_spec("torchvision"):
                calls["torchvision"] = partial(job, importlib.import_module("torchvision.ops"), *tensors)
            self.compare(f"{name} of {count} boxes", calls)

    def whole_model(self, name: str, with_inductor: bool) -> None:
        if with_inductor and not self.is_shared:
            print("left out, since PyTorch cannot use this GPU")
            return
        module, arguments = MODELS[name](self.is_small)
        start = time.monotonic()
        model = td.compile(td.from_torch(module, arguments), target=self.target)
        print(f"{name} took {time.monotonic() - start:.1f} s to import and compile", flush=True)
        arguments = tuple(each.to(self.device) for each in arguments)
        calls: dict[str, Call] = {
            "Treadle": partial(model, *arguments),
            "PyTorch": partial(module.to(self.device), *arguments),
        }
        if with_inductor:
            calls["torch.compile"] = partial(torch.compile(module, mode="reduce-overhead"), *arguments)
        require_close(calls["Treadle"](), calls["PyTorch"](), 1e-3)
        self.compare(name, calls)
        if not with_inductor:
            self.show_profile(model, arguments)
        # BERT checks its indices, which a graph cannot.
        if self.is_shared and name != "bert":
            calls |= {each: replay_of(calls[each]) for each in ("Treadle", "PyTorch")}
            require_close(calls["Treadle"](), calls["PyTorch"](), 1e-3)
            self.compare(f"{name} in CUDA graphs", calls)

    @staticmethod
    def show_profile(model: td.Model, arguments: tuple[Any, ...]) -> None:
        seconds: Counter[str] = Counter()
        for row in model.profile({info.name: x for info, x in zip(model.inputs, arguments, strict=True)}, runs=3):
            seconds.update({f"{row.kernel} on {row.device}": row.seconds})
        for kernel, own in seconds.most_common(6):
            print(f"  {own / seconds.total():4.0%} {own * 1e6:8.0f} us  {kernel}", flush=True)

    def tuning(self) -> None:
        """With a scan, each trial would take seconds to compile CUB."""
        width = 64 if self.is_small else 768
        x = td.input("x", (128, width))
        up, down = (td.constant(torch.randn(shape).numpy()) for shape in [(width, 4 * width), (4 * width, width)])
        graph = td.Graph([x], [td.nn.softmax(td.maximum(x @ up, 0) @ down * 1e-3)])
        with tempfile.TemporaryDirectory() as folder:
            records = Path(folder, "records.jsonl")
            gain = td.tune(graph, records, budget=3 if self.is_small else 20, target=self.target, progress=False)
            print(f"tuning a feed-forward block gains {gain:.2f}x")
            for record in map(json.loads, records.read_text().splitlines()):
                if record["status"] != "timed":
                    print(" ", *(record.get(key, "") for key in ("status", "name", "picks", "ratio", "detail")))


def main() -> None:
    names = ["scans", "irregular", *MODELS, "tuning", *(f"{name}-inductor" for name in MODELS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all of {', '.join(names)}")
    parser.add_argument("--target", default="cuda", choices=["cuda", "opencl"])
    parser.add_argument("--small", action="store_true", help="with tiny sizes, to see that it runs")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(names):
        parser.error(f"there is no part {', '.join(unknown)}")
    benchmark = Benchmark(options.target, options.small)
    where = torch.cuda.get_device_name() if benchmark.is_shared else "Arrays and peers are on the CPU"
    print(where + ". The sizes are tiny, so the times say nothing" * options.small + ".", flush=True)
    # Treadle multiplies in full float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.no_grad():
        for part in options.parts or names:
            name, _, peer = part.partition("-")
            benchmark.whole_model(name, bool(peer)) if name in MODELS else getattr(benchmark, name)()


if __name__ == "__main__":
    main()
