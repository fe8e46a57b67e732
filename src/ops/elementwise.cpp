#include "ops/elementwise.h"

#include <numbers>

#include "graph/tracking.h"
#include "ir/verifier.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

Expr exp(const Expr& x) { return apply(Op::Exp, {x}); }
Expr soft_positive(const Expr& x) { return max(x, 0.0) + log1p(exp(-apply(Op::Abs, {x}))); }

}  // namespace

Value elementwise(GraphBuilder& g, const std::string& name, const Values& operands,
                  const std::function<Expr(const Exprs&)>& function) {
  Exprs shape;
  for (const Value& operand : operands) shape = broadcast_shapes(g, shape, operand.shape());
  return g.compute(name, shape, [&](Indices i) {
    Exprs elements;
    for (const Value& operand : operands) {
      const Expr known = is_int(product(operand.shape()), 1) ? known_element(operand, 0) : Expr();
      elements.push_back(known ? known : operand(broadcast_indices(g, operand.shape(), shape, i)));
    }
    return function(elements);
  });
}

Value float_function(GraphBuilder& g, const std::string& name, const Value& x,
                     const std::function<Expr(const Expr&)>& function) {
  require_float(x);
  return elementwise(
      g, name, {x}, [&](const Exprs& e) { return cast(x.dtype(), function(cast(accumulator_type(x.dtype()), e[0]))); });
}

Value primitive(GraphBuilder& g, const std::string& name, Op op, const Values& operands) {
  require_same_dtype(operands);
  return elementwise(g, name, operands, [&](Exprs e) {
    verify_operands(op, e);
    if (op >= Op::Div && op <= Op::TruncMod && is_integer(e[1]->dtype))
      e[1] = g.checked(ne(e[1], 0), e[1], "integer division by zero");
    return apply(op, e);
  });
}

Value divide(GraphBuilder& g, const Value& a, const Value& b) {
  return primitive(g, "divide", is_integer(a.dtype()) ? Op::TruncDiv : Op::Div, {a, b});
}

Expr integer_power(const Expr& base, const Expr& exponent) {
  const Expr one = number(base->dtype, 1);
  const Expr zero = number(base->dtype, 0);
  // By squaring. Any higher power of all but 0, 1 and -1 has overflowed anyway.
  Expr result = select((exponent >= 64) & eq(base & 1, 0), zero, one);
  Expr square = base;
  for (int bit = 0; bit < 6; ++bit, square = square * square)
    result = result * select(eq((exponent >> bit) & 1, 1), square, one);
  if (!is_signed(exponent->dtype)) return result;
  return select((exponent < 0) & ne(base, 1) & (is_signed(base->dtype) ? ne(base, -1) : true), zero, result);
}

Value power(GraphBuilder& g, const Value& base, const Value& exponent) {
  require_numeric(base);
  require_numeric(exponent);
  return elementwise(g, "power", {base, exponent}, [&](const Exprs& e) {
    const Expr x = cast(accumulator_type(base.dtype()), e[0]);
    const Expr y = cast(DType::F64, e[1]);
    if (y->op == Op::Const && (y->value.f == 1 || y->value.f == 2 || y->value.f == 3)) {
      return cast(base.dtype(), y->value.f == 1 ? x : y->value.f == 2 ? x * x : x * x * x);
    }
    if (is_integer(base.dtype()) && is_integer(exponent.dtype())) return integer_power(e[0], e[1]);
    const DType working =
        x->dtype == DType::F32 && accumulator_type(exponent.dtype()) == DType::F32 ? DType::F32 : DType::F64;
    return cast(base.dtype(), apply(Op::Pow, {cast(working, x), cast(working, e[1])}));
  });
}

Expr log1p(const Expr& x) {
  const Expr sum = x + 1.0;
  return apply(Op::Log, {sum}) + (x - (sum - 1.0)) / sum;
}

Value astype(GraphBuilder& g, const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  return elementwise(g, "astype", {x}, [&](const Exprs& e) { return cast(dtype, e[0]); });
}

Value widened(GraphBuilder& g, const Value& x) {
  require_float(x);
  return astype(g, x, accumulator_type(x.dtype()));
}

Value where(GraphBuilder& g, const Value& condition, const Value& a, const Value& b) {
  if (condition.dtype() != DType::Bool) fail("the condition must be bool, but it is {}", str(condition.dtype()));
  require_same_dtype({a, b});
  return elementwise(g, "where", {condition, a, b}, [](const Exprs& e) { return select(e[0], e[1], e[2]); });
}

Value clip(GraphBuilder& g, const Value& x, const Value& low, const Value& high) {
  const Value raised = low ? primitive(g, "maximum", Op::Max, {x, low}) : x;
  return high ? primitive(g, "minimum", Op::Min, {raised, high}) : raised;
}

Value relu(GraphBuilder& g, const Value& x) { return primitive(g, "relu", Op::Max, {x, g.scalar(x.dtype(), 0)}); }

Value prelu(GraphBuilder& g, const Value& x, const Value& slope) {
  require_numeric(x);
  require_same_dtype({x, slope});
  require_broadcastable(g, slope, x.shape());
  return elementwise(g, "prelu", {x, slope}, [](const Exprs& e) { return select(e[0] < 0, e[0] * e[1], e[0]); });
}

Value sign(GraphBuilder& g, const Value& x) {
  require_numeric(x);
  return elementwise(g, "sign", {x}, [](const Exprs& e) { return select(e[0] > 0, 1, select(e[0] < 0, -1, e[0])); });
}

Value isnan(GraphBuilder& g, const Value& x) {
  if (is_tiny(x.dtype())) return isnan(g, astype(g, x, DType::F32));
  require_float(x);
  return elementwise(g, "isnan", {x}, [](const Exprs& e) { return ne(e[0], e[0]); });
}

Value isinf(GraphBuilder& g, const Value& x, bool negative, bool positive) {
  if (is_tiny(x.dtype())) return isinf(g, astype(g, x, DType::F32), negative, positive);
  require_float(x);
  return elementwise(g, "isinf", {x}, [&](const Exprs& e) {
    return (eq(e[0], {x.dtype(), lowest(x.dtype())}) & negative) |
           (eq(e[0], {x.dtype(), highest(x.dtype())}) & positive);
  });
}

Value reciprocal(GraphBuilder& g, const Value& x) {
  return float_function(g, "reciprocal", x, [](const Expr& e) { return 1.0 / e; });
}

Value sigmoid(GraphBuilder& g, const Value& x) {
  return float_function(g, "sigmoid", x, [](const Expr& e) { return 1.0 / (exp(-e) + 1.0); });
}

Value swish(GraphBuilder& g, const Value& x, double slope) {
  return float_function(g, "swish", x, [&](const Expr& e) { return e / (exp(e * -slope) + 1.0); });
}

Value elu(GraphBuilder& g, const Value& x, double alpha, double scale, double slope) {
  return float_function(
      g, "elu", x, [&](const Expr& e) { return select(e > 0.0, e, apply(Op::Expm1, {e * slope}) * alpha) * scale; });
}

Value mish(GraphBuilder& g, const Value& x) {
  return float_function(g, "mish", x, [](const Expr& e) { return e * apply(Op::Tanh, {soft_positive(e)}); });
}

Value softsign(GraphBuilder& g, const Value& x) {
  return float_function(g, "softsign", x, [](const Expr& e) { return e / (apply(Op::Abs, {e}) + 1.0); });
}

Value softplus(GraphBuilder& g, const Value& x) { return float_function(g, "softplus", x, soft_positive); }

Value leaky_relu(GraphBuilder& g, const Value& x, double slope) {
  return float_function(g, "leaky_relu", x, [&](const Expr& e) { return select(e < 0.0, e * slope, e); });
}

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

}  // namespace treadle::ops
