#pragma once

// Ops over rows that come in groups.

#include "ops/common.h"

namespace treadle::ops {

/// Folds `x` along the last axis of `offsets`: segment n runs from offset n up to offset n + 1. The other axes of
/// `offsets` are the first ones of `x`. An empty segment gives the reducer's identity.
Value fold_segments(GraphBuilder& g, const Value& x, const Value& offsets, Op reducer);

/// Each row of (rows, K) times the matrix of the (count, K, N) `stack` that its entry in `picks` names.
Value picked_matmul(GraphBuilder& g, const Value& rows, const Value& stack, const Value& picks,
                    Precision precision = Precision::Float32);

}  // namespace treadle::ops
