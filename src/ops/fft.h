#pragma once

// The fast Fourier transform of rows.

#include "ops/common.h"

namespace treadle::ops {

struct ComplexExpr {
  Expr real;
  Expr imag;
};

/// `count` rows of `length` complex numbers, whose parts have this dtype.
struct ComplexRows {
  Expr count;
  Expr length;
  DType dtype = DType::F64;
  std::function<ComplexExpr(const Expr& row, const Expr& position)> element;
};

/// (count, 2, kept): the real and the imaginary parts of each row's first frequencies, without any scaling.
/// The work grows as n log n, also if the length is prime or symbolic.
Value fft(GraphBuilder& g, const ComplexRows& x, const Expr& kept, bool is_inverse);

}  // namespace treadle::ops
