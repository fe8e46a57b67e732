"""Attention with few queries, which reads its keys where they lie."""

import numpy as np
import pytest
import torch
import treadle as td

from support import assert_close, assert_equal, normal

ANY = torch.export.Dim.DYNAMIC


def attend(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k.float(), v.float(), mask[:, None], enable_gqa=True)


def operands(batch, heads, shared, depth, width, queries, keys, dtype="float32"):
    arrays = normal(batch, heads, queries, depth), normal(batch, shared, keys, depth, dtype=dtype)
    values, mask = normal(keys, shared, batch, width, dtype=dtype).swapaxes(0, 2), normal(batch, queries, keys) > -1
    mask[:, :, : keys // 3] = False
    mask[..., -1] = True
    return [torch.tensor(np.ascontiguousarray(x)) for x in (*arrays, values, mask)]


def compile_for(examples, target):
    sizes = [{0: ANY, 2: ANY}] * 3 + [{0: ANY, 1: ANY, 2: ANY}]
    return td.compile(td.from_torch(attend, examples, dynamic_shapes=sizes), target=target)


@pytest.mark.sample(0.4)
@pytest.mark.parametrize(
    ("heads", "shared", "depth", "width", "dtype"),
    [(9, 3, 64, 64, "float16"), (7, 1, 32, 48, "float32"), (2, 2, 20, 12, "float32"), (22, 2, 16, 80, "float32")],
)
def test_grouped_heads(heads, shared, depth, width, dtype, any_cpu):
    model = compile_for(operands(2, heads, shared, depth, width, 3, 5, dtype), any_cpu)
    for batch, queries, keys in [(1, 1, 1), (2, 1, 127), (1, 2, 129), (2, 5, 700)]:
        given = operands(batch, heads, shared, depth, width, queries, keys, dtype)
        assert_close(model(*given).numpy(), attend(*given).numpy())


def test_hidden_keys_and_extreme_values():
    q, k, v, mask = operands(3, 4, 2, 16, 16, 1, 300)
    model = compile_for(operands(2, 4, 2, 16, 16, 3, 5), "native")
    assert_equal(model(q, k, v, mask)[1:2].numpy(), model(q[1:2], k[1:2], v[1:2], mask[1:2]).numpy())
    mask[0], mask[:, :, 200] = False, False
    v[2] = 3e38
    expected = attend(q, k, v / 1024, mask) * 1024
    k[:, :, 200], v[:, :, 200] = torch.nan, torch.inf
    for actual, wanted in zip(model(q, k, v, mask), expected, strict=True):
        assert_close(actual.numpy(), wanted.numpy())
