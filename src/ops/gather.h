#pragma once

// Ops that read at indices given by data. A negative index counts from the end; one out of range is an error.

#include "ops/common.h"

namespace treadle::ops {

/// NumPy's `take`: the axis is replaced by the dimensions of `indices`.
Value take(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis);
/// The result has the shape of `indices`, each element of which replaces one coordinate.
Value gather_elements(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis);
/// The last axis of `indices` holds coordinates, which follow `batch_rank` shared dimensions.
Value gather_nd(GraphBuilder& g, const Value& x, const Value& indices, int64_t batch_rank);

}  // namespace treadle::ops
