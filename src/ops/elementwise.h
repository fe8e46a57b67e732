#pragma once

// Ops on matching elements of operands that broadcast together. Operands must have one dtype unless stated.

#include "ops/common.h"

namespace treadle::ops {

/// `function` takes one element of each operand.
Value elementwise(GraphBuilder& g, const OpKind& kind, const Values& operands,
                  const std::function<Expr(const Exprs&)>& function);

/// One of the IR's own operations, from `Neg` to `Fma`. An integer division by zero is an error.
Value primitive(GraphBuilder& g, const OpKind& kind, Op op, const Values& operands);

inline Value add(GraphBuilder& g, const Value& a, const Value& b) { return primitive(g, "add", Op::Add, {a, b}); }
inline Value subtract(GraphBuilder& g, const Value& a, const Value& b) {
  return primitive(g, "subtract", Op::Sub, {a, b});
}
inline Value multiply(GraphBuilder& g, const Value& a, const Value& b) {
  return primitive(g, "multiply", Op::Mul, {a, b});
}
/// Integers round toward zero.
Value divide(GraphBuilder& g, const Value& a, const Value& b);
/// The exponent may have any numeric dtype; the result has the base's.
Value power(GraphBuilder& g, const Value& base, const Value& exponent);

/// In the dtype that its sums are formed in. It must be a float.
Value widened(GraphBuilder& g, const Value& x);
Value astype(GraphBuilder& g, const Value& x, DType dtype);
Value where(GraphBuilder& g, const Value& condition, const Value& a, const Value& b);
/// Either bound may be absent.
Value clip(GraphBuilder& g, const Value& x, const Value& low, const Value& high);
Value sign(GraphBuilder& g, const Value& x);
Value isnan(GraphBuilder& g, const Value& x);
Value isinf(GraphBuilder& g, const Value& x, bool negative = true, bool positive = true);

/// The same bits, as another dtype of their width.
Value reinterpret(GraphBuilder& g, const Value& x, DType dtype);
/// A count that is negative, or at least the width, shifts every bit out.
Value shift(GraphBuilder& g, const Value& x, const Value& counts, bool goes_left);

// These take floats. They compute 16-bit ones in float32, and round once.
Value float_function(GraphBuilder& g, const std::string& name, const Value& x,
                     const std::function<Expr(const Expr&)>& function);
Value reciprocal(GraphBuilder& g, const Value& x);

}  // namespace treadle::ops
