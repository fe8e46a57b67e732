#pragma once

// Factorizations of the float64 matrices in the last two axes. One thread works on each matrix, a row at a time.

#include "ops/common.h"

namespace treadle::ops {

/// Elimination with partial pivoting. Returns the upper factor with the lower one, whose diagonal is 1, beneath it; the
/// row that each step swapped with its own; and for each row of the factors, which row of `x` it stands for.
Values lu_factor(GraphBuilder& g, const Value& x);

/// The `y` for which `a @ y` is `b`. It reads only one triangle of `a`, and takes a unit diagonal as given.
Value solve_triangular(GraphBuilder& g, const Value& a, const Value& b, bool is_upper, bool has_unit_diagonal);

/// The upper factor, from the upper triangle of `x`. From the first leading minor that is not positive on, the diagonal
/// is not positive either.
Value cholesky(GraphBuilder& g, const Value& x);

/// By Householder's reflections, with LAPACK's signs: the first `columns` of Q, and a matrix whose upper triangle is R.
Values qr(GraphBuilder& g, const Value& x, const Expr& columns);

/// Jacobi's one-sided method. It rotates pairs of rows until their first `length` columns are orthogonal. Any further
/// columns follow the rotations. The elements' squares must not overflow. Of a complex row, the first half holds the
/// real parts and the second half the imaginary ones.
Value orthogonalize_rows(GraphBuilder& g, const Value& x, const Expr& length, bool is_complex);

}  // namespace treadle::ops
