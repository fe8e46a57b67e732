"""Embeds texts of mixed lengths in one padded batch, without computing the padding."""

import time

import numpy as np
import treadle as td
from demo import QUESTION, SENTENCES, Feeds, from_the_hub

ESSAY = "A compiler sees the whole model, so it can tell which work reaches no output. " * 7


def embed(model: td.Model, feeds: Feeds) -> tuple[np.typing.NDArray[np.float32], float]:
    """The mean of each text's tokens, with length 1, and the best time of a few calls."""
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        tokens = model(**feeds)
        seconds.append(time.perf_counter() - start)
    sums = (tokens * feeds["attention_mask"][..., None]).sum(axis=1, dtype=np.float32)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True), min(seconds)


def main() -> None:
    path, feeds = from_the_hub([QUESTION, *SENTENCES, ESSAY])
    print(f"{feeds['attention_mask'].mean():.0%} of the batch is tokens, and the rest is padding.")
    results = []
    # This file returns a row for every token, so only the option lets Treadle leave any out.
    for padding in (None, "attention_mask"):
        model = td.compile(path, padding=padding)
        embeddings, seconds = embed(model, feeds)
        print(f"\nWith padding={padding!r}: {seconds * 1e3:.1f} ms\n{td.explain(model)}")
        results.append(embeddings)
    print(f"\nLargest difference: {np.abs(results[0] - results[1]).max():.1e}")


if __name__ == "__main__":
    main()
