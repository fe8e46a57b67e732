#pragma once

// Guesses at sizes, for decisions that affect speed alone.

#include "ir/stmt.h"

namespace treadle {

/// The value of a size when every symbol in it has a typical value.
int64_t estimate(const Expr& size);
/// A loop's extent if it is known, and else that typical value. Unlike `estimate`, it does not take an image that was
/// halved five times to have two pixels left.
int64_t likely_extent(const Expr& extent);

/// A buffer's axes from the outermost in memory to the innermost.
std::vector<int> storage_order(const Buffer& buffer);

/// Roughly how many operations `s` performs, in terms of the variables that are free in it.
Expr work_in(const Stmt& s);

/// The least number of iterations, of `work` operations each, that repay handing them to another thread.
Expr grain_for(const Expr& work);

}  // namespace treadle
