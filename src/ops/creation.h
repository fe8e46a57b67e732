#pragma once

// Ops that make a tensor from sizes and scalars.

#include "ops/common.h"

namespace treadle::ops {

Value full(GraphBuilder& g, const Exprs& shape, const Expr& value);
/// start, start + step, ... up to but not including `end`. All three have the result's dtype.
Value arange(GraphBuilder& g, const Expr& start, const Expr& end, const Expr& step);
/// These sizes as an int64 vector.
Value vector_of(GraphBuilder& g, const Exprs& sizes);

}  // namespace treadle::ops
