"""Compiles a sentence embedding model, ranks a few sentences with it, and compares it with ONNX Runtime."""

import statistics
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx.numpy_helper
import onnx.parser
import onnxruntime
import treadle as td
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUESTION = "How do I make my neural network run faster?"
SENTENCES = [
    "The cat slept on the warm windowsill all afternoon.",
    "A compiler can make a neural network run faster on a CPU.",
    "Interval training helps you run a marathon.",
    "Quantizing the weights speeds up inference of deep models.",
    "Fold the egg whites gently into the batter.",
]

Feeds = dict[str, Any]


def from_the_hub(texts: list[str]) -> tuple[str | bytes, Feeds]:
    try:
        # One quick question, since a download keeps retrying for a long time.
        get_hf_file_metadata(hf_hub_url(REPOSITORY, "tokenizer.json"), timeout=20)
        download = partial(hf_hub_download, REPOSITORY)
    except Exception:
        download = partial(hf_hub_download, REPOSITORY, local_files_only=True)
    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    # From tokenizers 1.0 on, it is a compiled tokenizer that encodes.
    encoded = (tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer).encode_batch(texts)
    longest = max(sum(e.attention_mask) for e in encoded)  # This tokenizer pads every text to 128 tokens.
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    feeds = {name: np.array([getattr(e, field)[:longest] for e in encoded], np.int64) for name, field in fields.items()}
    return download("onnx/model.onnx"), feeds


def built_in(texts: list[str]) -> tuple[str | bytes, Feeds]:
    """An untrained encoder. It ranks sentences by the words that they share."""
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask) => (float[batch, length, 256] y) {
            embedded = Gather(table, input_ids)
            wide = MatMul(embedded, up)
            active = Tanh(wide)
            y = MatMul(active, down)
        }""")
    rng = np.random.default_rng(0)
    for name, shape in {"table": (4096, 256), "up": (256, 1024), "down": (1024, 256)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 16, name))
    words = [[zlib.crc32(word.strip(".?").encode()) % 4095 + 1 for word in text.lower().split()] for text in texts]
    ids = np.array([row + [0] * (max(map(len, words)) - len(row)) for row in words])
    return model.SerializeToString(), {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}


def milliseconds(calls: list[Callable[[], object]]) -> list[float]:
    """The median time of each call. They take turns, with a pause for the other's threads to go to sleep."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(4):
        for call, times in zip(calls, samples, strict=True):
            time.sleep(0.2)
            for _ in range(25):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) * 1e3 for times in samples]


def main() -> None:
    onnxruntime.disable_telemetry_events()
    try:
        source, feeds = from_the_hub([QUESTION, *SENTENCES])
        name = REPOSITORY
    except OSError:
        print("Hugging Face is out of reach, so this uses a small built-in model.")
        source, feeds = built_in([QUESTION, *SENTENCES])
        name = "the built-in model"

    start = time.perf_counter()
    model = td.compile(source)
    print(f"Compiled {name} in {time.perf_counter() - start:.2f} s.\n")

    hidden = model(**feeds)
    embeddings = (hidden * feeds["attention_mask"][..., None]).sum(axis=1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    print(QUESTION)
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {sentence}")

    session = onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
    expected = session.run(None, feeds)[0]
    ours, theirs = milliseconds([lambda: model.run(feeds), lambda: session.run(None, feeds)])
    print(f"\nTreadle       {ours:6.2f} ms  ({theirs / ours:.2f} times as fast)\nONNX Runtime  {theirs:6.2f} ms")
    print(f"Largest difference: {np.abs(hidden - expected).max() / np.abs(expected).max():.1e} of the largest output")


if __name__ == "__main__":
    main()
