#pragma once

#include <numbers>

#include "ir/expr.h"

namespace treadle {

/// exp(x) for x <= 0, within 2e-7 of the largest weight, which is 1. What cannot matter beside that is 0.
inline Expr softmax_weight(const Expr& x) {
  constexpr double kRounder = 0x1.8p23 + 127;  // Adding it leaves a biased exponent in the low bits.
  // A minimax fit of (2^r - 1) / r from -1/2 to 1/2.
  constexpr double kCoefficients[] = {0.693146978, 0.24022242, 0.0555073377, 0.00967151753, 0.00132647352};
  const Expr shifted = fma(x, std::numbers::log2e, kRounder);
  const Expr r = fma(x, std::numbers::log2e, kRounder - shifted);
  Expr power = fma(r, kCoefficients[4], kCoefficients[3]);
  for (double coefficient : {kCoefficients[2], kCoefficients[1], kCoefficients[0], 1.0})
    power = fma(power, r, coefficient);
  return select(x < -64.0, 0.0, power * bitcast(DType::F32, bitcast(DType::I32, shifted) << 23));
}

}  // namespace treadle
