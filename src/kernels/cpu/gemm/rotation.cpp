#include "kernels/cpu/gemm/rotation.h"

namespace treadle {

Expr rotated(Builder& b, Expr vector) {
  const int lanes = vector->lanes;
  const Expr numbers = ramp(number(DType::I32, 0), number(DType::I32, 1), lanes);
  for (int gap = 1; gap < lanes; gap *= 2) {
    const Expr partners = shuffle(vector, vector, lanes, [&](int lane) { return lane ^ gap; });
    const Expr signs = cast(DType::F32, 1 - min(numbers & gap, 1) * 2);
    vector = b.let("rotated", fma(vector, signs, partners));
  }
  return vector;
}

void rotate_columns(Builder& b, const Buffer& matrix) {
  for (int64_t gap = 1; gap < *as_int(matrix->shape[0]); gap *= 2) {
    b.loop("pair", matrix->shape[0] / 2, LoopKind::Plain, [&](const Expr& pair) {
      const Expr first = b.let("first", pair / gap * (2 * gap) + pair % gap);
      b.loop("j", matrix->shape[1], LoopKind::Vectorized, [&](const Expr& j) {
        const Expr x = b.let("x", load(matrix, {first, j}));
        const Expr y = b.let("y", load(matrix, {first + gap, j}));
        b.store(matrix, {first, j}, x + y);
        b.store(matrix, {first + gap, j}, x - y);
      });
    });
  }
}

}  // namespace treadle
