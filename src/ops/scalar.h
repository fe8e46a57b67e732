#pragma once

// Functions of single elements. The ops apply them to tensors, and Python calls the same ones by name, for tensors and
// for the expressions of users' kernels.

#include <string_view>

#include "ir/expr.h"

namespace treadle::ops::scalar {

// These take float32 or float64.

/// log(1 + x) for x >= 0, accurate when x is small.
Expr log1p(const Expr& x);
Expr sigmoid(const Expr& x);
/// x * sigmoid(x * slope)
Expr swish(const Expr& x, const Expr& slope);
/// scale * (x if it is positive, else alpha * (exp(x * slope) - 1))
Expr elu(const Expr& x, const Expr& alpha, const Expr& scale, const Expr& slope);
Expr softplus(const Expr& x);

// These take any numbers.

Expr leaky_relu(const Expr& x, const Expr& slope);
/// NaN stays NaN.
Expr sign(const Expr& x);
/// The remainder of two floats that has the sign of `b`.
Expr float_remainder(const Expr& a, const Expr& b);
/// The two may differ in dtype, and the result has that of `base`. For integers it is exact unless it overflows, and a
/// negative exponent rounds toward zero.
Expr power(const Expr& base, const Expr& exponent);

/// Calls one of the above by its name.
Expr call(std::string_view name, const Exprs& args);

}  // namespace treadle::ops::scalar
