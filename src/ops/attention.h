#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// An attention with its mask worked out. Its `logit` is minus infinity wherever a key is masked, even if the score is
/// infinite or NaN.
struct MaskedAttention : routines::Attention {
  explicit MaskedAttention(const routines::Attention& attention);

  Expr is_masked;  ///< Whether a mask makes the logit minus infinity. Then neither the key nor its value counts.

  /// The same attention over `count` keys, numbered from `first`, with no other bounds.
  MaskedAttention over_keys(const Expr& first, const Expr& count) const;

  /// What is stored for the sum of the weighted values, given the reciprocal of the sum of the weights.
  Expr normalized(const Expr& sum, const Expr& inverse) const;
};

/// Whether an element of a value is safe in the tiles of a fast kernel. Those multiply even a hidden value by its
/// weight of zero, and they divide by the sum of the weights last, so a huge value could overflow. They take any other
/// element as zero, and its terms are added afterwards.
Expr is_ordinary_value(const Expr& v);

/// `scores + bias`, but minus infinity wherever `bias` is, whatever the score.
Value masked_scores(GraphBuilder& g, const Value& scores, const Value& bias);

/// The matrix product of `weights` and `values`, without the keys whose `logits` are minus infinity, whatever their
/// values hold. `logits` has the shape of `weights`.
Value masked_product(GraphBuilder& g, const Value& weights, const Value& values, const Value& logits);

/// The definition, query by query. It is also the fast form when there are too few queries to share their keys.
Stage attention_stage(const routines::Attention& attention);

}  // namespace treadle::ops
