#pragma once

// Pooling over regions of interest, as torchvision defines it. Coordinates are worked out in float32.

#include "ops/common.h"

namespace treadle::ops {

struct RoiBins {
  int64_t height = 1;
  int64_t width = 1;
  double scale = 1;            ///< From the regions' coordinates to pixels of the input.
  bool channels_last = false;  ///< The input and the result are NHWC, not NCHW.

  /// For the op table.
  auto fields() { return std::tie(height, width, scale, channels_last); }
};

/// The maximum over each bin; 0 for an empty one. Each row of `rois` is (image, x1, y1, x2, y2).
Value roi_pool(GraphBuilder& g, const Value& x, const Value& rois, const RoiBins& bins);

struct RoiSampling {
  int64_t ratio = 0;        ///< Samples along each side of a bin. If not positive, one for each pixel.
  bool is_aligned = false;  ///< Shifts the regions by half a pixel, and lets them be smaller than one.
  bool takes_max = false;   ///< ONNX's mode: the largest weighted corner of any sample, not the mean.

  /// For the op table.
  auto fields() { return std::tie(ratio, is_aligned); }
};

/// The mean of bilinear samples in each bin. If `images` is given, it says which image each region is in, and each row
/// of `rois` is (x1, y1, x2, y2); else the rows are as for `roi_pool`.
Value roi_align(GraphBuilder& g, const Value& x, const Value& rois, const Value& images, const RoiBins& bins,
                const RoiSampling& sampling);

}  // namespace treadle::ops
