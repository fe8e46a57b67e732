#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// NumPy's `matmul`: leading dimensions broadcast, and a vector acts as a row or a column.
/// With `sum_dtype`, the sums are formed in that, and the result has it too.
Value matmul(GraphBuilder& g, const Value& a, const Value& b, std::optional<DType> sum_dtype = {});

/// alpha * a @ b + beta * c for a matrix `b`, rounded once. `c` may be absent.
Value gemm(GraphBuilder& g, const Value& a, const Value& b, const Value& c, double alpha, double beta,
           Precision precision = Precision::Float32);

/// What schedules call the loops of a matrix product.
std::vector<std::string> matmul_loop_names(size_t batch_rank, bool has_rows, bool has_columns);

}  // namespace treadle::ops
