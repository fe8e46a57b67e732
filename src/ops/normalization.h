#pragma once

// Softmax and the norms, composed of reductions and elementwise ops that fusion turns into one pass over each row. The
// norms hold for elements of any size, and for a mean that is far larger than the spread.

#include "ops/common.h"

namespace treadle::ops {

/// Its last node multiplies exp(x - max(x)) by the reciprocal of the sum of those.
Value softmax(GraphBuilder& g, const Value& x, const Ints& axes);
Value log_softmax(GraphBuilder& g, const Value& x, const Ints& axes);

/// (x - mean) / sqrt(variance + epsilon) over some axes. It is followed by the statistics, which keep those axes: the
/// mean, that divisor's reciprocal, the biased variance, and its root. All have the dtype of the sums.
Values standardize(GraphBuilder& g, const Value& x, const Ints& axes, double epsilon);

/// (x - mean) / (standard deviation + epsilon) over some axes.
Value mean_variance_norm(GraphBuilder& g, const Value& x, const Ints& axes, double epsilon);

/// Divides by the norm of order 1 or 2 over some axes. Zeros stay zeros.
Value lp_norm(GraphBuilder& g, const Value& x, int order, const Ints& axes);

/// Normalises over the axes from `axis` on. Returns the result, the mean and the reciprocal of the standard deviation.
Values layer_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, int64_t axis, double epsilon);

/// Divides by the root of the mean square over the axes from `axis` on. Returns the result and that divisor's
/// reciprocal.
Values rms_norm(GraphBuilder& g, const Value& x, const Value& scale, int64_t axis, double epsilon);

/// Normalises each group of channels of each image. The scale and the bias are for each channel, or each group.
Value group_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, const Expr& groups,
                 double epsilon);

/// The mean and the biased variance over some axes, which they keep, in the dtype of the sums.
Values moments(GraphBuilder& g, const Value& x, const Ints& axes);

Value log_sum_exp(GraphBuilder& g, const Value& x, const Ints& axes, bool keep_dims);

/// With stored statistics, over axis 1. Its last node is x * scale + shift, with one of each for a channel.
Value batch_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, const Value& mean,
                 const Value& variance, double epsilon);

}  // namespace treadle::ops
