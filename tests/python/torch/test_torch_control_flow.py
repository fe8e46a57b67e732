"""PyTorch's ops that take functions: loops, scans and `flex_attention`."""

import pytest
import torch
import treadle as td
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch_sizes import check_at_sizes
from torch_support import by_backend, check, counting_compiles, traced

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def halve(x, limit):
    return torch.while_loop(
        lambda steps, x: x.abs().sum() > limit, lambda steps, x: (steps + 1, x / 2), (torch.tensor(0), x)
    )


def test_while_loop():
    def arguments(size, scale):
        return [torch.randn(size) * scale, torch.tensor(1.0)]

    check_at_sizes(halve, arguments, (4, 10), (9, 1e6), (3, 0), (0, 1), (2, torch.nan))
    with counting_compiles():
        check(by_backend(halve, fullgraph=True)(*(given := arguments(5, 100))), halve(*given))


@pytest.mark.slow
def test_while_loop_that_counts_with_an_integer():
    def function(x):
        def body(i, total):
            torch._check(i >= 0)
            torch._check(i < x.shape[0])
            return i + 1, total * 0.5 + x.select(0, i)

        count, total = torch.while_loop(lambda i, total: i < x.shape[0], body, (0, x.new_zeros(x.shape[1])))
        return total + count

    check_at_sizes(function, lambda *sizes: [torch.randn(sizes)], (4, 3), (7, 2), (2, 5))


@pytest.mark.slow
def test_the_checks_of_a_body_count_only_when_it_runs():
    def function(table, start):
        return torch.while_loop(lambda at: (at >= 0).all(), lambda at: (table.index_select(0, at),), (start,))[0]

    table = torch.tensor([2, -1, 1, 9])
    model = traced(function, table, torch.tensor([0]))
    assert [model(table, torch.tensor([start])).item() for start in (0, -7)] == [-1, -7]
    with pytest.raises(td.Error, match="index_select"):
        model(table, torch.tensor([3]))


@pytest.mark.slow
def test_nested_loops_and_branches():
    def collatz(n):
        def step(n, steps):
            return torch.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, (n,)), steps + 1

        return torch.while_loop(lambda n, steps: n > 1, step, (n, torch.zeros_like(n)))[1]

    model = traced(lambda x: map_rows(collatz, x), torch.tensor([3, 4]), dynamic_shapes=[{0: Dim.AUTO}])
    assert model(torch.tensor([1, 6, 27])).tolist() == [0, 8, 111]


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 4)

    def forward(self, x):
        def step(state, row):
            state = torch.tanh(self.cell(state) + row)
            return state, state.sum(-1)

        return scan(step, x.new_zeros(x.shape[0], 4), x, dim=1, reverse=True)


def test_scan():
    module = Recurrent()
    with torch.no_grad():
        model = traced(module, torch.randn(2, 5, 4), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
        for x in (torch.randn(3, 9, 4), torch.randn(2, 2, 4)):
            check(model(x), module(x))
        with counting_compiles():
            check(by_backend(module, fullgraph=True)(x), module(x))


@pytest.mark.slow
def test_scans_of_tuples_and_of_complex_values():
    def function(decay, x):
        def combine(a, b):
            return a[0] * b[0], a[1] * b[0] + b[1]

        turns = torch.polar(decay, x)
        last, _ = scan(lambda state, z: (state * z + 1, state.abs()), torch.zeros_like(turns[0]), turns)
        return associative_scan(combine, (decay, x), 0, combine_mode="generic")[1], last

    given = torch.rand(6, 3), torch.randn(6, 3)
    check(traced(function, *given)(*given), function(*given))


def heads(batch, queries, keys):
    return [torch.randn(batch, 4, queries, 16), torch.randn(batch, 2, keys, 16), torch.randn(batch, 2, keys, 8)]


def test_flex_attention_is_fused():
    slopes = torch.rand(4)

    def function(q, k, v):
        def alibi(score, batch, head, query, key):
            return torch.where(query - 1 >= key, torch.tanh(score / 5) * 5 + slopes[head] * (key - query), -torch.inf)

        return flex_attention(q, k, v, alibi, enable_gqa=True)

    shapes = [{0: Dim.AUTO, 2: Dim.AUTO}] * 3
    model = traced(function, *heads(2, 5, 7), dynamic_shapes=shapes)
    for given in (heads(3, 40, 33), heads(2, 2, 130)):
        check(model(*given), function(*given))
    rows = model.profile(dict(zip("qkv", given, strict=True)), runs=1)
    assert any("attention" in row.kernel for row in rows), rows


@pytest.mark.slow
def test_flex_attention_with_a_block_mask_and_its_statistics():
    documents = torch.tensor([0] * 5 + [1] * 9 + [2] * 6)

    def sees(batch, head, query, key):
        return (documents[query] == documents[key]) & (key < query)

    mask = create_block_mask(sees, None, None, 20, 20, device="cpu")

    def function(q, k, v):
        request = AuxRequest(lse=True)
        result, extra = flex_attention(q, k, v, block_mask=mask, scale=0.3, enable_gqa=True, return_aux=request)
        return result, extra.lse

    given = heads(2, 20, 20)
    check(traced(function, *given)(*given), function(*given))
    with counting_compiles():
        check(by_backend(function, fullgraph=True)(*given), function(*given))
