"""Message passing in PyTorch: a gather, a function on edges and a scatter, which Treadle runs as one kernel."""

import time

import torch
import treadle as td


class GraphAttention(torch.nn.Module):  # type: ignore[misc]
    """Each node takes a mean of its neighbours, weighted by a softmax over the edges that lead to it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = torch.nn.Linear(width, width)
        self.score = torch.nn.Linear(width, 2)

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        source, target = edges
        h = self.project(x)
        scores = self.score(h)
        logits = torch.nn.functional.leaky_relu(scores[source, 0] + scores[target, 1], 0.2)
        zeros = x.new_zeros(x.shape[0])
        weights = (logits - zeros.scatter_reduce(0, target, logits, "amax", include_self=False)[target]).exp()
        shares = weights / zeros.index_add(0, target, weights)[target]
        return torch.zeros_like(h).index_add(0, target, shares[:, None] * h[source])


def random_graph(nodes: int, edges: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(nodes, 64), torch.randint(nodes, (2, edges))


def main() -> None:
    torch.manual_seed(0)
    module = GraphAttention(64).eval().requires_grad_(False)
    any_size = torch.export.Dim.DYNAMIC
    source = td.from_torch(module, random_graph(10, 30), dynamic_shapes=({0: any_size}, {1: any_size}))
    # A tensor of these edges by their features would take 128 MB.
    model = td.compile(source, memory_limit=64 << 20)
    print(td.explain(model))
    graph, results = random_graph(20_000, 500_000), []
    for name, run in [("Treadle", model), ("PyTorch", module)]:
        run(*graph)
        start = time.perf_counter()
        results.append(run(*graph))
        print(f"{name}: {(time.perf_counter() - start) * 1e3:.0f} ms")
    print(f"Largest difference: {(results[0] - results[1]).abs().max():.1e}")


if __name__ == "__main__":
    main()
