#pragma once

// Which instruction the GEMM generator multiplies with, and in what form it keeps the factors.

#include "kernels/match/contraction.h"
#include "kernels/match/quantized.h"

namespace treadle {

struct Method {
  MatrixInstruction instruction;
  bool rounds_weights = false;  ///< Whether an FMA's constant weights are stored as bfloat16.
  bool packs_rows = false;      ///< Whether an FMA reads `a` from packed rows, as a dot instruction always does.
  int64_t group = 0;            ///< If not 0, the factors are codes with a scale for each group this long.
  std::optional<QuantizedOperand> quantized;  ///< If the model gives the codes of `b`.
};

/// The cheapest instruction of the table that the target has, and that gives the result which `c.precision` asks for.
/// A narrower one is taken only where it gains. With constant weights, that never depends on the number of rows.
Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target);

}  // namespace treadle
