"""Trained models from ONNX and from PyTorch, compared with the framework that they come from.

Name models on the command line to run only those; the table in the docs is then left as it is.
"""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
import torch
import treadle as td
from cases import CASES, GPT2_CACHE, Feeds, ort_session, photograph
from timing import print_table, relative_error, time_side_by_side

Row = list[object]


def timed(title: str, errors: list[object], from_onnx: Callable[[], Any], from_torch: Callable[[], Any]) -> Row:
    times = time_side_by_side({"onnx": from_onnx, "torch": from_torch}, rounds=11)
    return [title, *errors, f"{times['torch'].over(times['onnx']):.2f}"]


def both_ways(name: str, title: str, feeds: Feeds, dims: dict[str, int], tolerance: float = 1e-4) -> Row:
    tensors = {key: torch.from_numpy(array) for key, array in feeds.items()}
    module = models.first_result(getattr(models, f"{name}_module")(), list(feeds))
    calls = [
        partial(td.compile(getattr(models, name)(), dims=dims).run, feeds),
        partial(td.compile(td.from_torch(module, tuple(tensors.values()))), *feeds.values()),
    ]
    with torch.no_grad():
        expected = module(*tensors.values())
    results = next(iter(calls[0]().values())), calls[1]()
    return timed(title, [f"{relative_error(result, expected, tolerance):.0e}" for result in results], *calls)


def of_the_suite(name: str) -> Row:
    case, feeds = CASES[name], CASES[name].feeds()
    if "pixel_values" in feeds:
        size = feeds["pixel_values"].shape[2:]
        picture = torch.nn.functional.interpolate(torch.tensor(photograph())[None], size, mode="bilinear")
        feeds = {"pixel_values": (picture.numpy() - 0.45) / 0.225}
    if "attention_mask" in feeds:
        feeds["attention_mask"][:, 100:] = 0
    return both_ways(name, case.title, feeds, case.dims(), case.tolerance)


def whisper_decoder() -> Row:
    with torch.no_grad():
        heard = models.whisper_module()(torch.from_numpy(CASES["whisper"].feeds()["input_features"]))[0]
    ids = np.arange(50258, 50274)[None]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "encoder_hidden_states": heard.numpy()}
    return both_ways("whisper_decoder", "Whisper-tiny decoder", feeds, {"batch": 1})


def generate(step: Callable[..., Any], prompt: list[int], cache: list[Any], count: int) -> list[int]:
    """Greedily, one token to a call. The cache holds the prompt's first token."""
    tokens = list(prompt)
    for position in range(1, len(prompt) + count - 1):
        logits, *cache = step(np.array([[tokens[position]]]), *cache)
        if position == len(tokens) - 1:
            tokens.append(int(logits.argmax()))
    return tokens[len(prompt) :]


def gpt2() -> Row:
    from transformers import AutoTokenizer

    prompt = AutoTokenizer.from_pretrained("openai-community/gpt2")("The weaver pressed the treadle, and").input_ids
    module = models.gpt2_module()
    expected = module.inner.generate(torch.tensor([prompt]), max_new_tokens=32, min_new_tokens=32, do_sample=False)
    example = (torch.ones(1, 1, dtype=torch.int64), *(torch.zeros(1, 12, 5, 64) for _ in GPT2_CACHE))
    past = torch.export.Dim("past", max=1000)
    graph = td.from_torch(module, example, dynamic_shapes=(None, tuple({2: past} for _ in GPT2_CACHE)))
    steps = td.compile(models.gpt2(), dims={"batch": 1}), td.compile(graph)
    # transformers branches on an empty cache, so a model that was traced with a filled one refuses it.
    _, *cache = steps[0](np.array([prompt[:1]]), *(np.zeros((1, 12, 0, 64), np.float32) for _ in GPT2_CACHE))
    calls = [partial(generate, step, prompt, cache, 32) for step in steps]
    if any(call() != expected[0, len(prompt) :].tolist() for call in calls):
        raise SystemExit("wrong result: GPT-2 generates other tokens than in PyTorch")
    return timed("GPT-2, 32 greedy tokens", ["same tokens"] * 2, *calls)


def piper() -> Row:
    """It has only an ONNX file, so ONNX Runtime is the oracle. The first and last scales are those of its noise."""
    path = models.piper()
    ids = json.loads(Path(f"{path}.json").read_text())["phoneme_id_map"]
    spoken = np.array([[i for phoneme in "^ðə wivɚ pɹɛst ðə tɹɛdəl$" for i in ids[phoneme] + ids["_"]]])
    feeds = {"input": spoken, "input_lengths": np.array([spoken.size]), "scales": np.array([0, 1, 0], np.float32)}
    error = relative_error(td.compile(path).run(feeds)["output"], ort_session(path, 2, {}).run(None, feeds)[0], 1e-3)
    return ["Piper, en_US-ljspeech-medium", f"{error:.0e}", "", ""]


def detr_on_opencl() -> Row:
    """Held to Treadle's own CPU code. PoCL runs it on the CPU too, so its time says nothing."""
    case = CASES["detr"]
    feeds = {"pixel_values": (photograph()[None] - 0.45) / 0.225}
    ours, expected = (td.compile(models.detr(), target=target).run(feeds) for target in ("opencl", "native"))
    error = max(relative_error(ours[name], expected[name], case.tolerance) for name in expected)
    return [f"{case.title} on OpenCL", f"{error:.0e}", "", ""]


ZOO: dict[str, Callable[[], Row]] = {
    **{name: partial(of_the_suite, name) for name in ("resnet50", "vit", "bert", "detr", "whisper")},
    "whisper_decoder": whisper_decoder,
    "gpt2": gpt2,
    "piper": piper,
    "detr_on_opencl": detr_on_opencl,
}


def zoo(names: Sequence[str] = ()) -> None:
    if unknown := set(names) - set(ZOO):
        raise SystemExit(f"unknown model {', '.join(unknown)}; the models are {', '.join(ZOO)}")
    os.environ["TREADLE_CACHE_MB"] = "0"
    rows = []
    for name in names or ZOO:
        rows.append(ZOO[name]())
        print(*rows[-1], sep=" | ", flush=True)
    if not names:
        header = ["Model", "Error from ONNX", "Error from PyTorch", "Ratio"]
        print_table("zoo", header, rows)


if __name__ == "__main__":
    zoo(sys.argv[1:])
