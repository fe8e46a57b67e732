#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace treadle {

/// Orders of a value's axes, from the outermost to the innermost.
struct Layout {
  std::vector<int> loops;    ///< In which it is best computed.
  std::vector<int> storage;  ///< In which it lies in memory, if it is stored at all.
};

using Layouts = std::unordered_map<Buffer, Layout>;

/// Whether an order is that of a row-major array of this shape. Axes of size 1 can go anywhere.
bool is_row_major(std::vector<int> order, const Exprs& shape);

/// A layout for the result of each Compute, scatter and attention. Convolutions put channels last, and other ops follow
/// their largest inputs, so one layout runs through a network with no copy. Outputs, like all values not listed, are
/// stored row-major.
Layouts choose_layouts(const Graph& graph);

}  // namespace treadle
