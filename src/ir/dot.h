#pragma once

// Dot-product instructions in the loop IR. The table in target/instructions.cpp says what each means.

#include "ir/expr.h"
#include "target/instructions.h"

namespace treadle {

/// `sum` plus the products of the parts of `a` and `b`, which are 32 bits wide.
Expr dot(const MatrixInstruction& instruction, const Expr& sum, const Expr& a, const Expr& b);
/// Of an `Op::Dot`.
const MatrixInstruction& instruction_of(const Expr& e);

/// An `Op::Dot` in plain arithmetic. The interpreter runs this, and so does a CPU that lacks the instruction.
Expr spelled_out(const Expr& e);

/// The int32 that holds these narrower values, with the first in its lowest bits.
Expr pack_word(const Exprs& parts);

}  // namespace treadle
