"""Libraries that import onnxruntime, each used as its own manual shows. Nothing here knows of Treadle.

This runs in the environment build/programs, as `program_workloads.py NAME FOLDER [SETTING]`. It saves the results in
the folder, and prints a line of JSON. Then, for each number of seconds that it reads, it prints the times of calls.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from timing import sample

Work = Callable[[], dict[str, Any]]

ROOT = Path(__file__).resolve().parent.parent
MINILM = "Xenova/all-MiniLM-L6-v2"
LINES = [
    "A loom holds the warp threads under tension",
    "while the weaver passes the weft between them.",
    "Pressing a treadle lifts some of the threads,",
    "and the order in which the treadles are pressed",
    "decides the pattern of the cloth.",
    "Invoice 2048: 12 shuttles at 7.50 each",
]


def paragraphs(count: int) -> list[str]:
    """From the project's licence. Their lengths differ, so a batch has padding."""
    words = (ROOT / "LICENSE").read_text().split()
    return [" ".join(words[37 * i :][: 12 + 29 * i % 80]) for i in range(count)]


def fastembed(folder: Path) -> Work:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(MINILM, PoolingType.MEAN, True, ModelSource(hf=MINILM), dim=384)
    model = TextEmbedding(MINILM, cache_dir=str(ROOT / "build" / "programs" / "fastembed"))
    texts = paragraphs(32)
    return lambda: {"embeddings": np.stack(list(model.embed(texts)))}


def rapidocr(folder: Path) -> Work:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (900, 480), "white")
    ImageDraw.Draw(page).multiline_text((40, 40), "\n".join(LINES), "black", ImageFont.load_default(34), spacing=36)
    engine, image = RapidOCR(), np.array(page)

    def read() -> dict[str, Any]:
        result = engine(image)
        return {"text": result.txts, "boxes": result.boxes, "scores": result.scores}

    return read


def piper(folder: Path) -> Work:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", file) for file in (name, f"{name}.json")))
    without_noise = SynthesisConfig(noise_scale=0, noise_w_scale=0)

    def speak() -> dict[str, Any]:
        chunks = voice.synthesize(" ".join(LINES[:2]), without_noise)
        return {"audio": np.concatenate([chunk.audio_float_array for chunk in chunks])}

    return speak


def magika(folder: Path) -> Work:
    from magika import Magika

    model = Magika()
    names = ["README.md", "LICENSE", "Makefile", "pyproject.toml", "CMakeLists.txt", "bench/run.py"]
    paths = [ROOT / name for name in (*names, "src/onnx/import.cpp", "include/treadle/treadle.h")]

    def identify() -> dict[str, Any]:
        results = model.identify_paths(paths)
        return {"labels": [str(each.output.label) for each in results], "scores": [each.score for each in results]}

    return identify


def faster_whisper(folder: Path) -> Work:
    from faster_whisper import vad

    audio = np.load(folder / "speech.npy")
    model = vad.get_vad_model()
    chances = model(audio[: audio.size // 512 * 512].copy())

    def find_speech() -> dict[str, Any]:
        spans = [[span["start"], span["end"]] for span in vad.get_speech_timestamps(audio)]
        return {"spans": spans, "chances": chances}

    return find_speech


def optimum(folder: Path, use_io_binding: bool = False) -> Work:
    from optimum.onnxruntime import ORTModelForFeatureExtraction
    from transformers import AutoTokenizer

    model = ORTModelForFeatureExtraction.from_pretrained(
        MINILM, subfolder="onnx", file_name="model.onnx", use_io_binding=use_io_binding
    )
    tokenizer, texts = AutoTokenizer.from_pretrained(MINILM), paragraphs(8)
    return lambda: {"states": model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state.numpy()}


def optimum_bound(folder: Path) -> Work:
    return optimum(folder, use_io_binding=True)


def optimum_generation(folder: Path) -> Work:
    """A small Llama with random weights, whose cache passes through bound memory. The first run exports it."""
    import torch
    import transformers
    from optimum.onnxruntime import ORTModelForCausalLM

    if not (folder / "exported").exists():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(vocab_size=99, num_hidden_layers=2, eos_token_id=None, **sizes)
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
        ORTModelForCausalLM.from_pretrained(folder / "llama", export=True).save_pretrained(folder / "exported")
    model = ORTModelForCausalLM.from_pretrained(folder / "exported", use_io_binding=True)
    prompts = torch.tensor([[0, 6, 7, 8], [9, 10, 11, 12]])
    options = {"max_new_tokens": 6, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}

    def generate() -> dict[str, Any]:
        result = model.generate(input_ids=prompts, attention_mask=(prompts != 0).long(), **options)
        return {"tokens": result.sequences.numpy(), "logits": torch.stack(result.logits).numpy()}

    return generate


class SessionClock:
    """Adds up the time that is spent in the calls of sessions, and gives each session the benchmark's settings."""

    def __init__(self, session: Any, entries: dict[str, str], options_class: Any) -> None:
        self.seconds = 0.0
        create = session.__init__

        def configured(self: Any, source: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
            options = sess_options or options_class()
            options.enable_cpu_mem_arena = True
            for key, value in entries.items():
                options.add_session_config_entry(key, value)
            create(self, source, options, *args, **kwargs)

        session.__init__ = configured
        session.run, session.run_with_iobinding = self._timed(session.run), self._timed(session.run_with_iobinding)

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            results = method(*args, **kwargs)
            self.seconds += time.perf_counter() - start
            return results

        return timed


def main(name: str, folder: str, spinning: str | None = None) -> None:
    """Without `spinning`, which is "0" or "1", the library runs untouched and is not timed."""
    # What the libraries print must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine = importlib.import_module("onnxruntime")
    entries = {"session.intra_op.allow_spinning": spinning or ""}
    clock = spinning and SessionClock(engine.InferenceSession, entries, engine.SessionOptions)
    start = time.perf_counter()
    work: Work = globals()[name](Path(folder))
    results = work()
    seconds = time.perf_counter() - start
    np.savez(path := Path(folder, f"{os.getpid()}.npz"), **results)
    loaded = "onnxruntime_pybind11_state" in Path("/proc/self/maps").read_text()
    print(json.dumps({"results": str(path), "start": seconds, "loaded_onnxruntime": loaded}), file=answers)
    if not clock:
        return
    inside: list[float] = []

    def call() -> None:
        clock.seconds = 0.0
        work()
        inside.append(clock.seconds)

    for line in sys.stdin:
        whole = sample(call, float(line))
        print(json.dumps([whole, inside[-len(whole) :]]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
