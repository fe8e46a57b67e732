#pragma once

// Ops that slide a window over the spatial axes of an (N, C, spatial...) tensor.

#include "ops/common.h"
#include "ops/sparse.h"

namespace treadle::ops {

struct Window {
  /// The "same" modes pad so that the result has ceil(size / stride) elements, with an odd one after or before.
  enum class Padding : uint8_t { Explicit, SameUpper, SameLower };

  // An entry per spatial axis. Any but `size` may be empty.
  Ints size;
  Ints strides;
  Ints dilations;
  Ints pads;  ///< Before each axis, then after each.
  Padding padding = Padding::Explicit;
  bool ceil_mode = false;  ///< Keeps a last window that hangs over the end, if it starts before the end's padding.
  /// Lets it be larger than the padded input. By less than a stride, that gives one window, and by less than two, none.
  bool may_exceed_input = false;

  /// From the first tap to past the last, of a completed window.
  int64_t reach(size_t axis) const { return ((size[axis] - 1) * dilations[axis]) + 1; }

  /// For the op table.
  auto fields() { return std::tie(size, strides, dilations, pads, ceil_mode); }
};

/// The window with all its lists filled in and checked.
Window completed(Window window, size_t rank);
/// The window with the size that a weight of this shape gives it.
Window sized_by(const GraphBuilder& g, Window window, const Exprs& weight);

/// `weight` is (outputs, channels / groups, window...), and gives the window's size. `bias` may be absent. With
/// `sum_dtype`, the sums are formed in that, which the bias and the result have too.
Value conv(GraphBuilder& g, const Value& x, const Value& weight, const Value& bias, Window window, int64_t groups,
           std::optional<DType> sum_dtype = {});
Value sparse_conv(GraphBuilder& g, const Value& x, const Sparse& weight, const Value& bias, const Window& window);

Value max_pool(GraphBuilder& g, const Value& x, const Window& window);
/// Where each of `maxima` is first found, as a position among the spatial axes; the first varies fastest if asked.
Value max_pool_positions(GraphBuilder& g, const Value& x, const Value& maxima, const Window& window,
                         bool is_column_major);
Value sum_pool(GraphBuilder& g, const Value& x, const Window& window);
Value average_pool(GraphBuilder& g, const Value& x, const Window& window, bool count_padding);

}  // namespace treadle::ops
