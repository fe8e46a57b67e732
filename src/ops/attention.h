#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// The parts of a `Routine::Kind::Attention` by name.
struct Attention {
  explicit Attention(const Routine& routine);

  std::vector<Loop> heads;
  Loop query;
  Loop key;
  Loop depth;
  Loop width;
  Expr q;
  Expr k;
  Expr v;
  Expr logit;
  Expr score;
  Expr result;
  bool zeroes_nan;

  /// What is stored for the sum of the weighted values, given the reciprocal of the sum of the weights.
  Expr normalized(const Expr& sum, const Expr& inverse) const;
};

/// The definition, query by query. It is also the fast form when there are too few queries to share their keys.
Stage attention_stage(const Routine& routine);

}  // namespace treadle::ops
