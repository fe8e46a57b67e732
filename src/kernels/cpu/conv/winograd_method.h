#pragma once

// The transforms of Winograd's F(2, 3), F(4, 3) and F(2, 5) along one axis, and the cost model that chooses between
// them.

#include "kernels/match/convolution.h"

namespace treadle {

// Each transform leaves an axis of one tap as it is.
Exprs transform_input(const Exprs& d);
Exprs transform_weight(const Exprs& g, int side);
Exprs transform_result(const Exprs& m, int side);

/// Along an axis, with squares of this side.
Expr count_squares(const WindowAxis& axis, const Expr& pixels, int side);

/// The side of the square of results that takes least time, or 0 if the plain sum does. An axis whose length is not
/// known is taken to have `guess` pixels.
int choose_side(const Convolution& c, const MatrixInstruction& instruction, const Target& target, int64_t guess);

/// The instruction for the products.
MatrixInstruction winograd_instruction(const Convolution& c, Precision precision, const Target& target);

}  // namespace treadle
