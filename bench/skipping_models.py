"""Models with work to skip: text encoders on real paragraphs, graph networks, a DLRM and mixtures of experts."""

import importlib
import itertools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import models
import numpy as np
import torch
import transformers
from cases import Feeds

ENCODERS = {
    "MiniLM-L6, mean": "sentence-transformers/all-MiniLM-L6-v2",
    "MPNet-base, mean": "sentence-transformers/all-mpnet-base-v2",
    "MiniLM-L6 reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
QUERY = "How are names looked up?"


def paragraphs(count: int = 32) -> list[str]:
    """The longest paragraph of prose in Python's language reference, and a seeded sample of the others."""
    pieces = {
        " ".join(piece.split()) for text in topics.values() for piece in text.split("\n\n") if piece[:1].isalpha()
    }
    prose = sorted((piece for piece in pieces if piece.endswith(".")), key=lambda piece: (len(piece), piece))
    return [prose[-1], *np.random.default_rng(0).choice(prose[:-1], count - 1, replace=False).tolist()]


def tokenized(title: str, texts: list[str]) -> Feeds:
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODERS[title])
    parts = ([QUERY] * len(texts), texts) if "reranker" in title else (texts,)
    batch = tokenizer(*parts, padding=True, truncation=True, max_length=256, return_tensors="np")
    return {name: np.asarray(array, "i8") for name, array in batch.items()}


class MeanPooled(torch.nn.Module):  # type: ignore[misc]
    """As sentence-transformers pools."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **inputs: torch.Tensor) -> torch.Tensor:
        tokens = self.encoder(**inputs)[0]
        mask = inputs["attention_mask"].unsqueeze(-1).expand(tokens.size()).to(tokens.dtype)
        pooled: torch.Tensor = (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return pooled


def encoder(title: str) -> Path:
    def write(path: Path) -> None:
        if "reranker" in title:
            module = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODERS[title])
        else:
            module = MeanPooled(transformers.AutoModel.from_pretrained(ENCODERS[title]))
        inputs = {name: torch.from_numpy(x) for name, x in tokenized(title, ["Two words.", "One."]).items()}
        models.export(module, inputs, path, {0: "batch", 1: "sequence"})

    return models.exported(ENCODERS[title].split("/")[1], write)


def geometric() -> Any:
    """PyTorch Geometric's layers. It scripts two classes when it is imported, which PyTorch no longer does."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda scripted: scripted
    return importlib.import_module("torch_geometric.nn")


def graph_network(kind: str, width: int = 128, classes: int = 40) -> Any:
    """Two layers, of the sizes that are usual for ogbn-arxiv."""
    torch.manual_seed(0)
    return getattr(geometric(), kind)(width, width, 2, classes, **({"heads": 4} if kind == "GAT" else {})).eval()


def random_graph(nodes: int, edges: int, width: int = 128) -> tuple[torch.Tensor, torch.Tensor]:
    """Its edges are in no order."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(nodes, width, generator=generator), torch.randint(nodes, (2, edges), generator=generator)


def perceptron(*widths: int) -> torch.nn.Sequential:
    pairs = itertools.pairwise(widths)
    return torch.nn.Sequential(*(layer for pair in pairs for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())))


class Dlrm(torch.nn.Module):  # type: ignore[misc]
    """A recommender with 13 numbers and 26 bags of categories for each sample, as for Criteo's data."""

    def __init__(self, rows: int = 100_000, width: int = 64, tables: int = 26) -> None:
        super().__init__()
        self.bags = torch.nn.ModuleList(torch.nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.bottom = perceptron(13, 512, 256, width)
        self.pairs = torch.nn.Buffer(torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = torch.nn.Sequential(perceptron(width + self.pairs.shape[1], 512, 256), torch.nn.Linear(256, 1))

    def forward(self, numbers: torch.Tensor, indices: list[torch.Tensor], offsets: list[torch.Tensor]) -> Any:
        dense = self.bottom(numbers)
        bags = [bag(*own) for bag, *own in zip(self.bags, indices, offsets, strict=True)]
        features = torch.stack([dense, *bags], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1))

    def sample(self, batch: int, longest: int = 20) -> tuple[Any, ...]:
        lengths = [torch.randint(1, longest, (batch,)) for _ in self.bags]
        indices = [torch.randint(self.bags[0].weight.shape[0], (int(own.sum()),)) for own in lengths]
        return torch.randn(batch, 13), indices, [own.cumsum(0) - own for own in lengths]


def expert_layer(kind: str, width: int = 1024, implementation: str = "grouped_mm") -> Any:
    """transformers' own block. Mixtral has 8 large experts, and Qwen-MoE 60 small ones beside a shared one."""
    torch.manual_seed(0)
    common = {"hidden_size": width, "experts_implementation": implementation}
    if kind == "Mixtral":
        config: Any = transformers.MixtralConfig(intermediate_size=width * 7 // 2, **common)
        block: Any = transformers.models.mixtral.modeling_mixtral.MixtralSparseMoeBlock(config)
    else:
        sizes = {"moe_intermediate_size": width * 11 // 16, "shared_expert_intermediate_size": width * 11 // 4}
        config = transformers.Qwen2MoeConfig(**sizes, **common)
        block = transformers.models.qwen2_moe.modeling_qwen2_moe.Qwen2MoeSparseMoeBlock(config)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    return block.eval()
