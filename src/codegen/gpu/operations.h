#pragma once

// The IR's types and operations in the C that both dialects share, after the prelude of either.

#include "arith/facts.h"
#include "support/device.h"

namespace treadle {

/// Of a value. In memory a bool is a byte.
std::string_view c_type(DType dtype);

struct CValue {
  std::string text;  ///< A name, a call, or in parentheses.
  /// An int64 that is known to fit an int32 is held as one, since a GPU has no wider arithmetic.
  bool is_narrow = false;
};

CValue c_constant(const Expr& e);

/// An operation on values that are already computed. `named` gives a value a name, so that it can be used twice.
CValue c_operation(const Expr& e, std::vector<CValue> args, const Facts& facts, DeviceKind dialect,
                   const std::function<CValue(DType, const CValue&)>& named);

}  // namespace treadle
