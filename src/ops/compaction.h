#pragma once

// Ops whose result's size depends on the data.

#include "ops/common.h"

namespace treadle::ops {

/// The coordinates of the elements that are not zero, in row-major order, as (rank, count). The count is a new symbol.
Value nonzero(GraphBuilder& g, const Value& x);

}  // namespace treadle::ops
