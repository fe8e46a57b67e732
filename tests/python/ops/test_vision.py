import numpy as np
import pytest
import torch
import torchvision
import treadle as td

from support import assert_close, assert_equal, f32, model_of, node, normal, session_of

X = normal(2, 37, 20, 25)


def regions(count=60):
    """Ties, tiny and reversed regions, and some outside the image."""
    rng = np.random.default_rng(0)
    corners = rng.integers(-30, 110, (count, 2)) / 2
    return f32(np.column_stack([rng.integers(0, 2, count), corners, corners + rng.integers(-4, 60, (count, 2)) / 2]))


def run(op, x, rois, layout, target, *args):
    data, boxes = (
        td.input("x", ("n", *x.shape[1:]) if layout == "NCHW" else ("n", "h", "w", "c"), x.dtype),
        td.input("rois", ("r", 5)),
    )
    model = td.compile(td.Graph([data, boxes], [op(data, boxes, *args, layout=layout)]), target=target)
    return model(x, rois) if layout == "NCHW" else model(x.transpose(0, 2, 3, 1), rois).transpose(0, 3, 1, 2)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
class TestAgainstTorchvision:
    def test_roi_pool(self, layout, dtype, target):
        x = X.astype(dtype)
        expected = torchvision.ops.roi_pool(torch.tensor(x).float(), torch.tensor(regions()), (7, 5), 0.5)
        assert_equal(run(td.vision.roi_pool, x, regions(), layout, target, (7, 5), 0.5), expected.numpy().astype(dtype))

    @pytest.mark.parametrize(("ratio", "aligned"), [(2, False), (-1, False), (-1, True)])
    @pytest.mark.sample(0.3)
    def test_roi_align(self, ratio, aligned, layout, dtype, target):
        x, options = X.astype(dtype), ((7, 5), 0.5, ratio, aligned)
        expected = torchvision.ops.roi_align(torch.tensor(x).float(), torch.tensor(regions()), *options)
        actual = run(td.vision.roi_align, x, regions(), layout, target, *options)
        assert_close(actual, expected.numpy().astype(dtype), 1e-5 if dtype == "float32" else 1e-3)


@pytest.mark.parametrize("op", [td.vision.roi_pool, td.vision.roi_align])
def test_no_regions_wild_regions_and_a_wrong_image(op):
    options = (2, 1.0) if op is td.vision.roi_pool else (2, 1.0, 2)
    assert run(op, X, regions(0), "NCHW", "native", *options).shape == (0, 37, 2, 2)
    wild = f32([[0, np.nan, -np.inf, 1e30, np.inf], [1, -1e30, 3, 1e30, np.nan]])
    assert run(op, X, wild, "NCHW", "native", *options).shape == (2, 37, 2, 2)
    with pytest.raises(td.Error, match="region 0 is in image 2, but there are 2 images"):
        run(op, X, f32([[2, 0, 0, 5, 5]]), "NCHW", "native", *options)


def test_onnx_max_roi_pool(target):
    feeds = {"x": X, "rois": regions()}
    source = model_of([node("MaxRoiPool", "x rois", pooled_shape=[3, 4], spatial_scale=0.5)], feeds)
    assert_equal(td.compile(source, target=target)(**feeds), session_of(source).run(None, feeds)[0])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_transposes_of_every_size(dtype, target):
    x = td.input("x", (2, "a", "b"), dtype)
    model = td.compile(td.Graph([x], [x.transpose(0, 2, 1)]), target=target)
    for shape in [(2, 0, 20), (2, 3, 50), (2, 16, 16), (2, 17, 49), (2, 100, 8), (2, 300, 301)]:
        assert_equal(model(normal(*shape, dtype=dtype)), normal(*shape, dtype=dtype).transpose(0, 2, 1))


@pytest.mark.parametrize("ratio", [2, -1])
def test_vectors_run_along_the_channels_and_not_the_samples(ratio):
    x, rois = td.input("x", (1, 64, 20, 20)), td.input("rois", (10, 5))
    loops = str(td.lower(td.Graph([x, rois], [td.vision.roi_align(x, rois, 7, 1.0, ratio)]))).splitlines()
    vectorized = [line.split()[1] for line in loops if line.endswith("vectorized {")]
    assert vectorized
    assert all(name.startswith("c.") for name in vectorized)
    # Those vectors would be gathers, were the input not copied with its channels last.
    assert any(line.startswith("kernel") and "channels_last(" in line for line in loops)
