#pragma once

// A few large channels would take up the whole range of a group's 8-bit codes. A Hadamard transform spreads them over
// the group. Applied to both factors, it multiplies their product by the group's length, and changes nothing else.

#include "ir/builder.h"

namespace treadle {

/// The transform of a vector, whose lanes are a power of two.
Expr rotated(Builder& b, Expr vector);

/// Transforms each column of a matrix in place.
void rotate_columns(Builder& b, const Buffer& matrix);

}  // namespace treadle
