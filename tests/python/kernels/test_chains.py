"""Layers that run together in bands of rows: that they do, and that they agree with PyTorch."""

import numpy as np
import pytest
import torch
import treadle as td
from torch import nn
from torch.nn import functional

from support import assert_close, assert_equal, compiled, is_cpu, kernels_run, normal


def is_banded(model, x):
    return any("banded" in kernel for kernel in kernels_run(model, {model.inputs[0].name: x}))


@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"), [(3, 1, 1, 1), (3, 2, 1, 1), (3, 2, 0, 2), (2, 2, 0, 1)]
)
@pytest.mark.parametrize("batch", [1, "n"])
@pytest.mark.sample(0.4)
def test_two_layers_run_in_bands(size, stride, padding, dilation, batch, target):
    mixing, weight = normal(40, 8, 1, 1), normal(40, 1, size, size)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 40}
    x = normal(1 if batch == 1 else 3, 8, 963 if dilation > 1 else 960, 31)
    model = compiled(
        lambda x: td.nn.conv(td.nn.relu(td.nn.conv(x, mixing)) + 1, weight, **options) + x[:, :1, :1, :1],
        ("float32", (batch, *x.shape[1:])),
        target=target,
    )
    expected = torch.conv2d(
        torch.conv2d(torch.tensor(x), torch.tensor(mixing)).relu() + 1, torch.tensor(weight), **options
    )
    assert_close(model(x), expected.numpy() + x[:, :1, :1, :1])
    assert is_banded(model, x) == is_cpu(target)


def test_an_initial_value_may_read_the_image_outside_any_band():
    x, mixing = normal(1, 3, 256, 256), normal(64, 3, 1, 1)

    def pooled(x):
        y, i, j = td.nn.conv(x, mixing), td.reduce_axis(2), td.reduce_axis(2)
        return td.compute(
            (1, 64, 128, 128), lambda n, c, h, w: td.max(y[n, c, 2 * h + i, 2 * w + j], axis=[i, j], init=y[n, c, 0, 0])
        )

    y = torch.conv2d(torch.tensor(x), torch.tensor(mixing))
    assert_close(td.jit(pooled)(x), functional.max_pool2d(y, 2).maximum(y[:, :, :1, :1]).numpy())


def inverted_residual():
    layers = [
        nn.Conv2d(4, 24, 1),
        nn.ReLU(),
        nn.Conv2d(24, 24, 3, padding=1, groups=24),
        nn.ReLU(),
        nn.Conv2d(24, 8, 1),
    ]
    return nn.Sequential(*layers), (2, 4, 1001, 30)


def mlp():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)), (2, 70001, 16)


def norm_and_product():
    return nn.Sequential(nn.LayerNorm(40), nn.Linear(40, 24)), (30011, 40)


@pytest.mark.parametrize("make", [inverted_residual, mlp, norm_and_product])
def test_any_layers_that_go_row_by_row_form_a_chain(make):
    torch.manual_seed(0)
    module, shape = make()
    x = torch.randn(shape)
    graph = td.from_torch(module.eval(), (x,))
    model = td.compile(graph, threads=2)
    assert_close(model(x.numpy()), module(x).detach().numpy())
    assert is_banded(model, x.numpy())
    assert_equal(td.compile(graph, threads=3)(x.numpy()), model(x.numpy()))


def test_a_chain_takes_any_size():
    mixing, weight = normal(72, 4, 1, 1), normal(72, 1, 3, 3)
    options = {"stride": 2, "padding": 1, "groups": 72}
    model = compiled(
        lambda x: td.nn.conv(td.nn.relu(td.nn.conv(x, mixing)), weight, **options), ("float32", ("n", 4, "h", "w"))
    )
    for shape in [(0, 4, 5, 5), (1, 4, 1, 1), (3, 4, 9, 7), (1, 4, 2, 9000), (2, 4, 3001, 5), (1, 4, 157, 203)]:
        x = normal(*shape)
        expected = torch.conv2d(torch.conv2d(*map(torch.tensor, (x, mixing))).relu(), torch.tensor(weight), **options)
        assert_close(model(x), expected.numpy())


def test_rows_that_are_read_out_of_order_stay_whole():
    x, first, second = normal(40000, 8), normal(8, 64), normal(64, 8)
    model = compiled(lambda x: td.nn.relu(x @ first)[::-1] @ second, ("float32", x.shape))
    assert_close(model(x), np.maximum(x @ first, 0)[::-1] @ second)
    assert not is_banded(model, x)
