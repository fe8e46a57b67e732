#pragma once

#include "ir/stmt.h"

namespace treadle {

/// Raises an `Error` unless every name is in scope, every type and rank agrees, and every loop's kind suits its mark.
void verify(const Kernel& kernel);

/// Raises an `Error` unless an operation from `Neg` to `If` is defined on these operands.
void verify_operands(Op op, const Exprs& args);

}  // namespace treadle
