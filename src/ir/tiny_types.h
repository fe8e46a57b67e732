#pragma once

// Conversions of the types of 8 bits and fewer that have no arithmetic.

#include "ir/expr.h"

namespace treadle {

/// As a float32, or an int32. Both are exact.
Expr from_tiny(const Expr& e);

struct TinyRounding {
  bool saturates = false;  ///< Otherwise what is too large becomes infinity, or NaN, if the type has one.
  /// For the type that is only an exponent. All others round to nearest even.
  enum class Mode : uint8_t { Up, Down, Nearest } mode = Mode::Nearest;
};

/// To an integer type, an integer wraps, and a float that is out of range becomes 0, as in ml_dtypes.
Expr to_tiny(DType dtype, const Expr& e, TinyRounding rounding = {});

}  // namespace treadle
