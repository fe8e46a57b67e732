"""A fast kernel's result is finite exactly where the plain sum's is, and what a mask hides reaches no result."""

import numpy as np
import pytest
import scipy.sparse
import torch
import treadle as td

from support import assert_close, assert_equal, compiled, interpret, is_cpu, kernels_run, model_of, node, normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def is_used(name, model, *arrays):
    return any(name in kernel for kernel in kernels_run(model, {f"x{i}": a for i, a in enumerate(arrays)}))


def plain_conv(x, weight):
    """Of 3 x 3 with a padding of 1, in float64."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("ncyxij,ocij->noyx", windows, weight, dtype=np.float64).astype(np.float32)


def pruned(*shape):
    return normal(*shape) * (np.random.default_rng(0).random(shape) < 0.1)


def test_one_infinity_into_winograd(target):
    x, weight = normal(1, 64, 18, 17), normal(64, 64, 3, 3)
    model = compiled(lambda x: td.nn.conv(x, weight, padding=1), ("float32", x.shape), target=target)
    x[0, 5, 8, 8] = np.inf
    assert np.isinf(model(x)).sum() == 576
    x[0, 0, 0, 0], x[0, 63, 17, 16] = np.nan, -np.inf
    assert_close(model(x), plain_conv(x, weight))
    assert is_used("winograd", model, x) == is_cpu(target)


def test_winograd_where_only_its_transforms_overflow():
    x, weight = np.sign(normal(2, 32, 13, 14)) * np.float32(3e38), normal(40, 32, 3, 3) * np.float32(1e-4)
    model = compiled(lambda x: td.nn.conv(x, weight, padding=1), ("float32", ("n", 32, "h", "w")))
    assert_close(model(x), plain_conv(x, weight))
    assert is_used("winograd", model, x)


def test_winograd_with_weights_that_are_not_finite():
    x, weight = normal(1, 32, 16, 16), normal(32, 32, 3, 3)
    weight[3, 4, 0, 0], weight[20, 0, 1, 1] = np.inf, -np.inf
    model = compiled(lambda x: td.nn.conv(x, weight, padding=1), ("float32", x.shape))
    assert_close(model(x), plain_conv(x, weight))
    assert is_used("winograd", model, x)


@pytest.mark.parametrize("tokens", [1, 37, "n"])
def test_the_zeros_of_a_dense_constant_count(tokens, target):
    weight = pruned(512, 256)
    model = compiled(lambda x: x @ weight, ("float32", (tokens, 512)), target=target)
    x = normal(70 if tokens == "n" else tokens, 512)
    x[-1, 7] = np.nan
    assert np.isnan(model(x)).sum() == 256
    x[-1, 7], x[0, 511] = np.inf, -np.inf
    assert_close(model(x), np.einsum("ik,kj->ij", x, weight))
    assert is_used("sparse", model, x) == is_cpu(target)


def test_the_zeros_of_a_convolution_count():
    x, weight = normal(1, 32, 12, 12), pruned(96, 32, 3, 3)
    x[0, 3, 5, 5] = np.inf
    model = compiled(lambda x: td.nn.conv(x, weight, padding=1), ("float32", x.shape))
    assert_close(model(x), plain_conv(x, weight))
    assert is_used("sparse", model, x)


def test_a_sparse_matrix_has_no_zeros_to_count():
    matrix, x = scipy.sparse.csr_array(pruned(64, 128)), normal(128, 20)
    x[7, 3] = np.inf
    assert_close(compiled(lambda x: td.sparse.constant(matrix) @ x, ("float32", x.shape))(x), matrix @ x)


def test_a_batch_norm_whose_scale_would_overflow_the_weights():
    x, weight = normal(1, 4, 3, 3) * np.float32(1e-25), normal(2, 4, 3, 3) * np.float32(1e20)
    zeros, ones, scale = np.zeros(2, np.float32), np.ones(2, np.float32), np.float32([1e20, 1])
    model = compiled(
        lambda x: td.nn.batch_norm(td.nn.conv(x, weight, padding=1), zeros, ones, scale, eps=0), ("float32", x.shape)
    )
    assert_close(model(x), plain_conv(x, weight) * scale[:, None, None])


def spoiled(x, keys):
    """`x` with NaN, infinities and huge numbers at these keys."""
    x = x.copy()
    x[..., keys, :] = np.resize([np.nan, np.inf, -np.inf, 3e38, -3e38], x[..., keys, :].shape)
    return x


@pytest.mark.parametrize("queries", [2, 70])
def test_a_causal_mask_hides_later_keys(queries, target):
    feeds = {"q": normal(1, 2, queries, 8), "k": normal(1, 2, 75, 8), "v": normal(1, 2, 75, 20)}
    model = td.compile(model_of([node("Attention", "q k v", is_causal=1)], feeds, opset=23), target=target)
    first = queries // 2
    clean = model(**feeds)
    for name in "kv":
        result = model(**feeds | {name: spoiled(feeds[name], slice(first, None))})
        assert_equal(result[:, :, :first], clean[:, :, :first])
        assert not np.isfinite(result[:, :, first:]).all(-1).any()
    assert any("attention" in name for name in kernels_run(model, feeds))


@pytest.mark.parametrize(
    ("dtype", "outputs"), [("float16", ["y"]), ("float64", ["y"]), ("float32", ["y", "", "", "qk"])]
)
def test_a_boolean_mask_hides_keys_in_every_route(dtype, outputs):
    mask = np.broadcast_to(np.arange(9) % 3 > 0, (5, 9))
    feeds = {name: normal(1, 2, n, 8, dtype=dtype) for name, n in zip("qkv", (5, 9, 9), strict=True)} | {"mask": mask}
    source = model_of([node("Attention", "q k v mask", outputs)], feeds, [name for name in outputs if name], opset=23)
    model, dirty = td.compile(source), feeds | {name: spoiled(feeds[name], slice(0, None, 3)) for name in "kv"}
    assert_equal(model.run(dirty)["y"], model.run(feeds)["y"])
    assert_equal(interpret(source, dirty)[0], interpret(source, feeds)[0])


@pytest.mark.parametrize("spelling", ["added", "selected"])
def test_masks_that_are_spelled_out(spelling, gpu):
    def attention(q, k, v, mask):
        scores = q @ k.T * 0.5
        masked = scores + td.where(mask, 0.0, -np.inf) if spelling == "added" else td.where(mask, scores, -np.inf)
        return td.nn.softmax(masked) @ v

    q, k, v, mask = normal(6, 8), normal(40, 8), normal(40, 5), np.arange(40) < 30
    for target in ("native", gpu):
        model = compiled(attention, *((x.dtype.name, x.shape) for x in (q, k, v, mask)), target=target)
        assert_equal(model(q, spoiled(k, ~mask), spoiled(v, ~mask), mask), model(q, k, v, mask))


def test_a_causal_mask_from_pytorch():
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    q, k, v = normal(3, 1, 2, 12, 8)
    model = td.compile(td.from_torch(Model(), tuple(map(torch.tensor, (q, k, v)))))
    assert_equal(model(q, spoiled(k, [11]), spoiled(v, [11]))[:, :, :11], model(q, k, v)[:, :, :11])


@pytest.mark.parametrize("queries", [1, 9])
def test_huge_and_infinite_values_that_are_seen(queries, target):
    q, k, v = normal(queries, 4) / 4, normal(100, 4), normal(100, 4)
    v[:, 0], v[70, 1], v[3, 2] = 3e38, np.inf, np.nan
    model = compiled(
        lambda q, k, v: td.nn.softmax(q @ k.T) @ v, *(("float32", x.shape) for x in (q, k, v)), target=target
    )
    expected = torch.softmax(torch.tensor(q @ k.T).double(), -1).numpy() @ v
    np.testing.assert_allclose(model(q, k, v), expected, rtol=1e-5, atol=1e-6)
