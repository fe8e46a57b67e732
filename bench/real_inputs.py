"""Photographs, English text and speech, since the error of a lower precision on noise says little."""

import json
from typing import Any

import models
import numpy as np
from cases import CASES, GPT2_CACHE, Feeds, ort_session

PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket"]
TEXT = (
    "A loom holds the warp threads under tension while the weaver passes the weft between them. Pressing a treadle "
    "lifts some of the threads, and the order in which the treadles are pressed decides the pattern of the cloth."
)
# The start of that text.
PHONEMES = "ɐ lˈuːm hˈoʊldz ðə wˈɔːɹp θɹˈɛdz ˌʌndɚ tˈɛnʃən wˌaɪl ðə wˈiːvɚ pˈæsᵻz ðə wˈɛft bᵻtwˈiːn ðˌɛm."  # noqa: RUF001
# The rest of it.
MORE_PHONEMES = (
    "pɹˈɛsɪŋ ɐ tɹˈɛdəl lˈɪfts sˌʌm ʌvðə θɹˈɛdz, ænd ðɪ ˈɔːɹdɚɹ ɪnwˌɪtʃ ðə tɹˈɛdəlz ɑːɹ pɹˈɛst "  # noqa: RUF001
    "dᵻsˈaɪdz ðə pˈæɾɚn ʌvðə klˈɔθ."  # noqa: RUF001
)


def images(size: tuple[int, int] = (224, 224)) -> Any:
    """Four photographs, as ImageNet classifiers take them."""
    import skimage.data
    import skimage.transform

    pixels = np.stack([skimage.transform.resize(getattr(skimage.data, name)(), size) for name in PHOTOGRAPHS])
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2).astype("f4", order="C")


def token_ids(repository: str, text: str) -> list[int]:
    from transformers import AutoTokenizer

    return list(AutoTokenizer.from_pretrained(repository)(text, verbose=False)["input_ids"])


def passages(count: int) -> Any:
    """128 of BERT's tokens each, from that text and then the project's licence."""
    first, *words, last = token_ids("google-bert/bert-base-uncased", TEXT + (models.ROOT / "LICENSE").read_text())
    return np.array([[first, *words[100 * i :][:126], last] for i in range(count)])


def sound(phonemes: str = PHONEMES) -> Any:
    """As Piper speaks them, at 16 kHz."""
    import scipy.signal

    numbers = json.loads(models.piper().with_suffix(".onnx.json").read_text(encoding="utf-8"))["phoneme_id_map"]
    ids = np.array([[n for sound in f"^{phonemes}$" for n in (*numbers[sound], 0)]])
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], "f4")}
    return scipy.signal.resample_poly(ort_session(models.piper(), 2, {}).run(None, feeds)[0].ravel(), 320, 441)


def speech() -> Any:
    """Whisper's features of that, five times over."""
    from transformers import WhisperFeatureExtractor

    return WhisperFeatureExtractor()(np.tile(sound(), 5), sampling_rate=16000, return_tensors="np")["input_features"]


def real_feeds(name: str, batch: int = 1) -> Feeds:
    """For one of the cases, in its own shapes."""
    feeds = CASES[name].feeds(batch)
    if "pixel_values" in feeds:
        return {"pixel_values": images(feeds["pixel_values"].shape[2:])[:batch]}
    if "input_features" in feeds:
        return {"input_features": speech()}
    if name != "gpt2":
        return feeds | {"input_ids": passages(batch)}
    ids = np.array([token_ids("openai-community/gpt2", TEXT * 3)[: CASES[name].dims()["past"] + 1]])
    session, cache = ort_session(models.gpt2(), 2, {}), {key: feeds[key][:, :, :0] for key in GPT2_CACHE}
    for position in range(ids.shape[1] - 1):
        cache = dict(zip(cache, session.run(None, {"input_ids": ids[:, position, None], **cache})[1:], strict=True))
    return {"input_ids": ids[:, -1:], **cache}


def samples(name: str) -> list[Feeds]:
    """What the peers' quantizers calibrate on. The first is the input that is then timed."""
    feeds = real_feeds(name, 1 if name == "whisper" else 4)
    return [{key: x[i : i + 1] for key, x in feeds.items()} for i in range(len(next(iter(feeds.values()))))]
