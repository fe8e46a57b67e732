#pragma once

// The meaning of each operation on plain numbers. Constant folding and the interpreter share it, and generated code
// must agree with it.

#include "ir/expr.h"

namespace treadle {

/// Applies an operation from `Neg` to `If` to `values`, whose type (a condition's aside) is `operand`.
Scalar evaluate(Op op, DType operand, const Scalar* values);

/// Integers wrap. Floats go to integers toward zero, by way of int32 (int64 for uint32 and wider types), and give that
/// type's lowest value when out of its range: what NumPy does on x86.
Scalar convert(DType from, DType to, Scalar value);

}  // namespace treadle
