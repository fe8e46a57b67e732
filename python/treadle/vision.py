"""Boxes and regions of interest, as torchvision defines them. Each row of `rois` is (image, x1, y1, x2, y2)."""

from typing import Any, Literal

from treadle import _ops
from treadle._error import Error, as_integer
from treadle._native import native
from treadle._tensor import Tensor, to_tensor

__all__ = ["batched_nms", "nms", "roi_align", "roi_pool"]


def _bins(output_size: Any, spatial_scale: float, layout: str) -> Any:
    size = _ops.integers(output_size, "the output size")
    if len(size) not in (1, 2) or layout not in ("NCHW", "NHWC"):
        raise Error(f'expected a height and a width, and "NCHW" or "NHWC", but got {output_size!r} and {layout!r}')
    return native.Builder.RoiBins(size[0], size[-1], float(spatial_scale), layout == "NHWC")


def roi_pool(
    x: Any, rois: Any, output_size: Any, spatial_scale: float = 1.0, *, layout: Literal["NCHW", "NHWC"] = "NCHW"
) -> Tensor:
    """The maximum over each bin. Ties round away from zero, and an empty bin is 0. `layout` is the result's too."""
    return _ops.run_one("roi_pool", to_tensor(x), to_tensor(rois), _bins(output_size, spatial_scale, layout))


def roi_align(
    x: Any,
    rois: Any,
    output_size: Any,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    layout: Literal["NCHW", "NHWC"] = "NCHW",
) -> Tensor:
    """The mean of bilinear samples in each bin."""
    sampling = native.Builder.RoiSampling(as_integer(sampling_ratio, "the sampling ratio"), bool(aligned), False)
    bins = _bins(output_size, spatial_scale, layout)
    return _ops.run_one("roi_align", to_tensor(x), to_tensor(rois), native.Value(), bins, sampling)


def nms(boxes: Any, scores: Any, iou_threshold: float) -> Tensor:
    """The positions of the boxes, each (x1, y1, x2, y2), that no kept box with a higher score overlaps by more."""
    return _ops.run_one("nms", to_tensor(boxes), to_tensor(scores), native.Value(), float(iou_threshold))


def batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Tensor:
    """The same, but only boxes with one label in `idxs` compete."""
    return _ops.run_one("batched_nms", *map(to_tensor, (boxes, scores, idxs)), float(iou_threshold), method="nms")
