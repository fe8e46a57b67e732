#pragma once

// Activations. All but the first two take floats; they compute 16-bit ones in float32, and round once.

#include "ops/common.h"

namespace treadle::ops {

Value relu(GraphBuilder& g, const Value& x);
Value prelu(GraphBuilder& g, const Value& x, const Value& slope);

Value leaky_relu(GraphBuilder& g, const Value& x, double slope);
/// `x` where it is above the threshold, and else 0.
Value thresholded_relu(GraphBuilder& g, const Value& x, double threshold);
Value sigmoid(GraphBuilder& g, const Value& x);
/// These two take the parameters of their functions in ops/scalar.h.
Value swish(GraphBuilder& g, const Value& x, double slope);
Value elu(GraphBuilder& g, const Value& x, double alpha, double scale, double slope);
Value mish(GraphBuilder& g, const Value& x);
Value softsign(GraphBuilder& g, const Value& x);
Value softplus(GraphBuilder& g, const Value& x);
Value hard_sigmoid(GraphBuilder& g, const Value& x, double slope, double offset);
Value hard_swish(GraphBuilder& g, const Value& x);
Value gelu(GraphBuilder& g, const Value& x, bool tanh_approximation);

}  // namespace treadle::ops
