#pragma once

// Softmax and the norms, composed of reductions and elementwise ops that fusion turns into one pass over each row.

#include "ops/common.h"

namespace treadle::ops {

/// It ends in a "softmax" node, which reads the "exp" of the "subtract" of a "max", and the reciprocal of their sum.
Value softmax(GraphBuilder& g, const Value& x, const Ints& axes);
Value log_softmax(GraphBuilder& g, const Value& x, const Ints& axes);

/// Normalises over the axes from `axis` on. Returns the result, the mean and the reciprocal of the standard deviation.
Values layer_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, int64_t axis, double epsilon);

/// With stored statistics, over axis 1. It ends in a "batch_norm" node that reads `x`, a scale and a shift.
Value batch_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, const Value& mean,
                 const Value& variance, double epsilon);

}  // namespace treadle::ops
