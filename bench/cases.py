"""The benchmark's models, with their inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, Any]


@dataclass(frozen=True)
class Case:
    title: str
    make_feeds: Callable[[np.random.Generator, int], Feeds]
    sizes: dict[str, int] = field(default_factory=dict)  # Of the symbols other than the batch.
    batch_name: str | None = "batch"
    tolerance: float = 1e-4

    def feeds(self, batch: int = 1) -> Feeds:
        return self.make_feeds(np.random.default_rng(0), batch)

    def dims(self, batch: int = 1) -> dict[str, int]:
        return self.sizes | ({self.batch_name: batch} if self.batch_name else {})


def normal(name: str, *shape: int) -> Callable[[np.random.Generator, int], Feeds]:
    return lambda rng, batch: {name: rng.standard_normal((batch, *shape), np.float32)}


def tokens(rng: np.random.Generator, batch: int) -> Feeds:
    return {"input_ids": rng.integers(1000, 30000, (batch, 128)), "attention_mask": np.ones((batch, 128), np.int64)}


def generation_step(rng: np.random.Generator, batch: int) -> Feeds:
    cache = {name: rng.standard_normal((batch, 12, 127, 64), np.float32) for name in GPT2_CACHE}
    return {"input_ids": rng.integers(0, 50000, (batch, 1)), **cache}


def photograph() -> Any:
    """(3, 400, 600), with values from 0 to 1."""
    import skimage.data

    return skimage.data.coffee().transpose(2, 0, 1).astype("f4", order="C") / 255


GPT2_CACHE = [f"{kind}{layer}" for layer in range(12) for kind in ("key", "value")]

# The keys are the names of functions in models.py.
CASES = {
    "resnet50": Case("ResNet-50", normal("pixel_values", 3, 224, 224)),
    "mobilenet": Case("MobileNetV2", normal("pixel_values", 3, 224, 224)),
    "minilm": Case(
        "MiniLM-L6",
        lambda rng, batch: tokens(rng, batch) | {"token_type_ids": np.zeros((batch, 128), np.int64)},
        {"sequence_length": 128},
        "batch_size",
    ),
    "bert": Case("BERT-base", tokens, {"sequence": 128}),
    "vit": Case("ViT-B/16", normal("pixel_values", 3, 224, 224)),
    "detr": Case("DETR-R50", normal("pixel_values", 3, 480, 640), {"height": 480, "width": 640}, tolerance=1e-3),
    "whisper": Case("Whisper-tiny encoder", normal("input_features", 80, 3000)),
    "gpt2": Case("GPT-2, one token", generation_step, {"past": 127}),
    "faster_rcnn": Case(
        "Faster R-CNN",
        lambda *_: {"image": photograph()[:, :320, 140:460].copy()},
        {"height": 320, "width": 320},
        None,
        1e-3,
    ),
}


def ort_session(source: Path | str | bytes, threads: int, dims: dict[str, int]) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    for name, size in dims.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
