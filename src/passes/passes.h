#pragma once

// The passes from a graph to a graph.

#include <functional>
#include <set>

#include "graph/graph.h"
#include "ir/job.h"

namespace treadle {

/// Marks the nodes that schedules can reach, so that the other passes leave those alone, and only those. `named` has
/// the tensors that schedules are given for. If it is empty, one schedule sees every kernel.
Graph keep_for_schedules(Graph graph, const std::set<std::string>& named);

/// Moves the scale of each batch norm that follows a convolution into its weight, and the shift into its bias.
/// It leaves alone constant weights that a constant scale could overflow.
Graph fold_batch_norms(Graph graph);

/// Replaces the nodes of each float32 attention by one, which never stores all the scores.
Graph find_attention(Graph graph);

/// Makes each matrix product and convolution of dequantized bytes a sum of integers, which is scaled afterwards. If
/// only its constant weights are quantized, they stay narrow in a sum of floats.
Graph find_quantized_products(Graph graph);

/// In the logarithm of a sum of exponentials, counts the terms that are exactly 1 apart from the rest. So a log-softmax
/// that is spelled out keeps a log-probability near 0 from rounding to it, as the built-in one does.
Graph refine_log_sums(Graph graph);

/// Writes the definition of each weight that is computed from small integers into the matrix products and gathers that
/// read it. Folding then leaves the integers as they are.
Graph keep_weights_quantized(Graph graph);

/// Where a table that is gathered from is the transpose of a product's matrix, gathers from that matrix.
Graph tie_embeddings(Graph graph);

/// Quantizes the constant matrix of each large matrix product, to 8 bits or to 4. With `groups_bytes`, one of 8 bits
/// has a scale for each group of a column, and not for the whole.
Graph quantize_weights(Graph graph, int bits, bool groups_bytes);

/// Stores constants in fewer bits where that loses nothing: matrices that fit 16-bit floats or 4-bit integers, and
/// tables of 4-bit and 2-bit integers, which otherwise take a byte each.
Graph narrow_constants(Graph graph);

/// Lets each attention and each sum of products round its factors to `precision`, unless it has a narrower one already.
Graph assign_precision(Graph graph, Precision precision);

/// Replaces matrix products of one tensor by constants, which all go to attention, by one product and views of it.
Graph merge_projections(Graph graph);

/// Moves elementwise ops and reductions from after a reshape that merges channels with pixels to the image itself.
Graph unmerge_channels(Graph graph);

/// Where a concatenation repeats all the parts of an earlier one, as in a dense block, it takes that one as its first
/// part. Then each part has one place in memory, and none is copied.
Graph extend_concatenations(Graph graph);

/// Rewrites each convolution with too few output channels for a vector of `lanes`, so that its taps fill the lanes.
Graph widen_convolutions(Graph graph, int lanes);

/// Replaces each node whose inputs are all constant by its result, unless that would be much larger than they are.
/// All the results together take at most `budget` bytes.
Graph fold_constants(Graph graph, int64_t budget, const Evaluator& evaluate);
/// Ample for unpacking a model's weights, but a bound on a chain of nodes that each double their input.
int64_t folding_budget(const Graph& graph);

}  // namespace treadle
