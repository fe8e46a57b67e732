"""Batch inference with Ray Data: compile once, and send the model to each worker."""

import sys
from typing import Any

import numpy as np
import ray
import treadle as td

MODEL = "Xenova/all-MiniLM-L6-v2"


class Embed:
    """A model pickles, so a worker needs neither the ONNX file nor a compile."""

    def __init__(self, model: td.Model, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, tokenizer

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        encoded = self._tokenizer.encode_batch(batch["text"].tolist())
        mask = np.array([e.attention_mask for e in encoded], np.int64)
        mask = mask[:, : mask.sum(axis=1).max()]  # This tokenizer pads every text to 128 tokens.
        ids = np.array([e.ids[: mask.shape[1]] for e in encoded], np.int64)
        states = self._model(input_ids=ids, attention_mask=mask, token_type_ids=ids * 0)
        sums = (states * mask[..., None]).sum(axis=1)
        return {"text": batch["text"], "embedding": sums / np.linalg.norm(sums, axis=1, keepdims=True)}


def embed(texts: list[str], workers: int = 2) -> list[dict[str, Any]]:
    """Each worker has one of the cluster's CPUs, and so the model has one thread."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    model = td.compile(hf_hub_download(MODEL, "onnx/model.onnx"), threads=1)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, it is a compiled tokenizer that encodes.
        tokenizer = tokenizer.compile()
    pool = ray.data.ActorPoolStrategy(size=workers)
    rows = ray.data.from_items([{"text": text} for text in texts], override_num_blocks=2 * workers)
    return list(
        rows.map_batches(
            Embed, fn_constructor_args=(model, tokenizer), batch_size=32, num_cpus=1, compute=pool
        ).take_all()
    )


def main(address: str = "auto") -> None:
    """Needs a running cluster, as from `ray start --head`."""
    ray.init(address=address)
    rows = embed([f"The loom wove {count} threads." for count in range(200)])
    print(f"{len(rows)} embeddings of {len(rows[0]['embedding'])} numbers")


if __name__ == "__main__":
    main(*sys.argv[1:])
