"""Data-dependent shapes, scans and sparse products, each as a user calls it, beside every peer that has the op."""

import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
import onnx.numpy_helper
import onnx.parser
import scipy.sparse
import torch
import torchvision
import treadle as td
from cases import CASES, ort_session
from timing import print_table, relative_error, time_side_by_side

THREADS = 2
Engines = dict[str, Callable[[], Any]]
Cases = Iterator[tuple[str, Engines]]


def ours(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    """Compiled for any size."""
    inputs = [td.input(f"x{i}", [None] * a.ndim, a.dtype) for i, a in enumerate(arrays)]
    return partial(td.compile(td.Graph(inputs, function(*inputs)), threads=THREADS), *arrays)


def onnxruntime(node: str, feeds: dict[str, Any], result: str = "float[n] y", **constants: Any) -> Callable[[], Any]:
    types = {"float32": "float", "bool": "bool"}
    signature = ", ".join(f"{types[a.dtype.name]}{list(a.shape)} {name}" for name, a in feeds.items())
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g ({signature}) => ({result}) {{ {node} }}'
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), name) for name, a in constants.items())
    session = ort_session(model.SerializeToString(), THREADS, {})
    return lambda: session.run(None, feeds)[0]


def title(size: int) -> str:
    return f"{size >> 20}M" if size >= 1 << 20 else f"{size >> 10}K"


def masks(scale: int) -> Iterator[tuple[str, Any]]:
    for size in (scale << 24, scale << 18):
        chances = np.random.default_rng(0).random(size, np.float32)
        for share in (0.01, 0.5, 0.99):
            yield f"{title(size)}, {share:.0%} kept", chances < share


def masked_select(scale: int) -> Cases:
    for name, mask in masks(scale):
        x = np.random.default_rng(1).standard_normal(len(mask), np.float32)
        yield (
            name,
            {
                "Treadle": ours(td.masked_select, x, mask),
                "NumPy": partial(x.__getitem__, mask),
                "NumPy's compress": partial(np.compress, mask, x),
                "PyTorch": partial(torch.masked_select, torch.from_numpy(x), torch.from_numpy(mask)),
                "ONNX Runtime": onnxruntime("y = Compress(x, mask)", {"x": x, "mask": mask}),
            },
        )


def nonzero(scale: int) -> Cases:
    for name, mask in masks(scale):
        yield (
            name,
            {
                "Treadle": ours(td.nonzero, mask),
                "NumPy": partial(np.nonzero, mask),
                "PyTorch": partial(torch.nonzero, torch.from_numpy(mask)),
                "ONNX Runtime": onnxruntime("y = NonZero(mask)", {"mask": mask}, "int64[1, n] y"),
            },
        )


def cumsum_engines(x: Any, axis: int) -> Engines:
    return {
        "Treadle": ours(partial(td.cumsum, axis=axis), x),
        "PyTorch": partial(torch.cumsum, torch.from_numpy(x), axis),
        "NumPy": partial(np.cumsum, x, axis),
        "ONNX Runtime": onnxruntime("y = CumSum(x, axis)", {"x": x}, f"float{list(x.shape)} y", axis=axis),
    }


def cumsum(scale: int) -> Cases:
    for size in (scale << 24, scale << 16):
        yield title(size), cumsum_engines(np.random.default_rng(0).standard_normal(size, np.float32), 0)


def matrix_cumsum(scale: int) -> Cases:
    x = np.random.default_rng(0).standard_normal((4096 * scale, 4096), np.float32)
    for axis in (0, 1):
        yield f"{len(x)} x 4096, axis {axis}", cumsum_engines(x, axis)


def nms(_: int) -> Cases:
    rng = np.random.default_rng(0)
    for name, side in [("crowded", 300), ("spread out", 1000)]:
        corners = rng.random((5000, 2), np.float32) * side
        boxes, scores = (
            np.hstack([corners, corners + 10 + rng.random((5000, 2), np.float32) * 90]),
            rng.permutation(5000).astype("f4"),
        )
        x, y = td.input("boxes", ("n", 4)), td.input("scores", ("n",))
        model = td.compile(td.Graph([x, y], [td.vision.nms(x, y, 0.5)]), threads=THREADS)
        node, feeds = (
            "y = NonMaxSuppression(boxes, scores, most, overlap)",
            {"boxes": boxes[None], "scores": scores[None, None]},
        )
        yield (
            f"5,000 boxes, {name}",
            {
                "Treadle": partial(model, boxes, scores),
                "torchvision": partial(torchvision.ops.nms, torch.from_numpy(boxes), torch.from_numpy(scores), 0.5),
                "ONNX Runtime": onnxruntime(node, feeds, "int64[n, 3] y", most=[5000], overlap=np.array([0.5], "f4")),
            },
        )


def numpy_topk(x: Any, k: int) -> Any:
    positions = np.argpartition(x, -k)[-k:]
    positions = positions[np.argsort(-x[positions])]
    return x[positions], positions


def topk(scale: int) -> Cases:
    for k, size in [(50, 50257 * scale), (100, scale << 24)]:
        x = np.random.default_rng(0).standard_normal(size, np.float32)
        yield (
            f"{k} of {size:,}",
            {
                "Treadle": ours(partial(td.topk, k=k), x),
                "NumPy": partial(numpy_topk, x, k),
                "PyTorch": partial(torch.topk, torch.from_numpy(x), k),
                "ONNX Runtime": onnxruntime("y, i = TopK(x, k)", {"x": x}, "float[k] y, int64[k] i", k=[k]),
            },
        )


def sparse_products(blocks: list[Any], is_constant: bool, scale: int) -> Cases:
    """(128, 768) by a (3072, 768) matrix with 90% zeros, transposed. A peer may give the result in its own layout."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((128, 768), np.float32)
    for block in blocks:
        height, width = block or (1, 1)
        kept = rng.random((3072 * scale // height, 768 // width)) < 0.1
        dense = np.kron(kept, np.ones((height, width), np.float32)) * rng.standard_normal(
            (3072 * scale, 768), np.float32
        )
        matrix = scipy.sparse.bsr_array(dense, blocksize=block) if block else scipy.sparse.csr_array(dense)
        a = td.input("x", x.shape)
        w = td.sparse.constant(matrix) if is_constant else td.sparse.input("w", dense.shape, block=block)
        model = td.compile(td.Graph([a] if is_constant else [a, w], [a @ w.T]), threads=THREADS)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            engines: Engines = {
                "Treadle": partial(model, x) if is_constant else partial(model, x, matrix),
                "ONNX Runtime, dense": onnxruntime("y = MatMul(x, w)", {"x": x}, "float[m, n] y", w=dense.T),
                "NumPy, dense": partial(np.matmul, x, dense.T),
                "SciPy": partial(matrix.__matmul__, x.T),
                "PyTorch, CSR": partial(torch.mm, torch.from_numpy(dense).to_sparse_csr(), torch.from_numpy(x.T)),
            }
            if height == width > 1:
                engines["PyTorch, BSR"] = partial(
                    torch.mm, torch.from_numpy(dense).to_sparse_bsr(block), torch.from_numpy(x.T)
                )
        yield f"{height} x {width} blocks" if block else "90% zeros", engines


def pruned_bert(_: int) -> Cases:
    path, feeds, dims = models.pruned_bert(), CASES["bert"].feeds(), CASES["bert"].dims()
    yield (
        "128 tokens",
        {
            "Treadle": partial(td.compile(path, dims=dims, threads=THREADS), *feeds.values()),
            "ONNX Runtime": partial(ort_session(path, THREADS, dims).run, None, feeds),
        },
    )


ROWS: dict[str, Callable[[int], Cases]] = {
    "masked_select": masked_select,
    "nonzero": nonzero,
    "cumsum": cumsum,
    "cumsum of a matrix": matrix_cumsum,
    "NMS": nms,
    "topk": topk,
    "CSR, constant": partial(sparse_products, [None], True),
    "CSR, input": partial(sparse_products, [None], False),
    "BSR, constant": partial(sparse_products, [(16, 1), (32, 32)], True),
    "BSR, input": partial(sparse_products, [(16, 1), (32, 32)], False),
    "Pruned BERT-base": pruned_bert,
}


def peak_memory(call: Callable[[], Any]) -> int:
    """What the first call adds to the resident memory at its highest, in bytes."""

    def read(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = read("VmRSS")
    call()
    return read("VmHWM") - before


def scaling() -> None:
    rows: list[list[object]] = []
    for row in [row for row in ROWS if row not in ("NMS", "Pruned BERT-base")]:
        for (name, small), (_, large) in zip(ROWS[row](1), ROWS[row](10), strict=True):
            calls = {"small": small["Treadle"], "large": large["Treadle"]}
            memory = [f"{peak_memory(call) / 1e6:.1f}" for call in calls.values()]
            times = time_side_by_side(calls, rounds=3, block_seconds=0.03)
            rows.append([row, name, f"{times['large'].over(times['small']):.1f}x", " to ".join(memory)])
    print_table("scaling", ["Op", "Case", "Time", "Added memory, MB"], rows)


def check(engines: Engines) -> None:
    """Against the first peer."""
    actual, expected = (engine() for engine in list(engines.values())[:2])
    for mine, theirs in zip(*(r if isinstance(r, tuple | list) else [r] for r in (actual, expected)), strict=True):
        relative_error(np.squeeze(mine), np.squeeze(np.asarray(theirs)), 0 if mine.dtype.kind == "i" else 1e-4)


def irregular() -> None:
    torch.set_num_threads(THREADS)
    rows: list[list[object]] = []
    for row in ROWS:
        ratios = []
        for name, engines in ROWS[row](1):
            check(engines)
            # A first round finds the peers that are worth timing well.
            first = time_side_by_side(engines, rounds=1, block_seconds=0.03)
            best = min(timing.median for engine, timing in first.items() if engine != "Treadle")
            times = time_side_by_side(
                {e: call for e, call in engines.items() if e == "Treadle" or first[e].median < 1.6 * best}, 7, 0.06
            )
            mine = times.pop("Treadle")
            peer = min(times, key=lambda engine: times[engine].median)
            ratios.append(times[peer].over(mine))
            rows.append(
                [row if len(ratios) == 1 else "", name, mine, f"{times[peer]}, {peer}", f"{ratios[-1]:.1f}x", ""]
            )
        rows[-len(ratios)][-1] = f"**{statistics.geometric_mean(ratios):.1f}x**"
    print_table("irregular", ["Op", "Case", "Treadle", "Fastest peer", "Speed-up", "Mean"], rows)
