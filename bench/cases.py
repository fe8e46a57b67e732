"""The benchmark's models, with their inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Case:
    title: str
    dims: dict[str, int]
    make_feeds: Callable[[np.random.Generator], dict[str, Any]]

    def feeds(self) -> dict[str, Any]:
        return self.make_feeds(np.random.default_rng(0))


# The keys are the names of functions in models.py.
CASES = {
    "resnet50": Case(
        "ResNet-50", {"batch": 1}, lambda rng: {"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)}
    ),
    "minilm": Case(
        "MiniLM-L6, 128 tokens",
        {"batch_size": 1, "sequence_length": 128},
        lambda rng: {
            "input_ids": rng.integers(1000, 30000, (1, 128)),
            "attention_mask": np.ones((1, 128), np.int64),
            "token_type_ids": np.zeros((1, 128), np.int64),
        },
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
