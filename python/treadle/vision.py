"""Boxes and regions of interest, as torchvision defines them. Each row of `rois` is (image, x1, y1, x2, y2)."""

from treadle._ops.boxes import batched_nms, nms, roi_align, roi_pool

__all__ = ["batched_nms", "nms", "roi_align", "roi_pool"]
