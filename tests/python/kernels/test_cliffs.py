"""Layers of unusual shapes and layouts: that each takes its fast path, and that it agrees with PyTorch."""

import models
import numpy as np
import pytest
import torch
import treadle as td
from torch import nn

from support import assert_close, compiled, is_cpu, kernels_run, normal


def check(function, reference, shape, target, sizes=None, tolerance=2e-5):
    """Returns the kernels that ran, as one string."""
    model = compiled(function, ("float32", shape), target=target)
    for x in (normal(*size) for size in sizes or [shape]):
        assert_close(model(x), reference(torch.tensor(x).double()).float().numpy(), tolerance)
    return " ".join(kernels_run(model, {"x0": x}))


def double(array):
    return torch.tensor(array).double()


@pytest.mark.parametrize(
    ("window", "outputs", "options"),
    [
        ((3, 3), 1, {"padding": 1}),
        ((9, 5), 2, {"padding": (4, 0)}),
        ((3, 3), 2, {"padding": 2, "dilation": 2, "stride": (2, 1)}),
        ((7,), 1, {"padding": 3}),
        ((3, 2, 3), 1, {"padding": 1}),
    ],
    ids=str,
)
@pytest.mark.sample(0.5)
def test_few_output_channels(window, outputs, options, target):
    weight, bias = normal(outputs, 19, *window), normal(outputs)
    convolve = getattr(torch, f"conv{len(window)}d")
    kernels = check(
        lambda x: td.nn.conv(x, weight, bias, **options),
        lambda x: convolve(x, double(weight), double(bias), **options),
        ("n", 19, *"dhw"[: len(window)]),
        target,
        [(1, 19, *[9] * len(window)), (2, 19, *[10, 21, 11][: len(window)])],
    )
    assert ("add_taps" in kernels) == is_cpu(target)


@pytest.mark.parametrize(
    ("window", "dilation", "sizes"),
    [((5,), 1, (301,)), ((5,), 3, (302,)), ((5, 5), 1, (21, 18)), ((3, 5), 2, (19, 23))],
)
def test_winograd_with_five_taps(window, dilation, sizes, local_target):
    weight, options = normal(72, 64, *window), {"padding": 2, "dilation": dilation}
    x, convolve = normal(2, 64, *sizes), torch.conv1d if len(window) == 1 else torch.conv2d
    model = compiled(lambda x: td.nn.conv(x, weight, **options), ("float32", x.shape), target=local_target)
    for special in (0.5, np.inf):
        x[1, 7, ..., 9] = special
        assert_close(model(x), convolve(double(x), double(weight), **options).float().numpy(), 1e-5)
    assert any("winograd" in kernel for kernel in kernels_run(model, {"x0": x}))


@pytest.mark.parametrize(("depth", "stride"), [(3, 1), (2, 2)])
def test_winograd_on_a_volume(depth, stride, local_target):
    weight, options = normal(24, 20, depth, 3, 3), {"padding": 1, "stride": (stride, 1, 1)}
    model = compiled(lambda x: td.nn.conv(x, weight, **options), ("float32", (2, 20, 5, 18, 23)), target=local_target)
    x = normal(2, 20, 5, 18, 23)
    for special in (0.5, np.inf):
        x[1, 7, 2, 9, 9] = special
        assert_close(model(x), torch.conv3d(double(x), double(weight), **options).float().numpy(), 1e-5)
    assert any("winograd" in kernel for kernel in kernels_run(model, {"x0": x}))


@pytest.mark.parametrize(
    ("side", "dilation", "stride", "padding"), [(6, 6, 1, 6), (1, 1, 1, 1), (7, 6, 1, 6), (4, 3, 2, 5)]
)
def test_taps_that_meet_only_padding(side, dilation, stride, padding):
    options = {"dilation": dilation, "stride": stride, "padding": padding}
    x, weight = normal(2, 8, side, 9), normal(16, 8, 3, 3)

    def run():
        model = compiled(lambda x: td.nn.conv(x, weight, **options), ("float32", x.shape))
        return model(x), sum(kernel.flops for kernel in model.profile({"x0": x}, runs=1))

    result, flops = run()
    assert_close(result, torch.conv2d(double(x), double(weight), **options).float().numpy())
    weight[3, 0, 0, 1] = np.inf
    result, all_flops = run()
    assert np.isnan(result[:, 3, 0, padding // stride]).all()
    assert flops * (3 if side <= dilation else 1) == all_flops


@pytest.mark.parametrize("size", [(3, 3), (1, 5)])
def test_an_image_is_computed_inside_its_padding(size, target, monkeypatch):
    """A residual reads it too, and later borders lie in memory that earlier layers have used."""
    monkeypatch.setenv("TREADLE_POISON", "1")
    first, second, padding = normal(16, 3, 1, 1), normal(16, 16, *size) / 9, (size[0] // 2, size[1] // 2)

    def layers(x, convolve, first, second):
        y = convolve(x, first)
        for _ in range(3):
            y = y + convolve(y, second, padding=padding)
        return y

    kernels = check(
        lambda x: layers(x, td.nn.conv, first, second),
        lambda x: layers(x, torch.conv2d, double(first), double(second)),
        ("n", 3, "h", "w"),
        target,
        [(1, 3, 1, 1), (2, 3, 13, 22)],
    )
    assert "border" in kernels
    assert "pad" not in kernels


def exported(module, x, tmp_path, **options):
    """Returns the kernels that ran."""
    path = models.export(nn.Sequential(module), {"input": x}, tmp_path / "model.onnx", {2: "h", 3: "w"})
    model = td.compile(path, **options)
    with torch.no_grad():
        assert_close(model(x.numpy()), module(x).numpy(), 2e-5)
    return kernels_run(model, {"input": x.numpy()})


@pytest.mark.parametrize("groups", [1, 4, 24])
def test_an_exported_group_norm(groups, tmp_path, target):
    norm = nn.GroupNorm(groups, 24)
    nn.init.normal_(norm.weight)
    module = nn.Sequential(nn.Conv2d(3, 24, 1), norm, nn.SiLU(), nn.Conv2d(24, 8, 1))
    exported(module, torch.randn(2, 3, 11, 7) + 3, tmp_path, target=target)


class DenseBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(inputs, 16, 1) for inputs in (3, 16, 32, 48, 64))

    def forward(self, x):
        features = [self.layers[0](x)]
        for layer in self.layers[1:]:
            features.append(layer(torch.cat(features, 1).relu()))
        return features[-1].mean((2, 3))


def test_a_dense_block_copies_nothing(tmp_path):
    kernels = exported(DenseBlock(), torch.randn(2, 3, 11, 7), tmp_path)
    assert not [kernel for kernel in kernels if "copy" in kernel or "concatenate" in kernel]


def test_a_transposed_convolution_whose_windows_do_not_overlap(target, tmp_path):
    exported(nn.ConvTranspose2d(8, 19, 2, 2), torch.randn(2, 8, 5, 7), tmp_path, target=target)


def test_a_sigmoid_over_the_whole_range(target):
    x = np.r_[np.linspace(-110, 110, 4001), -88.5, np.inf, -np.inf, np.nan, 1e38, -1e38].astype("f4")
    result = compiled(lambda x: td.exp(x) + 1, ("float32", x.shape), target=target)(x)
    np.testing.assert_allclose(result, (double(x).exp() + 1).float().numpy(), rtol=3e-7 if is_cpu(target) else 1e-6)


@pytest.mark.parametrize("is_constant", [True, False])
def test_16_bit_rows_are_converted_once(is_constant, target):
    weight = normal(131, 70, dtype="f2")
    model = compiled(
        lambda x, w: td.matmul(x, weight if is_constant else w, out_dtype="float32"),
        ("float16", (2, "n", 131)),
        ("float16", weight.shape),
        target=target,
    )
    for x in (normal(2, rows, 131, dtype="f2") for rows in (0, 1, 300)):
        assert_close(model(x, weight), x.astype("f4") @ weight.astype("f4"))


@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_bytes_of_both_signs_stay_bytes(left, right, any_cpu):
    rng = np.random.default_rng(0)
    x, weight = (
        rng.integers(0, 256, shape, "u1").view(dtype) for shape, dtype in [((9, 300), left), ((300, 70), right)]
    )
    model = compiled(lambda x: td.matmul(x, weight, out_dtype="int32"), (left, x.shape), target=any_cpu)
    np.testing.assert_array_equal(model(x), x.astype("i4") @ weight.astype("i4"))
    assert any("int8_" in kernel for kernel in kernels_run(model, {"x0": x}))
