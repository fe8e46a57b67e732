"""Layers that differ only in their sizes, weights or numbers share one kernel, and each gives its own result."""

import numpy as np
import torch
import treadle as td

from support import assert_close, compiled, kernels_run, normal


def test_the_levels_of_a_pyramid_share_a_kernel():
    weights = [normal(16, 16, 3, 3) / 12 for _ in range(5)]

    def pyramid(x, convolve, wrap):
        for level, weight in enumerate(weights):
            x = convolve(x, wrap(weight), stride=2, padding=1) * (1.25 + level) + 0.5
        return x

    model = compiled(lambda x: pyramid(x, td.nn.conv, np.asarray), ("float32", ("n", 16, "h", "w")))
    for shape in [(1, 16, 1, 1), (2, 16, 37, 70)]:
        x = normal(*shape)
        assert_close(model(x), pyramid(torch.tensor(x), torch.conv2d, torch.tensor).numpy())
    convolutions = [name for name in kernels_run(model, {"x0": x}) if "conv" in name]
    assert len(convolutions) == 5
    assert len(set(convolutions[1:4])) == 1


def test_a_pruned_layer_among_dense_ones_gets_its_own_code():
    weights = [normal(128, 128) / 11 for _ in range(4)]
    for weight in weights[1::2]:
        weight *= np.random.default_rng(0).permutation(np.arange(weight.size) % 20 == 0).reshape(weight.shape)
    weights[3] = np.roll(weights[3], 1, 0)

    def layers(x, tanh):
        for weight in weights:
            x = tanh(x @ weight)
        return x

    x = normal(64, 128)
    model = compiled(lambda x: layers(x, td.tanh), ("float32", x.shape))
    assert_close(model(x), layers(x, np.tanh))
    assert ["sparse" in name for name in kernels_run(model, {"x0": x})] == [False, True] * 2


def test_a_constant_and_an_input_in_the_same_place_do_not_share():
    x, other, weight = normal(20, 24), normal(24, 24), normal(24, 24)
    model = compiled(lambda x, other: x @ weight @ other @ weight, ("float32", x.shape), ("float32", other.shape))
    assert_close(model(x, other), x @ weight @ other @ weight)
