#pragma once

#include "ops/common.h"

namespace treadle::ops {

/// NumPy's. The operands are contracted in pairs, from the left.
Value einsum(GraphBuilder& g, std::string_view equation, const Values& operands);

/// Of each matrix in the last two axes, by elimination with partial pivoting.
Value determinant(GraphBuilder& g, const Value& x);

}  // namespace treadle::ops
