#pragma once
// Ops that put elements in order. All are stable, NaN is above every number, and the two zeros are equal.

#include "ops/common.h"

namespace treadle::ops {

/// An unsigned integer that orders as `x` does, or in reverse.
Expr sort_key(const Expr& x, bool descending);

/// Along `axis` of a tensor of this shape, the positions of the least keys, in order. The result has `length` places on
/// that axis. `count`, which takes the indices of any element of a row, says how many of them that row fills.
Value rank_keys(GraphBuilder& g, const Exprs& shape, int axis, const Expr& length,
                const std::function<Expr(Indices)>& key, const std::function<Expr(Indices)>& count);

/// The values and the positions of the `k` greatest or least elements along an axis, in order.
Values topk(GraphBuilder& g, const Value& x, const Expr& k, int64_t axis, bool largest);

/// The middle element along an axis, which stays with size 1, and its position. Of an even number of elements it is the
/// lower one, or with `averages`, the mean of the two. If a row holds a NaN, its median is the first NaN.
Values median(GraphBuilder& g, const Value& x, int64_t axis, bool averages);

/// The different slices of an axis; where each is first; for each slice of `x`, which it is; and how often each occurs.
/// They are in ascending order, or else in that of `x`.
Values unique(GraphBuilder& g, const Value& x, int64_t axis, bool sorted);

}  // namespace treadle::ops
