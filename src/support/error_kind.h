#pragma once

#include <cstdint>

namespace treadle {

/// What went wrong, for code that handles an error. Such code never reads the message. Saved models hold these numbers,
/// so new kinds go at the end.
enum class ErrorKind : uint8_t {
  General,
  /// Two dimensions of the inputs have one name and different sizes.
  DimensionMismatch,
  /// A size is too small for the usual meaning of an op, such as an empty operand of a concatenation. The model might
  /// run if it were imported with `allows_degenerate_sizes`.
  DegenerateSize,
  /// A rank depends on the call. The model might run if it were compiled for the shapes or values of this call.
  DynamicRank,
};

}  // namespace treadle
