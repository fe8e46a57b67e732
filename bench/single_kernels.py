"""Single kernels: a matrix product, the cost of a call, kernels written by hand, and pooling over regions."""

from functools import partial
from typing import Any

import models
import numpy as np
import onnx.numpy_helper
import onnx.parser
import treadle as td
from cases import ort_session
from peaks import bandwidth, peak_flops
from timing import print_table, relative_error, time_side_by_side

THREADS = 2


def matmul() -> None:
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((128, 768), np.float32), rng.standard_normal((768, 3072), np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[128, 768] x) => (float[128, 3072] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    rows: list[list[object]] = []
    for threads in (1, 2):
        ours = partial(td.compile(model, threads=threads), x)
        peer = partial(ort_session(model.SerializeToString(), threads, {}).run, None, {"x": x})
        relative_error(ours(), peer()[0])
        before = peak_flops(threads)
        times = time_side_by_side({"ours": ours, "peer": peer})
        peak = max(before, peak_flops(threads))
        shares = [f"{2 * x.size * w.shape[1] / timing.median / peak:.0%}" for timing in times.values()]
        rows.append([threads, f"{peak / 1e9:.0f}", f"{bandwidth(threads) / 1e9:.0f}", times["ours"], *shares])
    header = ["Threads", "FMA peak, GFLOP/s", "DRAM, GB/s", "Treadle, ms", "Share of peak", "ONNX Runtime's share"]
    print_table("matmul", header, rows)


def overhead() -> None:
    x = np.ones(4, np.float32)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[4] x) => (float[4] y) { y = Relu(x) }'
    )
    ours, feeds = td.compile(model, threads=THREADS), {"x": x}
    peer = partial(ort_session(model.SerializeToString(), THREADS, {}).run, None, feeds)
    times = time_side_by_side(
        {"`model(x)`": partial(ours, x), "`model.run(feeds)`": partial(ours.run, feeds), "ONNX Runtime": peer}, 7, 0.03
    )
    print_table("overhead", list(times), [[f"{timing.median * 1e6:.1f}" for timing in times.values()]])


def tutorial() -> None:
    example = models.example("fast_matmul")

    a = np.random.default_rng(1).standard_normal((example.M, example.K), np.float32)
    x = td.input("a", a.shape)
    engines = {
        step.__name__: partial(example.compile_steps(count, threads=THREADS), a)
        for count, step in enumerate(example.STEPS, 1)
    }
    built_in = td.compile(td.Graph([x], [x @ example.WEIGHT]), target=example.TARGET, threads=THREADS)
    engines["built-in"] = partial(built_in, a)
    for engine in engines.values():
        relative_error(engine(), a @ example.WEIGHT)
    times = time_side_by_side(engines, rounds=5)
    rows: list[list[object]] = [
        [name, timing, f"{times['built-in'].over(timing):.0%}"] for name, timing in times.items()
    ]
    print_table("tutorial", ["After the step", "ms", "Of the built-in's speed"], rows)


def by_hand() -> None:
    """A product with a CSR matrix as a `td.compute` with no schedule, beside the built-in one."""
    matrix = models.example("sparse_weights").random_matrix((3072, 768), 0)
    x, w = td.input("x", ("tokens", 768)), td.sparse.input("w", matrix.shape)

    def element(token: Any, row: Any) -> Any:
        entry = td.reduce_axis(w.indptr[row], w.indptr[row + 1])
        return td.sum(w.data[entry] * x[token, w.indices[entry]], axis=entry)

    results = {"by hand": td.compute(("tokens", 3072), element), "built in": x @ w.T}
    compiled = {name: td.compile(td.Graph([x, w], [y]), threads=THREADS) for name, y in results.items()}
    rows: list[list[object]] = []
    for tokens in (1, 16, 128, 1280):
        given = np.random.default_rng(0).standard_normal((tokens, 768), np.float32)
        calls = {name: partial(model, given, matrix) for name, model in compiled.items()}
        for call in calls.values():
            relative_error(call(), given @ matrix.T)
        own, built_in = time_side_by_side(calls, rounds=9).values()
        rows.append([f"{tokens:,}", own, f"{own.over(built_in):.2f}"])
    print_table("by hand", ["Tokens", "By hand, ms", "Over the built-in's time"], rows)


def roi_engines(op: str, x: Any, rois: Any, bins: int, ratio: int) -> dict[str, Any]:
    """Every engine takes and returns NCHW."""
    import torch
    import torchvision

    torch.set_num_threads(THREADS)
    options = (bins, 1.0) if op == "roi_pool" else (bins, 1.0, ratio)
    feeds = {"x": x, "rois": rois}
    node = f"MaxRoiPool<pooled_shape = [{bins}, {bins}]>(x, rois)"
    signature = f"float{list(x.shape)} x, float{list(rois.shape)} rois"
    if op == "roi_align":
        feeds = {"x": x, "boxes": rois[:, 1:].copy(), "images": rois[:, 0].astype(np.int64)}
        attributes = f"output_height = {bins}, output_width = {bins}, sampling_ratio = {max(ratio, 0)}"
        node = f'RoiAlign<{attributes}, coordinate_transformation_mode = "output_half_pixel">(x, boxes, images)'
        signature = f"float{list(x.shape)} x, float[{len(rois)}, 4] boxes, int64[{len(rois)}] images"
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g ({signature}) => (float[r, c, h, w] y) {{ y = {node} }}'
    )
    session = ort_session(model.SerializeToString(), THREADS, {})
    return {
        "Treadle": partial(td.compile(model, threads=THREADS), **feeds),
        "torchvision": partial(getattr(torchvision.ops, op), torch.from_numpy(x), torch.from_numpy(rois), *options),
        "ONNX Runtime": lambda: session.run(None, feeds)[0],
    }


def roi() -> None:
    rng = np.random.default_rng(0)
    rows: list[list[object]] = []
    for height, width, bins in [(50, 50, 7), (32, 18, 4)]:
        x = rng.standard_normal((1, 256, height, width), np.float32)
        # Each region lies between two random points of the image.
        corners = np.sort(rng.random((100, 2, 2)) * [width - 1, height - 1], axis=1)
        rois = np.column_stack([np.zeros(100), corners.reshape(100, 4)]).astype(np.float32)
        for op, ratio in [("roi_pool", 0), ("roi_align", 2), ("roi_align", -1)]:
            engines = roi_engines(op, x, rois, bins, ratio)
            for engine in engines.values():
                relative_error(engine(), engines["torchvision"]())
            times = time_side_by_side(engines, rounds=9)
            ours = times.pop("Treadle")
            peer = min(times, key=lambda name: times[name].median)
            title = op + {0: "", 2: ", 2 x 2 samples", -1: ", adaptive"}[ratio]
            rows.append(
                [
                    title,
                    f"256 x {height} x {width}, {bins} x {bins}",
                    ours,
                    f"{times[peer]}, {peer}",
                    f"{times[peer].over(ours):.1f}x",
                ]
            )
    print_table("roi", ["Op", "Input, bins", "Treadle", "Fastest peer", "Speed-up"], rows)
