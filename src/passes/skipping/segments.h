#pragma once

// Edges, sorted by a key. Those with one key are a segment, and stay in their order.

#include "passes/skipping/editor.h"

namespace treadle {

struct Segments {
  Value starts;  ///< Where each segment starts among the sorted edges, and then their count.
  Value order;   ///< The edge at each of those places.
};

/// Adds a counting sort of `keys`, a vector of numbers below `count`. Keys that are sorted already are only scanned.
Segments sort_into_segments(Editor& editor, const Node& model, const Buffer& keys, const Expr& count);

}  // namespace treadle
