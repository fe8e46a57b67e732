"""The memory that `generate()` takes under `torch.compile`, where each new length may bring another graph."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from timing import print_table, resident_bytes

MODELS = {"distilgpt2": "distilbert/distilgpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT_LENGTHS = (5, 9, 17, 30, 64)


def growth(repository: str, backend: str) -> tuple[int, int, int]:
    """The bytes of the weights, those that five calls add, and the graphs that were compiled."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    prompts = [torch.arange(100, 100 + length)[None] for length in PROMPT_LENGTHS]

    def generate() -> list[list[int]]:
        options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
        return [model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist() for ids in prompts]

    expected = generate()
    # The compilers' own code is loaded before the count starts.
    torch.compile(torch.sin, backend=backend)(torch.ones(3))
    before = resident_bytes()
    model.forward = torch.compile(model.forward, backend=backend)
    if generate() != expected:
        raise SystemExit("wrong result: the tokens differ from eager mode's")
    gc.collect()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - 1
    return sum(weight.nbytes for weight in model.parameters()), resident_bytes() - before, graphs


def recompiles() -> None:
    rows: list[list[object]] = []
    for name, repository in MODELS.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            weights, added, graphs = fresh.submit(growth, repository, "treadle").result()
        rows.append([name, graphs, f"{weights / 1e6:.0f}", f"{added / 1e6:.0f}", f"{added / weights:.2f}"])
    print_table("recompiles", ["Model", "Graphs", "Weights, MB", "Added, MB", "Copies"], rows)
