"""Winograd, windows and attention: that each is chosen, and that it agrees with PyTorch on awkward shapes."""

import numpy as np
import pytest
import torch
import treadle as td
from torch.nn import functional

from support import assert_close, assert_equal, compiled, is_cpu, kernels_run, normal


def is_used(name, model, *arrays):
    return any(name in kernel for kernel in kernels_run(model, {f"x{i}": a for i, a in enumerate(arrays)}))


@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [((1, 64, 30, 29), 64, 1), ((3, 37, 14, 15), 50, 0), ((2, 256, 7, 7), 200, 1), (("n", 48, "h", "w"), 72, 1)],
    ids=str,
)
def test_winograd(shape, outputs, padding, target):
    weight, bias = normal(outputs, shape[1], 3, 3), normal(outputs)
    model = compiled(
        lambda x: td.nn.relu(td.nn.conv(x, weight, bias, padding=padding)), ("float32", shape), target=target
    )
    sizes = [(1, 48, 1, 1), (2, 48, 2, 9), (1, 48, 41, 67)] if "n" in shape else [shape]
    for x in (normal(*size) for size in sizes):
        expected = torch.conv2d(*(torch.tensor(a).double() for a in (x, weight, bias)), padding=padding).relu()
        assert_close(model(x), expected.float().numpy(), 4e-6)
    assert is_used("winograd", model, x) == is_cpu(target)


@pytest.mark.parametrize("options", [{"stride": 2}, {"groups": 2}], ids=str)
def test_other_convolutions_are_not_taken_for_winograd(options):
    x, weight = normal(1, 64, 20, 20), normal(64, 64 // options.get("groups", 1), 3, 3)
    model = compiled(lambda x: td.nn.conv(x, weight, **options), ("float32", x.shape))
    assert_close(model(x), torch.conv2d(torch.tensor(x), torch.tensor(weight), **options).numpy())
    assert not is_used("winograd", model, x)


@pytest.mark.parametrize(
    ("window", "options", "sizes"),
    [
        ((3,), {"padding": 1}, [(1,), (6,), (301,)]),
        ((3,), {"padding": 0, "dilation": 7}, [(15,), (44,), (301,)]),
        ((3, 3), {"padding": 3, "dilation": (3, 2)}, [(1, 1), (9, 14), (25, 30)]),
        ((3, 1), {"padding": (1, 0)}, [(1, 1), (18, 7)]),
        ((5, 3), {"padding": (2, 1), "stride": (2, 1)}, [(1, 1), (9, 22)]),
        ((3, 1, 1), {"padding": (1, 0, 0)}, [(1, 2, 3), (9, 4, 5)]),
    ],
    ids=str,
)
def test_winograd_along_one_axis_or_with_dilation(window, options, sizes, target):
    weight = normal(72, 80, *window)
    shape = ("n", 80, *"dhw"[: len(window)])
    model = compiled(lambda x: td.nn.conv(x, weight, **options), ("float32", shape), target=target)
    convolve = getattr(torch, f"conv{len(window)}d")
    for size in sizes:
        x = normal(2, 80, *size)
        x.flat[x.size // 3] = np.inf
        expected = convolve(torch.tensor(x).double(), torch.tensor(weight).double(), **options).float().numpy()
        actual, is_finite = model(x), np.isfinite(expected)
        assert_equal(actual[~is_finite], expected[~is_finite])
        assert_close(actual[is_finite], expected[is_finite], 4e-6)
    assert is_used("winograd", model, x) == is_cpu(target)


def test_large_weights_get_the_square_that_suits_the_image():
    weight = normal(512, 512, 3, 3)
    model = compiled(lambda x: td.nn.conv(x, weight, padding=1), ("float32", (1, 512, "h", "w")))
    flops = []
    for side in (4, 40):
        x = normal(1, 512, side, side)
        assert_close(model(x), torch.conv2d(torch.tensor(x), torch.tensor(weight), padding=1).numpy())
        flops.append(sum(kernel.flops for kernel in model.profile({"x0": x}, runs=1)) / (2 * 512 * 512 * side**2))
    assert flops == [16 / 4, 36 / 16]


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (5, 1), (2, 2)])
@pytest.mark.parametrize("channels", [16, 43])
@pytest.mark.sample(0.4)
def test_windows(size, stride, channels, target):
    weight, options = normal(channels, 1, size, size), {"stride": stride, "padding": size // 2}

    def layers(x):
        image = x.transpose(0, 3, 1, 2) * 2
        image = td.nn.conv(image, np.eye(channels, dtype="f4")[:, :, None, None])
        depthwise = td.nn.relu(td.nn.conv(image, weight, groups=channels, **options))
        return [depthwise, td.nn.max_pool(image, size, **options), td.nn.avg_pool(image, size, **options)]

    model = compiled(layers, ("float32", ["n", "h", "w", channels]), target=target)
    for shape in [(1, 1, 1), (2, 3, 4), (1, 7, 7), (1, 20, 33)]:
        x = normal(*shape, channels)
        image = torch.tensor(x).permute(0, 3, 1, 2) * 2
        expected = [
            torch.conv2d(image, torch.tensor(weight), groups=channels, **options).relu(),
            functional.max_pool2d(image, size, **options),
            functional.avg_pool2d(image, size, **options),
        ]
        for actual, wanted in zip(model(x), expected, strict=True):
            assert_close(actual, wanted.numpy())


def test_a_flattened_image_feeds_a_linear_layer(target):
    x, mixing, weight = normal(9, 24, 5, 3), normal(24, 24, 1, 1), normal(40, 360)
    model = compiled(
        lambda x: td.nn.linear(td.nn.conv(x, mixing).reshape(9, -1), weight), ("float32", x.shape), target=target
    )
    assert_close(model(x), torch.conv2d(torch.tensor(x), torch.tensor(mixing)).flatten(1).numpy() @ weight.T)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_parts_are_computed_in_their_concatenation(axis, target):
    weights = [normal(n, 24, 16, 1, 1)[0] for n in (1, 2)]

    def layers(m, conv, x):
        a, b = (conv(x, w) for w in weights)
        both = m.concatenate([a, b * 2], axis)
        # A part that has its place already, and one that is only a view, are copied.
        return [
            m.concatenate([b[:, :, ::-1], a, b, both[: a.shape[0], :24, : a.shape[2]]], axis).sum(3),
            both.max(3),
            a + 1,
        ]

    model = compiled(lambda x: layers(td, td.nn.conv, x), ("float32", ["n", 16, "h", 5]), target=target)
    for x in (normal(1, 16, 1, 5), normal(3, 16, 9, 5)):
        for actual, wanted in zip(
            model(x), layers(np, lambda x, w: np.einsum("nchw,oc->nohw", x, w[:, :, 0, 0]), x), strict=True
        ):
            assert_close(actual, wanted)
    assert not is_used("concatenate", model, x)


def test_an_output_is_concatenated_in_place():
    x, a, b = normal(7, 20), normal(20, 33), normal(20, 17)
    model = compiled(lambda x: td.concatenate([x @ a, x, td.nn.relu(x @ b)], 1), ("float32", ["n", 20]))
    assert_close(model(x), np.concatenate([x @ a, x, np.maximum(x @ b, 0)], 1))
    assert not is_used("concatenate", model, x)


def test_queries_keys_and_values_are_one_product(target):
    x, weights, mask = normal(2, 30, 24), [normal(24, n) for n in (32, 32, 16)], normal(30)
    weights[1] = weights[1][::-1].copy()

    def project(x):
        return [(x @ w + 1).reshape(2, 30, 4, -1) for w in weights]

    model = compiled(lambda x: attend(*project(x), mask), ("float32", x.shape), target=target)
    assert_close(model(x), expected_attention(*project(x), mask), 1e-4)
    assert sum("matmul" in kernel for kernel in kernels_run(model, {"x0": x})) == 1


def attend(q, k, v, mask, zeroes_nan=False):
    """The operands are (batch, tokens, heads, depth), as a projection leaves them."""
    scores = q.transpose(0, 2, 1, 3) * 0.5 @ k.transpose(0, 2, 3, 1)
    chances = td.nn.softmax(scores / 3 + mask)
    chances = td.where(td.isnan(chances), 0, chances) if zeroes_nan else chances
    return (chances @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)


def expected_attention(q, k, v, mask, zeroes_nan=False):
    q, k, v, mask = (torch.tensor(a).double() for a in (q, k, v, mask))
    chances = torch.softmax(torch.einsum("bihd,bjhd->bhij", q, k) / 6 + mask, -1)
    return torch.einsum("bhij,bjhe->bihe", chances.nan_to_num() if zeroes_nan else chances, v).float().numpy()


@pytest.mark.parametrize("zeroes_nan", [False, True])
@pytest.mark.parametrize(("depth", "width"), [(64, 64), (20, 37), (3, 1), ("d", "e")])
@pytest.mark.sample(0.25)
def test_attention(depth, width, zeroes_nan, target):
    shapes = ["b", "i", "h", depth], ["b", "j", "h", depth], ["b", "j", "h", width], ["b", 1, "i", "j"]
    model = compiled(lambda *xs: attend(*xs, zeroes_nan), *(("float32", s) for s in shapes), target=target)
    for b, h, i, j in [
        (1, 1, 1, 1),
        (2, 3, 1, 50),
        (1, 2, 3, 7),
        (1, 1, 7, 0),
        (0, 2, 5, 5),
        (2, 2, 50, 33),
        (1, 3, 130, 700),
    ]:
        sizes = {"b": b, "h": h, "i": i, "j": j, "d": 9 + i % 8, "e": 70}
        q, k, v, mask = (normal(n + 1, *(sizes.get(s, s) for s in shape))[0] for n, shape in enumerate(shapes))
        mask[mask > 1] = -np.inf
        mask[:, :, 2:3] = -np.inf  # A row that sees nothing.
        assert_close(model(q, k, v, mask), expected_attention(q, k, v, mask, zeroes_nan))
    assert is_used("attention", model, q, k, v, mask)


def test_attention_keeps_a_nan_to_its_row_and_survives_huge_scores():
    q, k, mask = normal(1, 20, 2, 16) * 50, normal(1, 40, 2, 16), np.full((40,), np.finfo("f4").min)
    q[0, 5, 1, 3] = np.nan
    model = compiled(attend, *(("float32", a.shape) for a in (q, k, k, mask)))
    assert_close(model(q, k, k, mask * 0), expected_attention(q, k, k, mask * 0), 1e-4)
    # In float32 that mask swallows the scores, so every key counts alike.
    assert_close(model(q, k, k, mask)[0, 0], k[0].mean(0))


def test_attention_is_left_alone_where_it_is_something_else():
    q = normal(2, 30, 16)

    def scores(x):
        return x @ x.transpose(0, 2, 1)

    tensor = torch.tensor(q)
    for axis, keeps_chances in [(1, False), (2, True)]:
        chances = torch.softmax(tensor @ tensor.mT / 9, axis)

        def function(x, axis=axis, keeps_chances=keeps_chances):
            p = td.nn.softmax(scores(x) / 9, axis)
            return [p @ x, p if keeps_chances else x]

        model = compiled(function, ("float32", q.shape))
        assert not is_used("attention", model, q)
        assert_close(model(q)[0], (chances @ tensor).numpy())
        assert_equal(model(q)[1].shape, (chances if keeps_chances else q).shape)


@pytest.mark.parametrize("other", ["x86-64-v3", "x86-64-v4", "aarch64-linux"])
def test_every_generator_compiles_for_every_target(other):
    """Only those that this CPU can run are run, by the other tests."""
    x, image, w = (
        td.input("x", ("n", 64)),
        td.input("image", (1, 64, 16, 16)),
        td.sparse.input("w", (64, 64), block=(8, 1)),
    )
    features = td.nn.conv(image, normal(64, 64, 3, 3), padding=1)
    outputs = [x.astype(dtype)[x > 0] for dtype in ("bool", "float16", "float32", "float64")]
    outputs += [
        td.nonzero(x),
        td.cumsum(x),
        td.cumprod(x, 0),
        td.topk(x.flatten(), 3)[1],
        td.vision.nms(x[:, :4], x[:, 4], 0.5),
    ]
    outputs += [
        x @ w.T,
        x @ (normal(64, 640) * (normal(64, 640) > 2)),
        td.nn.softmax(x @ x.T) @ x,
        td.nn.max_pool(features, 3),
    ]
    assert other in repr(td.compile(td.Graph([x, image, w], outputs), target=other))
