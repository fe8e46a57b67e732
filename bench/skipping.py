"""Work that is skipped: padding, hidden keys, tensors of edges, and idle experts."""

import importlib
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import skipping_models as models
import torch
import treadle as td
from cases import Feeds, ort_session
from timing import Timing, print_table, relative_error, time_side_by_side

THREADS = 2
Run = Callable[[Feeds], Any]
DYNAMIC = torch.export.Dim.DYNAMIC


def onnxruntime(path: Path) -> Run:
    session = ort_session(path, THREADS, {})
    return lambda feeds: session.run(None, feeds)[0]


def openvino(path: Path, shapes: Feeds | None = None) -> Run:
    # Without this package, it sends no usage statistics.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    core = importlib.import_module("openvino").Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: list(array.shape) for name, array in shapes.items()})
    options = {"INFERENCE_NUM_THREADS": THREADS, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda feeds: request.infer(feeds)[0]


def sorted_batches(feeds: Feeds, size: int) -> list[Feeds]:
    """The texts by length, in batches that are each cut to their longest."""
    lengths = feeds["attention_mask"].sum(1)
    groups = np.split(np.argsort(lengths), len(lengths) // size)
    return [{name: x[rows, : lengths[rows].max()] for name, x in feeds.items()} for rows in groups]


def speed_up(times: dict[str, Timing], peers: list[str]) -> str:
    return f"{min(times[peer].over(times['Treadle']) for peer in peers):.2f}"


def padding() -> None:
    rows: list[list[object]] = []
    for title in models.ENCODERS:
        path, feeds = models.encoder(title), models.tokenized(title, models.paragraphs())
        padded = {"ONNX Runtime": onnxruntime(path), "OpenVINO": openvino(path, feeds)}
        model = td.compile(path, threads=THREADS)
        relative_error(model(**feeds), padded["ONNX Runtime"](feeds), 1e-5)
        calls: dict[str, Callable[[], Any]] = {"Treadle": partial(model, **feeds)}
        calls |= {name: partial(run, feeds) for name, run in padded.items()}
        for name, run in (padded | {"OpenVINO": openvino(path)}).items():
            for size in (1, 4):
                calls[f"{name} by {size}"] = partial(
                    lambda f, each: list(map(f, each)), run, sorted_batches(feeds, size)
                )
        times = time_side_by_side(calls, 3 if "MPNet" in title else 5)
        share = f"{feeds['attention_mask'].mean():.0%} of {feeds['attention_mask'].shape[1]}"
        sorted_peers = [name for name in calls if " by " in name]
        rows.append([title, share, times["Treadle"], speed_up(times, list(padded)), speed_up(times, sorted_peers)])
    print_table("padding", ["Model", "Tokens", "Treadle, ms", "Over the padded batch", "Over sorted texts"], rows)


def attention_with(window: int | None) -> Callable[..., Any]:
    """A window of 0 stands for a causal mask, and None for no mask."""

    def attend(q: Any, k: Any, v: Any) -> Any:
        gap = torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])
        mask = (gap >= 0) & (gap < window) if window else None
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, is_causal=window == 0)

    return attend


def masks() -> None:
    torch.set_num_threads(THREADS)
    heads = tuple(torch.randn(1, 12, 4096, 64) for _ in range(3))
    plain = td.compile(td.from_torch(attention_with(None), heads), threads=THREADS)
    rows: list[list[object]] = []
    for title, window in {"Causal": 0, "A window of 128": 128}.items():
        attend = attention_with(window)
        model = td.compile(td.from_torch(attend, heads), threads=THREADS)
        relative_error(model(*heads), attend(*heads), 1e-5)
        calls: dict[str, Callable[..., Any]] = {"Treadle": model, "plain": plain, "PyTorch": attend}
        times = time_side_by_side({name: partial(call, *heads) for name, call in calls.items()}, 7)
        rows.append([title, times["Treadle"], speed_up(times, ["plain"]), speed_up(times, ["PyTorch"])])
    print_table("masks", ["Mask", "Treadle, ms", "Over our attention with none", "Over PyTorch"], rows)


def beside_pytorch(title: str, module: Any, model: td.Model, arguments: tuple[Any, ...]) -> list[object]:
    """`torch.compile` gets frozen weights and these very shapes."""
    torch.set_num_threads(THREADS)
    torch._dynamo.reset()
    with (
        torch.no_grad(),
        warnings.catch_warnings(),
        importlib.import_module("torch._inductor.config").patch(freezing=True),
    ):
        warnings.simplefilter("ignore")
        relative_error(model(*arguments), module(*arguments), 1e-5)
        calls = {"Treadle": model, "eager": module, "compiled": torch.compile(module, dynamic=False)}
        times = time_side_by_side({name: partial(call, *arguments) for name, call in calls.items()}, 7)
    return [title, times["Treadle"], speed_up(times, ["eager"]), speed_up(times, ["compiled"])]


HEADER = ["Model", "Treadle, ms", "Over eager", "Over `torch.compile`"]


def segments() -> None:
    rows = []
    graph = models.random_graph(50_000, 500_000)
    for kind in ("GraphSAGE", "GCN", "GAT"):
        module = models.graph_network(kind)
        source = td.from_torch(module, graph, dynamic_shapes=({0: DYNAMIC}, {1: DYNAMIC}))
        rows.append(beside_pytorch(kind, module, td.compile(source, threads=THREADS), graph))
    module = models.Dlrm().eval()
    batch, vectors = module.sample(1024), [{0: DYNAMIC}] * len(module.bags)
    source = td.from_torch(module, batch, dynamic_shapes=({0: DYNAMIC}, vectors, vectors))
    rows.append(beside_pytorch("DLRM", module, td.compile(source, threads=THREADS), batch))
    print_table("segments", HEADER, rows)


def experts() -> None:
    rows = []
    for kind in ("Mixtral", "Qwen-MoE"):
        module = models.expert_layer(kind)
        source = td.from_torch(module, (torch.randn(1, 16, 1024),), dynamic_shapes=({1: DYNAMIC},))
        model = td.compile(source, threads=THREADS)
        for tokens in (1, 16, 512):
            rows.append(beside_pytorch(f"{kind}, {tokens}", module, model, (torch.randn(1, tokens, 1024),)))
    print_table("experts", ["Layer and tokens", *HEADER[1:]], rows)
