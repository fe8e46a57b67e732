#pragma once
// Ops whose result's size depends on the data.

#include "ops/common.h"

namespace treadle::ops {

/// The coordinates of the elements that are not zero, in row-major order, as (rank, count). The count is a new symbol.
Value nonzero(GraphBuilder& g, const Value& x);

/// The rows of `nonzero(mask)`, to index the axes of `x` from `axis` on, whose sizes the mask must have.
Values mask_indices(GraphBuilder& g, const Value& x, const Value& mask, int64_t axis);
/// The elements of `x` where the mask is not zero, as a vector. The two broadcast.
Value masked_select(GraphBuilder& g, const Value& x, const Value& mask);
/// The slices of an axis where the vector `condition`, which may be shorter, is not zero.
Value compress(GraphBuilder& g, const Value& x, const Value& condition, int64_t axis);
/// Each slice of an axis, as many times as its entry in `counts` says. A single count serves for all.
Value repeat_slices(GraphBuilder& g, const Value& x, const Value& counts, int64_t axis);

/// A Compute that gives a vector, and sees its position only through the coordinates that the routine of a `nonzero`
/// made, as a compaction that needs no coordinates.
std::optional<Stage> as_compaction(const Compute& compute, const Buffer& result, const routines::Compact& coordinates,
                                   const Facts& facts);

}  // namespace treadle::ops
