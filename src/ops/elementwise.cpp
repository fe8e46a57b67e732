#include "ops/elementwise.h"

#include "graph/tracking.h"
#include "ir/verifier.h"
#include "ops/scalar.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {

Value elementwise(GraphBuilder& g, const OpKind& kind, const Values& operands,
                  const std::function<Expr(const Exprs&)>& function) {
  Exprs shape;
  for (const Value& operand : operands) shape = broadcast_shapes(g, shape, operand.shape());
  return g.compute(kind, shape, [&](Indices i) {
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

Value primitive(GraphBuilder& g, const OpKind& kind, Op op, const Values& operands) {
  require_same_dtype(operands);
  return elementwise(g, kind, operands, [&](Exprs e) {
    verify_operands(op, e);
    if (op >= Op::Div && op <= Op::TruncMod && is_integer(e[1]->dtype))
      e[1] = g.checked(ne(e[1], 0), e[1], "integer division by zero");
    return apply(op, e);
  });
}

Value divide(GraphBuilder& g, const Value& a, const Value& b) {
  return primitive(g, "divide", is_integer(a.dtype()) ? Op::TruncDiv : Op::Div, {a, b});
}

Value power(GraphBuilder& g, const Value& base, const Value& exponent) {
  require_numeric(base);
  require_numeric(exponent);
  return elementwise(g, "power", {base, exponent}, [](const Exprs& e) { return scalar::power(e[0], e[1]); });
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

Value sign(GraphBuilder& g, const Value& x) {
  require_numeric(x);
  return elementwise(g, "sign", {x}, [](const Exprs& e) { return scalar::sign(e[0]); });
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

Value reinterpret(GraphBuilder& g, const Value& x, DType dtype) {
  if (bits_of(dtype) != bits_of(x.dtype())) fail("{} and {} differ in width", str(x.dtype()), str(dtype));
  return elementwise(g, "bitcast", {x}, [&](const Exprs& e) {
    const Expr bits = e[0]->dtype == DType::Bool ? cast(DType::U8, e[0]) : e[0];
    return dtype == DType::Bool ? ne(bitcast(DType::U8, bits), 0) : bitcast(dtype, bits);
  });
}

Value shift(GraphBuilder& g, const Value& x, const Value& counts, bool goes_left) {
  require_integer(x);
  require_same_dtype({x, counts});
  const int bits = bits_of(x.dtype());
  return elementwise(g, "shift", {x, counts}, [&](const Exprs& e) {
    const Expr emptied = !goes_left && is_signed(e[0]->dtype) ? e[0] >> (bits - 1) : number(e[0]->dtype, 0);
    return select((e[1] >= 0) & (e[1] < bits), goes_left ? e[0] << e[1] : e[0] >> e[1], emptied);
  });
}

std::span<const TableRow> elementwise_rows() {
  static constexpr TableRow kRows[] = {
      row<reinterpret>("reinterpret"),
      row<shift>("shift"),
  };
  return kRows;
}

}  // namespace treadle::ops
