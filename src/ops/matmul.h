#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// NumPy's `matmul`: leading dimensions broadcast, and a vector acts as a row or a column.
Value matmul(GraphBuilder& g, const Value& a, const Value& b);

/// alpha * a @ b + beta * c for a matrix `b`, rounded once. `c` may be absent.
Value gemm(GraphBuilder& g, const Value& a, const Value& b, const Value& c, double alpha, double beta);

}  // namespace treadle::ops
