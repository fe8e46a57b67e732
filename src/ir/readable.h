#pragma once

// The loop IR as text for people. It leaves things out, so keys, comparisons and files use printer.h instead.

#include "ir/stmt.h"

namespace treadle {

/// Gives a name to each long subexpression that repeats, and wraps lines at 120 columns. Unless `shows_checks`, a
/// run-time check prints as the value that it guards, and a last comment says so.
std::string readable(const Kernel& kernel, bool shows_checks = false);
std::string readable(const Stmt& s, bool shows_checks = false, int indent = 0);

/// Short enough for a sentence: it has no checks, and "..." for what the innermost brackets hold.
std::string brief(const Expr& e);

}  // namespace treadle
