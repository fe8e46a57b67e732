#pragma once

#include "support/tensor.h"

namespace treadle {

/// Whether the address ranges of two arrays meet. Arrays that interleave, as two columns of a matrix, count too.
bool ranges_meet(const TensorView& a, const TensorView& b);

/// Whether two elements of an array share memory.
bool overlaps_itself(const TensorView& array);

/// Whether an element of one shares memory with an element of the other. Neither may overlap itself.
bool overlap(const TensorView& a, const TensorView& b);

}  // namespace treadle
