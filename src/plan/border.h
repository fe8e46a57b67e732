#pragma once

#include "graph/graph.h"

namespace treadle {

/// The part of a padded tensor that is not its image, cut into slabs.
struct Border {
  Node fill;                   ///< Writes each slab, as an output of its own.
  std::vector<Exprs> corners;  ///< Where the image starts, and then each slab.
};

/// The border that a padding node adds, if that is a constant, and of a known width. `order` is that of its result in
/// memory. There is none if the innermost axis is padded, since the slabs would then share cache lines with the image.
std::optional<Border> border_of(const Node& padding, const std::vector<int>& order, const Facts& facts);

}  // namespace treadle
