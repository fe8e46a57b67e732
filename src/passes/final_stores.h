#pragma once

#include <span>

#include "graph/graph.h"
#include "schedule/final_stores.h"

namespace treadle {

/// Gives the final stores of each tensor in `apart` a node of their own, which is never fused. Each tensor in
/// `scheduled` only stays a stage as it is written, for `add_final_stage`.
///
/// It is an `Error` unless exactly one node computes the tensor, and every reader would see a change to it.
Graph with_final_stores(Graph graph, std::span<const FinalStores> apart, std::span<const FinalStores> scheduled);

}  // namespace treadle
