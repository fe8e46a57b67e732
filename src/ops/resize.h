#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// The options of ONNX's Resize, with each enum in the order of its importer's names.
struct Resampling {
  enum class Filter : uint8_t { Nearest, Linear, Cubic, Lanczos };  // ONNX lacks the last.
  enum class Grid : uint8_t {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    AlignCorners,
    Asymmetric,
    Crop,
    Shifted
  };
  enum class Rounding : uint8_t { HalfDown, HalfUp, Floor, Ceil, UpIfShrinking };

  Filter filter = Filter::Nearest;
  Grid grid = Grid::HalfPixel;
  Rounding rounding = Rounding::HalfDown;
  double cubic_slope = -0.75;
  bool excludes_outside = false;
  bool antialiases = false;
  double outside_value = 0;  ///< Of a crop.
};

struct ResizedAxis {
  int axis = 0;
  Expr size;
  Expr scale;        ///< A float, or null for the ratio of the sizes.
  Expr start = 0.0;  ///< Of a crop, as shares of the axis.
  Expr end = 1.0;
};

/// The weight of a sample at this distance, for a filter that interpolates.
Expr filter_at(const Expr& distance, const Resampling& how);

Value resize(GraphBuilder& g, const Value& x, const std::vector<ResizedAxis>& axes, const Resampling& how);

}  // namespace treadle::ops
