#pragma once

// Guesses at sizes, for decisions that affect speed alone.

#include "ir/stmt.h"

namespace treadle {

/// The value of a size when every symbol in it has a typical value.
int64_t estimate(const Expr& size);

/// A buffer's axes from the outermost in memory to the innermost.
std::vector<int> storage_order(const Buffer& buffer);

/// Roughly how many operations `s` performs, in terms of the variables that are free in it.
Expr work_in(const Stmt& s);

/// The least number of iterations, of `work` operations each, that repay handing them to another thread.
Expr grain_for(const Expr& work);

}  // namespace treadle
