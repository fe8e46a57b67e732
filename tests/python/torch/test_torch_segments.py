"""Graph networks, bags, bins and mixtures of experts."""

import importlib
import warnings

import numpy as np
import pytest
import skipping_models
import torch
import transformers
import treadle as td
from torch.export import Dim
from torch_support import all_dynamic, by_backend, check, counting_compiles, traced

from support import kernels_run, norm_error

F = torch.nn.functional
ANY = Dim.DYNAMIC


@pytest.fixture(autouse=True)
def _seeded_inference(monkeypatch):
    monkeypatch.setenv("TREADLE_POISON", "1")
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def geometric():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return skipping_models.geometric()


def graph(nodes, edges, width=24):
    return torch.randn(nodes, width), torch.randint(nodes, (2, edges))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("GraphSAGE", {}), ("GraphSAGE", {"aggr": "max"}), ("GCN", {}), ("GAT", {"heads": 4}), ("GIN", {})],
)
def test_a_graph_network(kind, options, geometric):
    module = getattr(geometric, kind)(24, 64, 2, 10, **options).eval()
    source = td.from_torch(module, graph(50, 300), dynamic_shapes=({0: ANY}, {1: ANY}))
    # A tensor of edges by features would take 77 MB.
    model, alone = (td.compile(source, memory_limit=40 << 20, threads=threads) for threads in (2, 1))
    assert "over 1 sort of the keys" in td.explain(model)
    x, edges = graph(3000, 300_000)
    for arguments in [(x, edges), (x, edges[:, edges[1].argsort()]), graph(40, 7), graph(2, 500)]:
        assert norm_error(model(*arguments), module(*arguments)) < 1e-5
        assert torch.equal(model(*arguments), alone(*arguments))
    with pytest.raises(td.Error, match=r"index 3000 in .* is out of range"):
        model(x, edges + 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_graph_network_from_onnx(dynamo, geometric, tmp_path):
    module, path = geometric.GraphSAGE(24, 32, 2).eval(), tmp_path / "model.onnx"
    axes = {"x": {0: "nodes"}, "edge_index": {1: "edges"}}
    options = {"dynamic_shapes": axes, "verbose": False} if dynamo else {"dynamic_axes": axes, "opset_version": 18}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, graph(50, 300), path, input_names=list(axes), dynamo=dynamo, **options)
    model, arguments = td.compile(path), graph(70, 900)
    assert "over 1 sort of the keys" in td.explain(model)
    check(model(*arguments), module(*arguments))


def test_a_long_segment_keeps_its_digits():
    def add_up(rows, index):
        return torch.zeros(2, 3).index_add(0, index, rows)

    arguments = torch.full((2_000_000, 3), 0.1), torch.arange(2_000_000) % 2
    assert norm_error(traced(add_up, *arguments)(*arguments), np.full((2, 3), 1e5)) < 1e-6


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_reductions_by_index(dtype):
    def function(x, index, rows):
        cases = [(how, own) for how in ("amax", "amin", "prod", "mean") for own in (False, True)]
        return [x.index_reduce(0, index, rows, how, include_self=own) for how, own in cases], x.T.index_add(
            1, index, rows.T
        )

    arguments = (torch.randn(200, 5) * 3).to(dtype), torch.randint(200, (400,)), (torch.randn(400, 5) * 3).to(dtype)
    model = traced(function, *arguments)
    assert "Segments" in td.explain(model)
    check(model(*arguments), function(*arguments))


def test_segment_reduce():
    def function(x, lengths):
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        cases = [(how, start) for how in ("sum", "mean", "max", "min", "prod") for start in (None, 2)]
        return [
            torch.segment_reduce(x, how, lengths=lengths, initial=start) for how, start in cases
        ], torch.segment_reduce(x, "sum", offsets=offsets)

    x, lengths = torch.randn(12, 20), torch.tensor([3, 0, 8, 1])
    model = traced(function, x, lengths)
    check(model(x, lengths), function(x, lengths))
    with pytest.raises(td.Error, match="the lengths must add up to the size of axis 0"):
        model(x, lengths + 1)
    with pytest.raises(td.Error, match="a segment of 12 rows cannot run from"):
        model(x, torch.tensor([3, -2, 10, 1]))


def test_bins():
    def function(bins, x):
        return bins.bincount(), bins.bincount(x, 9), x.histc(7), x.histc(10, -1, 1.5), bins.float().histc(5, 0, 4)

    example = torch.randint(5, (40,)), torch.randn(40)
    model = traced(function, *example, dynamic_shapes=all_dynamic(*example))
    for arguments in [
        example,
        (torch.randint(300, (200_000,)), torch.randn(200_000)),
        (torch.tensor([3, 3]), torch.ones(2)),
    ]:
        torch.testing.assert_close(model(*arguments), function(*arguments), rtol=1e-4, atol=1e-4)
    with pytest.raises(td.Error, match="negative"):
        model(torch.tensor([1, -1]), torch.ones(2))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("skipped", [None, 3])
def test_embedding_bags(mode, skipped):
    bags = torch.nn.EmbeddingBag(9, 100, mode=mode, padding_idx=skipped)
    arguments = torch.randint(9, (100_000,)), torch.tensor([0, 0, 1, 4, 4, 90_000])
    # The rows of all the bags would take 40 MB.
    model = td.compile(td.from_torch(bags, arguments), memory_limit=8 << 20)
    assert "Segments" in td.explain(model)
    assert norm_error(model(*arguments), bags.double()(*arguments)) < 1e-6


def mixture(kind, width=32, **settings):
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    if kind == "qwen2_moe":
        sizes |= {"num_experts": 12, "moe_intermediate_size": width, "shared_expert_intermediate_size": 40}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=100,
        intermediate_size=width,
        use_cache=False,
        initializer_range=width**-0.5,
        **sizes,
        **settings,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_a_mixture_of_experts(kind):
    module = mixture(kind)
    model = traced(module, torch.randint(100, (2, 9)), dynamic_shapes=[{0: ANY, 1: ANY}])
    assert "only the chosen ones run, in 4 grouped products" in td.explain(model)
    for shape in [(2, 2), (2, 9), (3, 150)]:
        ids = torch.randint(100, shape)
        check(model(ids).logits, module(ids).logits)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_under_torch_compile(tokens):
    layer, x = mixture("mixtral").model.layers[0].mlp, torch.randn(1, tokens, 32)
    with counting_compiles():
        fast = by_backend(layer)
        check(fast(x), layer(x))
        layer.experts.down_proj *= 2
        check(fast(x), layer(x))


class Experts(torch.nn.Module):
    def __init__(self, spelling, width):
        super().__init__()
        self.spelling = spelling
        self.block = (
            mixture("mixtral", width, experts_implementation="batched_mm" if spelling == "gathered" else "grouped_mm")
            .model.layers[0]
            .mlp
        )

    def forward(self, x):
        if self.spelling in ("grouped", "gathered"):
            return self.block(x[None])[0]
        (_, shares, picks), experts = self.block.gate(x), self.block.experts

        def run(rows, which):
            gates, values = (rows @ experts.gate_up_proj[which].mT).chunk(2, -1)
            return F.silu(gates) * values @ experts.down_proj[which].mT

        if self.spelling == "gated":
            return (run(x, slice(None)) * torch.zeros(x.shape[0], 8).scatter(1, picks, shares).T[..., None]).sum(0)
        result = torch.zeros_like(x)
        for expert in range(8):
            tokens, ranks = torch.where(picks == expert)
            result.index_add_(0, tokens, run(x[tokens], expert) * shares[tokens, ranks, None])
        return result


@pytest.mark.parametrize("spelling", ["grouped", "gathered", "gated", "loop"])
def test_a_spelling_of_experts_in_each_precision(spelling):
    module, x = Experts(spelling, 128), torch.randn(70, 128)
    source = td.from_torch(module, (x,), dynamic_shapes=[{0: ANY}])
    for options, least, most in [
        ({}, 0, 1e-5),
        ({"precision": "int16"}, 1e-5, 1e-3),
        ({"precision": "int8"}, 1e-3, 4e-2),
        ({"weights": "int8"}, 1e-3, 3e-2),
        ({"weights": "int4", "precision": "int8"}, 3e-2, 0.25),
    ]:
        model = td.compile(source, **options)
        assert "Experts" in td.explain(model)
        assert any("grouped" in kernel for kernel in kernels_run(model, {"x": x})) == (spelling != "loop")
        # A token whose scores nearly tie may go to another expert.
        errors = (model(x) - module(x)).norm(dim=1) / module(x).norm(dim=1)
        assert least <= errors.median() <= errors.quantile(0.9) < most, options
        assert norm_error(model(x[:1]), model(x)[:1]) < 1e-5


def test_an_idle_expert_is_not_read():
    module, x = Experts("gated", 32), torch.randn(1, 32)
    expected, picks = module(x), module.block.gate(x)[2]
    module.block.experts.down_proj[[e for e in range(8) if e not in picks]] = torch.nan
    check(traced(module, x)(x), expected)


def test_grouped_products_with_weights_that_are_inputs(target):
    def multiply(*operands):
        return torch.ops.transformers.grouped_mm_fallback(*operands)

    importlib.import_module("transformers.integrations.moe")
    rows, stack, ends = torch.randn(50, 8), torch.randn(4, 8, 20), torch.tensor([9, 9, 41, 47], dtype=torch.int32)
    model = td.compile(td.from_torch(multiply, (rows, stack, ends)), target=target)
    check(model(rows, stack, ends), multiply(rows, stack, ends))
    with pytest.raises(td.Error, match="the offsets must rise"):
        model(rows, stack, ends.flip(0))
