#pragma once

// The layers of transformers, composed of simpler ops. A later pass finds the attention in them, as in any graph.

#include "ops/common.h"

namespace treadle::ops {

/// From (batch, tokens, heads * depth) to (batch, heads, tokens, depth), and back.
Value split_heads(GraphBuilder& g, const Value& x, const Expr& heads);
Value join_heads(GraphBuilder& g, const Value& x);

/// Each head of keys or values, for as many of `heads` as share it.
Value repeat_heads(GraphBuilder& g, const Value& x, const Expr& heads);

/// The products of queries and keys, times `scale`; by default, over the root of their depth.
Value attention_scores(GraphBuilder& g, const Value& queries, const Value& keys, std::optional<double> scale);

/// tanh(x / cap) * cap, unless the cap is 0.
Value soft_cap(GraphBuilder& g, const Value& x, double cap);

/// What is added to the scores: `mask` itself if it holds floats, or else 0 where it is true and minus infinity
/// elsewhere.
Value as_bias(GraphBuilder& g, const Value& mask, DType dtype);

/// The keys that a query may see, by their distance from its own position. A negative reach has no limit.
struct Visibility {
  int64_t back = -1;
  int64_t ahead = -1;
  std::function<Expr(const Expr& batch)> first;  ///< The position of the first query.
  std::function<Expr(const Expr& batch)> keys;   ///< If set, how many keys are in use.
};

/// A bias that broadcasts to `scores`, or null if all is visible.
Value visibility_bias(GraphBuilder& g, const Value& scores, const Visibility& visibility);

/// `x`, with zeros in each row in which `bias`, which may be null, hides every key.
Value zero_hidden_rows(GraphBuilder& g, const Value& x, const Value& bias);

/// Turns pairs of the first elements of each head of `x`, (batch, heads, tokens, depth), by the angles whose cosines
/// and sines are given as (batch or 1, tokens, pairs). A pair is two neighbours, or two elements half a turn apart.
Value rotate(GraphBuilder& g, const Value& x, const Value& cosines, const Value& sines, bool pairs_neighbours);

}  // namespace treadle::ops
