#pragma once

// The layers of transformers, composed of simpler ops. A later pass finds the attention in them, as in any graph.

#include "ops/common.h"

namespace treadle::ops {

/// From (batch, tokens, heads * head_dim) to (batch, heads, tokens, head_dim), and back.
Value split_heads(GraphBuilder& g, const Value& x, const Expr& heads);
Value join_heads(GraphBuilder& g, const Value& x);

/// Each head of keys or values, for as many of `heads` as share it. The heads are the third axis from the end.
Value repeat_heads(GraphBuilder& g, const Value& x, const Expr& heads);

/// The products of queries and keys, times `scale`; by default, over the root of `head_dim`.
Value attention_scores(GraphBuilder& g, const Value& queries, const Value& keys, std::optional<double> scale);

/// probabilities @ values, where heads may share their values. If `logits` is given, a key whose logit is minus
/// infinity adds nothing, whatever its value holds.
Value weighted_values(GraphBuilder& g, const Value& probabilities, const Value& values, const Value& logits = {});

/// All of scaled dot-product attention, over any leading axes. `mask` is as `as_bias` takes it, and a query whose keys
/// it all hides gets zeros. `mask` and `scale` may be absent.
Value attention(GraphBuilder& g, const Value& queries, const Value& keys, const Value& values, const Value& mask,
                bool is_causal, const Expr& scale, bool has_grouped_heads);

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

/// RoPE: rotates pairs of the first elements of each head of `x`, (batch, heads, tokens, head_dim), by the angles whose
/// cosines and sines are given as (batch or 1, tokens, pairs). A pair is two neighbours, or two elements `pairs` apart.
Value rotary_embedding(GraphBuilder& g, const Value& x, const Value& cosines, const Value& sines,
                       bool pairs_neighbours);

}  // namespace treadle::ops
