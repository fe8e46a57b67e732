#pragma once

// The form in which Winograd's method finds a convolution.

#include <array>

#include "kernels/match/reduction.h"

namespace treadle {

/// An axis along which the input is a function of `pixel + dilation * tap`.
struct WindowAxis {
  Loop pixel;
  Loop tap;  ///< It has three or five steps, or one if the window does not extend along this axis.
  int64_t dilation = 1;

  int taps() const { return static_cast<int>(tap.extent->value.i); }
};

/// sums[images, y, x, output] = the sum over channel and taps of input * weight, with constant weights.
struct Convolution {
  std::vector<Loop> images;
  std::array<WindowAxis, 2> axes;  ///< The first has as many taps as the second, or one.
  Loop output;
  Loop channel;
  Loop slice;  ///< Taps along a further axis, such as the depth of a volume, which count as more channels.
  Expr input;
  Expr weight;
  FusedReduction sum;

  int taps() const { return axes[1].taps(); }
  int64_t k() const { return *as_int(slice.extent * channel.extent); }
  Expr position_in_k() const { return slice.var * channel.extent + channel.var; }
};

std::optional<Convolution> match_convolution(const StagedKernel& staged, const ConstantOf& constant_of);

}  // namespace treadle
