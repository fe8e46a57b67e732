"""Boxes and regions of interest. Each row of `rois` is (image, x1, y1, x2, y2)."""

from __future__ import annotations

from typing import Literal

from treadle._error import Error, as_integer, as_integers
from treadle._graphs.apply import apply_op
from treadle._graphs.tensor import Axes, Tensor, TensorLike, to_tensor


def _bins(output_size: Axes, spatial_scale: float, layout: str) -> object:
    size = as_integers(output_size, "the output size")
    if len(size) not in (1, 2) or layout not in ("NCHW", "NHWC"):
        raise Error(f'expected a height and a width, and "NCHW" or "NHWC", but got {output_size!r} and {layout!r}')
    return (size[0], size[-1], float(spatial_scale), layout == "NHWC")


def roi_pool(
    x: TensorLike,
    rois: TensorLike,
    output_size: Axes,
    spatial_scale: float = 1.0,
    *,
    layout: Literal["NCHW", "NHWC"] = "NCHW",
) -> Tensor:
    """The maximum over each bin. Ties round away from zero, and an empty bin is 0. `layout` is the result's too."""
    return apply_op("roi_pool", to_tensor(x), to_tensor(rois), _bins(output_size, spatial_scale, layout))


def roi_align(
    x: TensorLike,
    rois: TensorLike,
    output_size: Axes,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
    *,
    layout: Literal["NCHW", "NHWC"] = "NCHW",
) -> Tensor:
    """The mean of bilinear samples in each bin."""
    sampling = as_integer(sampling_ratio, "the sampling ratio"), bool(aligned)
    bins = _bins(output_size, spatial_scale, layout)
    return apply_op("roi_align", to_tensor(x), to_tensor(rois), None, bins, sampling)


def nms(boxes: TensorLike, scores: TensorLike, iou_threshold: float) -> Tensor:
    """The positions of the boxes, each (x1, y1, x2, y2), that no kept box with a higher score overlaps by more."""
    return apply_op("nms", to_tensor(boxes), to_tensor(scores), None, float(iou_threshold))


def batched_nms(boxes: TensorLike, scores: TensorLike, idxs: TensorLike, iou_threshold: float) -> Tensor:
    """Non-maximum suppression, as `nms`, in which only boxes with the same label in `idxs` compete."""
    return apply_op("nms", *map(to_tensor, (boxes, scores, idxs)), float(iou_threshold), label="batched_nms")
