#pragma once

// The passes that drop work which reaches no output. docs/architecture.md says how they fit together.

#include <string>
#include <vector>

#include "graph/graph.h"

namespace treadle {

/// Lines for `td.explain`: what a pass skipped, or which node prevented it.
using Remarks = std::vector<std::string>;

/// Sets each output that has a row for every token to zero where the input `mask` is.
Graph zero_padding(Graph graph, const std::string& mask);

/// Gives each attention the range of keys that its mask leaves each query, and computes cheap masks where they are
/// read.
Graph bound_attention(Graph graph, Remarks& remarks);

/// Where only some rows of a matrix product or an attention are read, computes only those.
Graph skip_unread_rows(Graph graph, Remarks& remarks);

/// Where attention hides tokens that reach no output in any other way, packs the other tokens, and computes only those.
Graph skip_padding(Graph graph, Remarks& remarks);

/// Where each row of a product has a matrix that is gathered from a stack, reads that matrix in place.
Graph pick_matrices(Graph graph);

/// Where a gate that is mostly zero multiplies the results of products, computes only the rows that it lets through.
Graph skip_idle_experts(Graph graph, Remarks& remarks);

/// Turns scatters that fold their updates into reductions over the segments of sorted keys.
Graph find_segments(Graph graph, Remarks& remarks);

/// Keeps only the first of the nodes that compute the same indices or masks.
Graph share_repeated_nodes(Graph graph);

}  // namespace treadle
