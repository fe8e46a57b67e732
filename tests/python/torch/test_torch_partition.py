"""Under `torch.compile`, PyTorch runs only the ops that Treadle lacks, and `td.explain` lists them."""

import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import treadle as td
from torch import nn
from torch.nn import functional
from torch_support import by_backend, check, counting_compiles, placement
from treadle._torch import table

calls = []


@torch.library.custom_op("partition::shift", mutates_args=())
def shift(x: torch.Tensor, label: str = "") -> torch.Tensor:
    calls.append(label)
    return x + 1


shift.register_fake(lambda x, label="": torch.empty_like(x))


@torch.library.custom_op("partition::double_", mutates_args=["x"])
def double_(x: torch.Tensor) -> None:
    x *= 2


@torch.library.custom_op("partition::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x[:, 0] > 0]


positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size(), x.shape[1]))


@torch.library.custom_op("partition::by_columns", mutates_args=())
def by_columns(x: torch.Tensor) -> torch.Tensor:
    return x.T.contiguous().T


by_columns.register_fake(lambda x: x.new_empty(x.shape))  # With the wrong strides.


@pytest.fixture(autouse=True)
def compiles():
    torch.manual_seed(0)
    calls.clear()
    with counting_compiles() as counted, torch.no_grad():
        warnings.filterwarnings("ignore", "Treadle leaves these ops")
        yield counted


@contextmanager
def warnings_of_treadle():
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(each.message) for each in caught if "Treadle" in str(each.message)]


def test_the_rest_is_compiled_around_an_op_with_one_warning(compiles):
    first, second = nn.Linear(4, 6), nn.Linear(6, 3)

    def function(x):
        h = first(x).relu()
        return second(torch.special.airy_ai(shift(h.T).T) + h)

    fast = by_backend(function)
    with warnings_of_treadle() as messages:
        for rows in (2, 2, 3, 7):
            x = torch.randn(rows, 4)
            check(fast(x), function(x))
    # Two parts for 2 rows, and two for any number.
    assert len(compiles) == 4
    (message,) = messages
    assert "partition.shift.default (Treadle cannot see into a custom op)" in message
    assert "aten.special_airy_ai.default (Treadle has no such op)" in message


def test_parallel_branches_share_their_parts(compiles):
    def function(x):
        airy = torch.special.airy_ai
        return sum(airy(airy(x * scale).sin()).cos() for scale in (1.5, 2.5, 3.5))

    x = torch.randn(5)
    check(by_backend(function)(x), function(x))
    assert len(compiles) == 3


def test_views_sizes_and_allocations_need_no_part(compiles):
    def function(x):
        y = shift(x.T[1:]).view(-1)[: x.shape[0]]
        return torch.empty_like(y).uniform_().shape, shift(y.unsqueeze(0)), y.shape[0] * 2

    x = torch.randn(3, 4).T
    check(by_backend(function, dynamic=True)(x), function(x))
    assert not compiles


def test_an_op_whose_converter_refuses_or_fails_is_left_alone(compiles):
    def function(x):
        q = x.exp()
        return functional.scaled_dot_product_attention(q, q, q).cumsum(-1).tanh() * round(x.sum().item(), 2)

    def fails(*_):
        raise KeyError("lost")

    x = torch.randn(1, 2, 3, 4)
    with (
        mock.patch.dict(table.CONVERTERS, {name: fails for name in table.CONVERTERS if "cumsum" in name}),
        torch._dynamo.config.patch(capture_scalar_outputs=True),
        warnings_of_treadle() as messages,
    ):
        check(by_backend(function)(x), function(x))
    assert len(compiles) == 2
    (message,) = messages
    assert "aten.cumsum.default (its converter failed with KeyError" in message
    assert "round (rounding a symbolic number to digits is not supported)" in message


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_lie_in_memory_as_in_eager_mode(dynamic):
    def function(x):
        y = x.T * 2
        z = shift(y)
        w = z[1:] + y[1:]
        return y, y[1], z, z.T, z[:, 1:], w, w.T, x[0], z.as_strided((2, 2), (1, 2), 1) + 1, shift(w).detach()

    x = torch.randn(5, 4)
    results = by_backend(function, dynamic=dynamic)(x)
    check(results, function(x))
    assert placement([x, *results]) == placement([x, *function(x)])


def test_a_kernel_may_give_other_strides_than_its_trace():
    def function(x):
        y = by_columns(x + 1).reshape(-1)
        return y, y * 2

    x = torch.randn(3, 4)
    check(by_backend(function)(x), function(x))


def test_writes_in_place_on_both_sides():
    norm = nn.Linear(3, 3)
    norm.register_buffer("count", torch.ones(3))

    def function(x):
        x += 1
        before = x * 3
        double_(x[1])
        norm.count.add_(torch.linalg.eigvals(x @ x.T).real.sum().sign())
        torch.ops.aten._print("")
        return before, norm(x) * norm.count

    outcomes = []
    for each in (by_backend(function), function):
        norm.count.fill_(1)
        x = torch.arange(6.0).view(2, 3)
        outcomes.append([each(x), each(x), x, norm.count.clone()])
    check(*outcomes)


def test_random_ops_keep_their_order_and_their_numbers(compiles):
    def function(x):
        late = functional.dropout(shift(x.T.sin()).cos(), 0.3)
        torch.rand(3)
        early = torch.randn(6, 5)
        x += torch.empty_like(x).normal_()
        return late + early, torch.multinomial(late.abs() + 1, 2), torch.randperm(7) * 2

    outcomes = []
    for each in (by_backend(function), function):
        torch.manual_seed(1)
        x = torch.arange(30.0).view(5, 6)
        outcomes.append([each(x), each(x), x, torch.rand(2)])
    check(*outcomes)
    assert len(compiles) == 4


def test_side_effects_keep_their_order_and_happen_once(capfd):
    embedding = nn.Embedding(3, 2)

    def function(x, ids):
        late = shift(x.sin(), "first")
        torch.ops.aten._print("one")
        early = shift(x, "second")
        torch.ops.aten._print("two")
        return late + early + embedding(ids)

    fast = by_backend(function)
    fast(torch.ones(2), torch.tensor([2]))
    with pytest.raises(IndexError):
        fast(torch.ones(2), torch.tensor([3]))
    assert calls == ["first", "second"] * 2
    assert capfd.readouterr().out.split() == ["one", "two"] * 2


def test_sizes_that_depend_on_data_cross_both_ways(compiles):
    layer = nn.Linear(3, 3)

    def function(x):
        kept = x[x[:, 1] > -1] * 2
        rows = layer(positives(kept))
        count = (x > 0).sum().item()
        return rows[:, 1:], shift(rows).sum(0) * kept.shape[0], shift(torch.ones(count)) * rows.shape[0], count

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        fast = by_backend(function, fullgraph=True, dynamic=True)
        for x in (torch.randn(9, 3), torch.randn(20, 3), -torch.ones(4, 3), torch.eye(5, 3)):
            check(fast(x), function(x))
    assert len(compiles) == 3


def test_complex_and_sparse_values_cross():
    def function(x, z):
        values = torch.linalg.eigvals(torch.complex(x, x.T) * z.conj())
        return (values * z[0]).conj(), values.abs() + 1, (x * 2).to_sparse()

    arguments = torch.randn(3, 3), torch.randn(3, 3, dtype=torch.complex64)
    check(by_backend(function)(*arguments), function(*arguments))


def test_the_body_of_a_branch_or_a_loop_is_compiled_around_an_op(compiles):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: shift(x * 2).sin(), lambda x: x.cos(), (x,))
        return torch.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, shift(y).tanh()), (torch.tensor(0), y))[1] * 2

    fast = by_backend(function)
    for x in (torch.ones(3), -torch.ones(3)):
        y = (x * 2 + 1).sin() if x.sum() > 0 else x.cos()
        check(fast(x), (((y + 1).tanh() + 1).tanh() + 1).tanh() * 2)
    # Before and after; two for one arm and one for the other; the loop's test and its body.
    assert len(compiles) == 7


def test_a_changed_weight_of_any_part_is_seen():
    layers = nn.Linear(4, 4), nn.Linear(4, 4)

    def function(x):
        return layers[1](shift(layers[0](x)) @ shift(layers[0].weight))

    fast, x = by_backend(function), torch.randn(3, 4)
    for layer in layers * 2:
        check(fast(x), function(x))
        layer.weight.data.numpy()[0] += 1


def test_gradients_that_a_function_turns_on_itself_work():
    layer = nn.Linear(3, 1)

    def function(x):
        with torch.enable_grad():
            return layer(x).sum()

    with warnings_of_treadle() as messages:
        by_backend(function)(torch.ones(3)).backward()
    check(layer.weight.grad, torch.ones(1, 3))
    assert ["no gradients" in message for message in messages] == [True]


def test_a_graph_on_another_device_is_left_whole():
    with warnings_of_treadle() as messages:
        assert by_backend(lambda x: x.sin() + 1)(torch.ones(3, device="meta")).is_meta
    assert ["these are on meta" in message for message in messages] == [True]


PADDING = torch.arange(7) >= torch.tensor([[7], [4], [0]])


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {"src_key_padding_mask": PADDING}),
        ({"norm_first": True, "activation": "gelu"}, {}),
        ({}, {"src_mask": torch.ones(7, 7).triu(1).bool(), "src_key_padding_mask": PADDING}),
        ({}, {"src_mask": torch.arange(12 * 49.0).view(12, 7, 7) % 3}),
    ],
    ids=["padding", "norm first", "both masks", "float mask"],
)
def test_the_fast_path_of_an_encoder_layer(options, masks, compiles):
    layer, x = nn.TransformerEncoderLayer(16, 4, 24, batch_first=True, **options).eval(), torch.randn(3, 7, 16)
    for weight in layer.parameters():
        weight += 0.1 * torch.randn_like(weight)
    check(by_backend(layer)(x, **masks), layer(x, **masks))
    assert len(compiles) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_transformer_encoder_is_compiled_whole():
    warnings.filterwarnings("error", "Treadle")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, batch_first=True), 2).eval()
    fast = by_backend(encoder, fullgraph=True, dynamic=True)
    for batch, length in [(2, 7), (3, 5)]:
        x, padding = torch.randn(batch, length, 16), torch.arange(length) >= torch.arange(batch)[:, None] + 2
        # Eager mode zeroes the padded tokens by way of nested tensors, which PyTorch switches off as it compiles.
        check(fast(x, src_key_padding_mask=padding)[~padding], encoder(x, src_key_padding_mask=padding)[~padding])


def test_a_causal_mask_does_not_break_the_graph():
    warnings.filterwarnings("error", "Treadle")
    model, x = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).eval(), torch.randn(2, 5, 8)
    fast, causal = by_backend(model, fullgraph=True), nn.Transformer.generate_square_subsequent_mask(5)
    for mask in (causal, causal.T.contiguous()):
        check(fast(x, x, src_mask=mask, tgt_mask=mask), model(x, x, src_mask=mask, tgt_mask=mask))


@pytest.mark.parametrize("average", [False, True])
def test_the_fast_path_of_attention(average):
    warnings.filterwarnings("error", "Treadle")
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True).eval(), torch.randn(3, 7, 16)
    weights = layer.in_proj_weight, torch.randn(48), layer.out_proj.weight, torch.randn(16)

    def function(x):
        kernel = torch._native_multi_head_attention(x, x, x, 16, 4, *weights, PADDING, True, average, 1)
        return kernel, layer(x, x, x, PADDING, average_attn_weights=average)

    check(by_backend(function)(x), function(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 2)

    def forward(self, ids, scale=1):
        x, _ = self.lstm(self.embedding(ids).tanh())
        return shift(self.head(x) * scale).softmax(-1)


def test_explain_lists_what_is_left_and_why():
    with warnings_of_treadle() as messages:
        explanation = td.explain(Tagger().eval(), torch.tensor([[1, 2]]), scale=2)
    line = Tagger.forward.__code__.co_firstlineno
    lines = explanation.splitlines()
    assert not messages
    assert lines[0].startswith(f"Treadle compiled {explanation.compiled} of {explanation.total} operations")
    assert (explanation.parts, explanation.share) == (3, explanation.compiled / explanation.total)
    assert 0 < explanation.compiled < explanation.total - 1
    custom = lines.index("Left to PyTorch, since Treadle cannot see into a custom op:")
    assert lines[custom + 1] == f"  partition.shift.default, at {__file__}:{line + 2}"
    (kept,) = [i for i, text in enumerate(lines) if "since TorchDynamo did not capture them" in text]
    assert lines[kept + 1].endswith(f" in LSTM, at {__file__}:{line + 1}")
    assert "does not support RNN, GRU, or LSTM" in lines[-1]


def test_explain_counts_operations_and_names_a_graph_break():
    def function(x):
        y = x.sin().T
        return y.cos() if y.sum() > 0 else y

    assert td.explain(torch.sigmoid, torch.ones(2)) == "Treadle compiled 1 of 1 operation (100%), in 1 part."
    lines = td.explain(function, torch.ones(2, 2)).splitlines()
    assert lines[:2] == ["Treadle compiled 4 of 4 operations (100%), in 2 parts.", "TorchDynamo broke the graph:"]
    assert lines[2].endswith(f"{__file__}:{function.__code__.co_firstlineno + 2}")
    with pytest.raises(td.Error, match="or a PyTorch module or function"):
        td.explain("model.onnx")
