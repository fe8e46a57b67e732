#include "ops/activations.h"

#include <numbers>

#include "ops/elementwise.h"
#include "ops/scalar.h"
#include "ops/table.h"

namespace treadle::ops {

Value relu(GraphBuilder& g, const Value& x) { return primitive(g, "relu", Op::Max, {x, g.scalar(x.dtype(), 0)}); }

Value prelu(GraphBuilder& g, const Value& x, const Value& slope) {
  require_numeric(x);
  require_same_dtype({x, slope});
  require_broadcastable(g, slope, x.shape());
  return elementwise(g, "prelu", {x, slope}, [](const Exprs& e) { return scalar::leaky_relu(e[0], e[1]); });
}

Value leaky_relu(GraphBuilder& g, const Value& x, double slope) {
  return float_function(g, "leaky_relu", x, [&](const Expr& e) { return scalar::leaky_relu(e, slope); });
}

Value thresholded_relu(GraphBuilder& g, const Value& x, double threshold) {
  return float_function(g, "threshold", x, [&](const Expr& e) { return select(e > threshold, e, 0.0); });
}

Value sigmoid(GraphBuilder& g, const Value& x) { return float_function(g, "sigmoid", x, scalar::sigmoid); }

Value swish(GraphBuilder& g, const Value& x, double slope) {
  return float_function(g, "swish", x, [&](const Expr& e) { return scalar::swish(e, slope); });
}

Value elu(GraphBuilder& g, const Value& x, double alpha, double scale, double slope) {
  return float_function(g, "elu", x, [&](const Expr& e) { return scalar::elu(e, alpha, scale, slope); });
}

Value mish(GraphBuilder& g, const Value& x) {
  return float_function(g, "mish", x, [](const Expr& e) { return e * apply(Op::Tanh, {scalar::softplus(e)}); });
}

Value softsign(GraphBuilder& g, const Value& x) {
  return float_function(g, "softsign", x, [](const Expr& e) { return e / (apply(Op::Abs, {e}) + 1.0); });
}

Value softplus(GraphBuilder& g, const Value& x) { return float_function(g, "softplus", x, scalar::softplus); }

Value hard_sigmoid(GraphBuilder& g, const Value& x, double slope, double offset) {
  return float_function(g, "hard_sigmoid", x, [&](const Expr& e) { return clamp(e * slope + offset, 0.0, 1.0); });
}

Value hard_swish(GraphBuilder& g, const Value& x) {
  return float_function(g, "hard_swish", x, [](const Expr& e) { return e * clamp(e * (1.0 / 6) + 0.5, 0.0, 1.0); });
}

Value gelu(GraphBuilder& g, const Value& x, bool tanh_approximation) {
  using std::numbers::inv_sqrtpi;
  using std::numbers::sqrt2;
  return float_function(g, "gelu", x, [&](const Expr& e) {
    const Expr step = tanh_approximation ? apply(Op::Tanh, {(e + e * e * e * 0.044715) * (sqrt2 * inv_sqrtpi)})
                                         : apply(Op::Erf, {e * (sqrt2 / 2)});
    return e * 0.5 * (step + 1.0);
  });
}

std::span<const TableRow> activations_rows() {
  static constexpr TableRow kRows[] = {row<gelu>("gelu")};
  return kRows;
}

}  // namespace treadle::ops
