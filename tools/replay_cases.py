"""The models and kernels whose code `replay.py` records."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import treadle as td
from numpy.typing import NDArray

sys.path.append(str(Path(__file__).resolve().parent.parent / "bench"))

# Named targets, so that a recording does not depend on the machine that made it.
AVX2, AVX512, ARM = "x86-64-v3", "x86-64-v4+avx512vnni+avx512bf16", "aarch64-linux+dotprod"
TARGETS = {"avx2": AVX2, "avx512": AVX512, "arm": ARM, "cuda": f"{AVX2}+cuda", "opencl": f"{AVX2}+opencl"}


@dataclass(frozen=True)
class Case:
    source: Callable[[], Any]
    options: dict[str, Any] = field(default_factory=lambda: {"target": AVX2})  # Of `td.lower`.


Cases = Iterator[tuple[str, Case]]


def weights(*shape: int, dtype: str = "float32", density: float = 1) -> NDArray[np.generic]:
    rng = np.random.default_rng(0)
    return (rng.normal(0, 40, shape) * (rng.random(shape) < density)).clip(-127, 127).astype(dtype)


def graph(function: Callable[..., Any], *shapes: tuple[int | str, ...], dtype: str = "float32") -> Callable[[], Any]:
    def build() -> td.Graph:
        inputs = [td.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
        return td.Graph(inputs, function(*inputs))

    return build


def attention(q: td.Tensor, k: td.Tensor, v: td.Tensor) -> td.Tensor:
    return td.nn.softmax(q @ k.transpose(0, 1, 3, 2) * 0.125) @ v


def expand_then_depthwise(x: td.Tensor) -> td.Tensor:
    return td.nn.conv(td.nn.relu(td.nn.conv(x, weights(96, 16, 1, 1))), weights(96, 1, 3, 3), padding=1, groups=96)


def sparse_input() -> td.Graph:
    w, x = td.sparse.input("w", (256, 128), block=(4, 4)), td.input("x", (128, "n"))
    return td.Graph([w, x], w @ x)


def recurrence(xs: td.Tensor) -> Any:
    return td.scan(lambda h, x: (td.tanh(h @ weights(32, 32) + x), h), td.zeros(32), xs)


KERNELS = {
    "product": graph(lambda x: td.nn.gelu(x @ weights(768, 1000) + weights(1000)), (128, 768)),
    "product_of_any_rows": graph(lambda x: x @ weights(5000, 96), ("n", 5000)),
    "product_of_inputs": graph(td.matmul, ("b", "m", "k"), ("b", "k", "n")),
    "bytes_by_weights": graph(
        lambda x: td.matmul(x, weights(256, 96, dtype="int8"), out_dtype="int32"), (64, 256), dtype="int8"
    ),
    "bytes_by_bytes": graph(partial(td.matmul, out_dtype="int32"), (64, 256), (256, 96), dtype="uint8"),
    "strided_conv": graph(lambda x: td.nn.conv(x, weights(64, 32, 5, 5), stride=2, padding=2), (1, 32, 56, 56)),
    "winograd": graph(lambda x: td.nn.conv(x, weights(64, 64, 3, 3), padding=1), ("n", 64, 56, 56)),
    "bands": graph(expand_then_depthwise, (1, 16, 112, 112)),
    "pool": graph(lambda x: td.nn.max_pool(td.nn.conv(x, weights(32, 3, 3, 3)), 3, stride=2), (1, 3, "h", "w")),
    "attention": graph(attention, *[(1, 12, "n", 64)] * 3),
    "pruned": graph(lambda x: x @ weights(512, 256, density=0.05), (128, 512)),
    "sparse_input": sparse_input,
    "layer_norm": graph(td.nn.layer_norm, ("n", 768)),
    "scans": graph(lambda x: [td.cumsum(x, 0), td.cumprod(x, 1)], ("m", "n")),
    "selection": graph(lambda x: [x[x > 0], td.nonzero(x), *td.topk(x, 5), td.unique(x)], (8, "n")),
    "boxes": graph(lambda boxes, scores: td.vision.nms(boxes, scores, 0.5), ("n", 4), ("n",)),
    "recurrence": graph(recurrence, ("steps", 32)),
}


def kernel_cases() -> Cases:
    for name, source in KERNELS.items():
        for label, target in TARGETS.items():
            yield f"kernel-{name}-{label}", Case(source, {"target": target})
        yield f"kernel-{name}-bfloat16", Case(source, {"target": AVX512, "precision": "bfloat16"})
        yield f"kernel-{name}-int8", Case(source, {"target": AVX2, "weights": "int8"})


def schedule_cases() -> Cases:
    def tile(s: td.Schedule) -> None:
        i, j, k = s.loops("y")
        outer, inner = s.split(j, 16)
        s.reorder(i, outer, k, inner)
        s.vectorize(inner)
        s.parallel(i)

    source = graph(lambda x: td.nn.relu((x @ weights(64, 48)).named("y")), ("n", 64))
    yield "schedule-tiled", Case(source, {"target": AVX2, "schedule": {"y": tile}})
    yield "schedule-hooked", Case(source, {"target": AVX2, "hooks": {"y": print}})
    yield "schedule-partitioned", Case(KERNELS["pool"], {"target": AVX2, "passes": [td.ir.partition_loops]})


def model_cases() -> Cases:
    import models
    from cases import CASES

    for name, case in CASES.items():
        # The export happens here, and not in two workers at once.
        source = partial(str, getattr(models, name)())
        yield f"model-{name}-pinned", Case(source, {"target": AVX2, "dims": case.dims()})
        yield f"model-{name}-symbolic", Case(source, {"target": AVX512})


def onnx_cases() -> Cases:
    """ONNX's own node tests."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for test in load_model_tests(kind="node"):
            if test.model is not None:
                yield f"onnx-{test.name}", Case(test.model.SerializeToString)


def pytorch_cases() -> Cases:
    import torch
    from torch import nn

    def imported(make: Callable[[], Any], *shape: int) -> td.Graph:
        torch.manual_seed(0)
        return td.from_torch(make().eval(), (torch.ones(shape),))

    def decoder() -> Any:
        return nn.Sequential(nn.ConvTranspose2d(16, 8, 2, 2), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 8, 3))

    encoder = partial(nn.TransformerEncoderLayer, 64, 4, batch_first=True)
    yield "pytorch-encoder", Case(partial(imported, encoder, 2, 20, 64))
    yield "pytorch-decoder", Case(partial(imported, decoder, 1, 16, 12, 12))


def all_cases(files: Sequence[Path]) -> Cases:
    for cases in (kernel_cases, schedule_cases, model_cases, onnx_cases, pytorch_cases):
        yield from cases()
    for path in files:
        yield f"file-{path.stem}", Case(partial(str, path))
