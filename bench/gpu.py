"""Treadle on an NVIDIA GPU, against a plain copy, CUB and PyTorch. Each call is timed up to the end of its work."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import models
import torch
import treadle as td
from cases import CASES
from timing import relative_error, time_side_by_side
from treadle._running.devices import cuda_homes

SIZES = (1 << 20, 1 << 24, 1 << 28)
Call = Callable[[], Any]


def build_cub(architecture: str) -> ctypes.CDLL:
    homes = [os.environ["CUDA_HOME"]] if "CUDA_HOME" in os.environ else [*cuda_homes(), "/usr/local/cuda"]
    home = next((Path(home) for home in homes if Path(home, "bin/nvcc").exists()), None)
    if home is None:
        raise SystemExit(f"CUB needs nvcc, which is not in {', '.join(homes)}")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("cub_peer.cu"), f"{folder}/cub_peer.so"
        flags = [f"-arch={architecture}", "-O3", "-shared", "-Xcompiler=-fPIC", f"-L{home}/lib"]
        subprocess.run([home / "bin/nvcc", *flags, source, "-o", library], check=True)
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


def compare(title: str, calls: dict[str, Call], moved_bytes: int = 0) -> None:
    """`moved_bytes` is the least that the job has to read and write."""

    def finished(call: Call) -> None:
        call()
        torch.cuda.synchronize()

    if moved_bytes:
        source, copy = torch.empty(2, moved_bytes // 32 * 16, dtype=torch.uint8, device="cuda")
        calls = calls | {"copy": partial(copy.copy_, source)}
    times = time_side_by_side({name: partial(finished, call) for name, call in calls.items()}, rounds=11)
    ours = times.pop("Treadle")
    ratios = [f"{time.over(ours):.2f} of the speed of {name}" for name, time in times.items()]
    print(f"{title}: {ours} ms", *ratios, sep="; ", flush=True)


def irregular(cub: ctypes.CDLL) -> None:
    scan, select = td.jit(td.cumsum, target="cuda"), td.jit(td.masked_select, target="cuda")

    def at_size(size: int) -> None:
        x, mask = torch.rand(size, device="cuda"), torch.rand(size, device="cuda") < 0.5
        y, kept = torch.empty_like(x), torch.zeros(1, dtype=torch.int32, device="cuda")
        theirs = cub_call(cub.scan, size, x, y)
        theirs()
        for result in (scan(x), y):
            relative_error(result.cpu(), x.double().cumsum(0).cpu())
        compare(
            f"cumsum of {size}", {"Treadle": partial(scan, x), "CUB": theirs, "PyTorch": partial(x.cumsum, 0)}, 8 * size
        )

        flagged = cub_call(cub.compact, size, x, mask, y, kept)
        calls: dict[str, Call] = {
            "Treadle": partial(select, x, mask),
            "CUB": lambda: flagged() or y[: kept.item()],
            "PyTorch": partial(x.masked_select, mask),
        }
        for call in calls.values():
            relative_error(call().cpu(), x[mask].cpu(), 0)
        compare(f"masked_select of {size}", calls, 5 * size + 4 * int(mask.sum()))

    for size in SIZES:
        at_size(size)


def whole_model(name: str) -> None:
    case = CASES[name]
    feeds = {key: torch.from_numpy(array).cuda() for key, array in case.feeds().items()}
    ours = partial(td.compile(getattr(models, name)(), target="cuda", dims=case.dims()).run, feeds)
    theirs = partial(models.first_result(getattr(models, f"{name}_module")(), list(feeds)).cuda(), *feeds.values())
    relative_error(next(iter(ours().values())).cpu(), theirs().cpu(), case.tolerance)
    compare(case.title, {"Treadle": ours, "PyTorch": theirs})


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs an NVIDIA GPU, and PyTorch finds none")
    print(torch.cuda.get_device_name())
    # Treadle multiplies in full float32.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    with torch.no_grad():
        irregular(build_cub("sm_{}{}".format(*torch.cuda.get_device_capability())))
        for name in ("resnet50", "minilm", "detr"):
            whole_model(name)


if __name__ == "__main__":
    main()
