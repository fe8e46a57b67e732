#pragma once

// Reductions. 16-bit floats accumulate in float32. Over no elements each gives its identity; a mean gives NaN.

#include "ops/common.h"

namespace treadle::ops {

/// `reducer` is Add, Mul, Min or Max.
Value reduce(GraphBuilder& g, Op reducer, const Value& x, const Ints& axes, bool keep_dims);
Value mean(GraphBuilder& g, const Value& x, const Ints& axes, bool keep_dims);
/// The sum of absolute values (order 1) or squares (order 2), or its root. A root of floats is right even where the
/// squares are out of range.
Value norm(GraphBuilder& g, const Value& x, int order, bool take_root, const Ints& axes, bool keep_dims);

/// For each reduction of the floats `x` over `axes`, which it keeps, a power of two in the dtype of the sums. It brings
/// the greatest magnitude among them and `floor` to about 2^32, where no sum of squares overflows, and no square that
/// matters underflows. Multiplying by it is exact, so results that were in range anyway keep their bits.
Value range_scale(GraphBuilder& g, const Value& x, const Ints& axes, double floor = 0);

/// The position of the least (`Op::Min`) or greatest (`Op::Max`) element. A NaN beats any number.
Value arg_extremum(GraphBuilder& g, Op which, const Value& x, int64_t axis, bool keep_dims, bool last_of_equals);

}  // namespace treadle::ops
