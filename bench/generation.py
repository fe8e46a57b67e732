"""Generating text beside llama.cpp and onnxruntime-genai, and transcribing speech beside CTranslate2."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import generation_peers as peers
import models
import numpy as np
import real_inputs
import torch
import transformers
import treadle.transformers
from generation_peers import THREADS
from peaks import bandwidth
from timing import Timing, print_table, sample_side_by_side, time_side_by_side

TRAINED = {f"SmolLM2-{size}": f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
PROMPT, LONG, STEPS = 512, 4096, 32


def language_model(name: str) -> Any:
    if name in TRAINED:
        return transformers.AutoModelForCausalLM.from_pretrained(TRAINED[name])
    torch.manual_seed(0)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def compiled(model: Any, bits: int) -> Any:
    return treadle.transformers.compile(model, weights=f"int{bits}", precision="int8", threads=THREADS)


def text_ids(count: int) -> list[int]:
    """English prose: a few sentences, and then the project's licence over and over."""
    text = real_inputs.TEXT + " " + " ".join((models.ROOT / "LICENSE").read_text().split()) * 3
    return real_inputs.token_ids(TRAINED["SmolLM2-135M"], text)[:count]


def peer_files(name: str, model: Any, bits: int) -> tuple[Path, Path]:
    """They are made the first time."""
    folder = models.EXPORTS / "generation"
    gguf, genai = folder / f"{name}-{bits}.gguf", folder / f"{name}-{bits}"
    folder.mkdir(parents=True, exist_ok=True)
    if not gguf.exists():
        with tempfile.TemporaryDirectory() as scratch:
            peers.write_gguf(model, Path(scratch) / "half.gguf")
            peers.quantize_gguf(Path(scratch) / "half.gguf", bits, gguf)
    if not (genai / "genai_config.json").exists():
        peers.write_genai(model, bits, genai)
    return gguf, genai


class Treadle:
    """Through transformers' `generate`."""

    def __init__(self, fast: Any, batch: int = 1) -> None:
        self.fast, self.batch = fast, batch
        self.rewind(0)

    def generate(self, ids: list[int], count: int) -> None:
        self.ids += ids
        given = torch.tensor([self.ids] * self.batch)
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
        self.fast.generate(given, attention_mask=torch.ones_like(given), cache=self.cache, **options)

    def rewind(self, length: int) -> None:
        if length == 0:
            self.ids: list[int] = []
            self.cache = transformers.DynamicCache()
        del self.ids[length:]
        self.cache.crop(length - self.cache.get_seq_length())


def time_turns(engines: dict[str, Any], past: int, ids: list[int], count: int, rounds: int) -> dict[str, Timing]:
    """Each engine is given `ids` after `past` tokens, and makes `count`."""

    def turn(engine: Any, _: float) -> list[float]:
        engine.rewind(past)
        start = time.perf_counter()
        engine.generate(ids, count)
        return [time.perf_counter() - start]

    for engine in engines.values():
        engine.rewind(0)
        engine.generate(text_ids(past or 8), 1)
    return sample_side_by_side({name: partial(turn, engine) for name, engine in engines.items()}, rounds, 0)


def saved_bytes(fast: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        fast.step.save(path := Path(folder) / "model.tdl")
        return path.stat().st_size


def share_of_bandwidth(fast: Any) -> float:
    """A shared host's bandwidth can change by half within seconds, so it is measured between turns of decoding."""
    seconds, limits = [], [bandwidth(THREADS)]
    for _ in range(5):
        seconds.append(time_turns({"one": Treadle(fast)}, 0, [1], STEPS, 1)["one"].median)
        limits.append(bandwidth(THREADS))
    return saved_bytes(fast) * STEPS / statistics.median(seconds) / max(limits)


def speed_rows(name: str, model: Any, bits: int) -> list[object]:
    fast, (gguf, genai), room = compiled(model, bits), peer_files(name, model, bits), LONG + 2 * STEPS
    engines: dict[str, Any] = {"Treadle": Treadle(fast), "genai": peers.Genai(genai, room)}
    engines |= {f"llama.cpp, fa {flash}": peers.LlamaCpp(gguf, bool(flash), room) for flash in (0, 1)}
    row: list[object] = [f"{name}, {bits} bits"]
    for past, ids, count in [(0, text_ids(PROMPT), 1), (0, [1], STEPS), (LONG, [1], STEPS)]:
        if past and bits == 8:
            row.append("")
            continue
        times = time_turns(engines, past, ids, count, 3 if past or len(ids) > 1 else 7)
        tokens, ours = max(len(ids), count), times.pop("Treadle")
        print(name, bits, past, tokens, {peer: round(tokens / time.median, 1) for peer, time in times.items()})
        best = min(times, key=lambda peer: times[peer].median)
        row.append(f"{tokens / ours.median:.0f}, **{times[best].over(ours):.2f}×** {best.split(',')[0]}")  # noqa: RUF001
    times = time_turns({"one": Treadle(fast), "eight": Treadle(fast, 8)}, 0, [1], STEPS, 3)
    return [*row, f"{share_of_bandwidth(fast):.0%}", f"{8 * times['one'].over(times['eight']):.2f}"]


def generation() -> None:
    rows = []
    for name in (*TRAINED, "1B"):
        model = language_model(name)
        rows += [speed_rows(name, model, bits) for bits in ((4, 8) if name in TRAINED else (4,))]
    header = ["Model", "Prompt", "Decoding", "At 4,096", "Of the bandwidth", "Eight texts over one"]
    print_table("generation", header, rows)


def divergence(logits: Any, expected: torch.Tensor) -> str:
    own = torch.as_tensor(logits).double().log_softmax(-1)
    return f"{(expected.exp() * (expected - own)).sum(-1).mean():.4f}"


def divergences() -> None:
    rows: list[list[object]] = []
    texts = np.reshape(text_ids(2 * PROMPT), (2, PROMPT))
    for name in TRAINED:
        model = language_model(name)
        with torch.no_grad():
            expected = language_model(name).float()(torch.tensor(texts)).logits.double().log_softmax(-1)
        for bits in (4, 8):
            fast, gguf = compiled(model, bits), peer_files(name, model, bits)[0]
            theirs = np.stack(
                [
                    peer.logits(text, PROMPT).copy()
                    for text in texts.tolist()
                    for peer in [peers.LlamaCpp(gguf, False, PROMPT)]
                ]
            )
            sizes = (f"{size / 1e6:.1f}" for size in (saved_bytes(fast), gguf.stat().st_size))
            errors = (divergence(logits, expected) for logits in (fast(torch.tensor(texts)).logits, theirs))
            rows.append([f"{name}, {bits} bits", *sizes, *errors])
    print_table("divergences", ["Model", "Treadle, MB", "llama.cpp, MB", "Treadle, KL", "llama.cpp, KL"], rows)


def transcription() -> None:
    name, translate = "openai/whisper-base", importlib.import_module("ctranslate2")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sound = np.concatenate([real_inputs.sound(), real_inputs.sound(real_inputs.MORE_PHONEMES)])
    features = transformers.WhisperFeatureExtractor()(sound, sampling_rate=16000, return_tensors="np")["input_features"]
    fast = treadle.transformers.compile(model, precision="int8", threads=THREADS)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    with tempfile.TemporaryDirectory() as folder:
        translate.converters.TransformersConverter(name).convert(folder, quantization="int8", force=True)
        peer = translate.models.Whisper(folder, compute_type="int8", intra_threads=THREADS)

    def transcribe(each: Any) -> Any:
        return each.generate(torch.tensor(features), language="en", task="transcribe")[0]

    calls: dict[str, Any] = {
        "Treadle": partial(transcribe, fast),
        "CTranslate2": lambda: peer.generate(translate.StorageView.from_array(features), [start], beam_size=1)[
            0
        ].sequences_ids[0],
    }
    expected = tokenizer.decode(transcribe(model), skip_special_tokens=True)
    times = time_side_by_side(calls, 5)
    rows: list[list[object]] = []
    for engine, call in calls.items():
        ids = call()
        is_same = tokenizer.decode(ids, skip_special_tokens=True) == expected
        speed_up = f"{times['CTranslate2'].over(times[engine]):.2f}"
        rows.append([engine, times[engine], speed_up, len(ids), "yes" if is_same else "no"])
    print_table("transcription", ["Engine", "ms", "Speed-up", "Tokens", "The words of float32"], rows)


START = """
import sys, time, torch, transformers, treadle.transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
start = time.perf_counter()
fast = treadle.transformers.compile(model, weights="int4", precision="int8", threads=2)
fast.generate(torch.tensor([[1]]), max_new_tokens=1)
print(time.perf_counter() - start)
fast.step.save(sys.argv[2])
"""
CONVERSATIONS = """
import re, sys, numpy as np, treadle as td
def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
def talk(lengths):
    state = model.start()
    for count in lengths:
        places = np.arange(state.length, state.length + count)[None]
        state(places % 1000, np.ones((1, state.length + count), "i8"), places, np.array([count - 1]))
before, model = megabytes("VmRSS"), td.load(sys.argv[1], threads=2)
talk([512] * 4 + [1] * 16)
print(megabytes("VmHWM") - before)
for i in range(1000):
    talk([1 + i % 3])
    if i in (299, 999):
        print(megabytes("VmRSS") - before)
"""


def starting() -> None:
    def run(program: str, *arguments: str) -> list[float]:
        environment = os.environ | {"TREADLE_CACHE_DIR": folder, "TREADLE_CACHE_MB": "4096"}
        return list(
            map(float, subprocess.check_output([sys.executable, "-c", program, *arguments], env=environment).split())
        )

    name = TRAINED["SmolLM2-360M"]
    with tempfile.TemporaryDirectory() as folder:
        first, second = (run(START, name, f"{folder}/model.tdl")[0] for _ in range(2))
        peak, early, late = run(CONVERSATIONS, f"{folder}/model.tdl")
        weights = os.path.getsize(f"{folder}/model.tdl") / 1e6
    config = transformers.AutoConfig.from_pretrained(name)
    needed = weights + 2064 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4 / 1e6
    rows: list[list[object]] = [
        ["Ready to generate, the first time", f"{first:.1f} s"],
        ["From the cache", f"{second:.1f} s"],
        ["Peak memory at 2,064 tokens", f"{peak:.0f} MB, {peak / needed:.2f} times the weights and the cache"],
        ["Memory after 300 and after 1,000 conversations", f"{early:.0f} MB and {late:.0f} MB"],
    ]
    print_table("starting", ["SmolLM2-360M in 4 bits", ""], rows)
