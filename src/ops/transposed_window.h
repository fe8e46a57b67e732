#pragma once

// Ops that spread each element over a window, and add up what overlaps.

#include "ops/window.h"

namespace treadle::ops {

/// `weight` is (channels, outputs / groups, window...). The result has the spatial `sizes` if they are given, and is
/// then cropped about its centre; else the pads crop it, and `extra` elements are added at its ends.
Value conv_transpose(GraphBuilder& g, const Value& x, const Value& weight, const Value& bias, Window window,
                     int64_t groups, const Ints& extra, const Exprs& sizes);

/// From (N, C * window, positions) to (N, C, sizes...).
Value fold_columns(GraphBuilder& g, const Value& columns, const Exprs& sizes, const Window& window);

}  // namespace treadle::ops
