#pragma once

// Reads the printer's text back, for tests and debugging. It is not a storage format.

#include <string_view>

#include "ir/stmt.h"

namespace treadle {

/// Errors give the line.
Kernel parse_kernel(std::string_view text);

/// An expression over `variables`, which it refers to by name.
Expr parse_expr(std::string_view text, const Exprs& variables);

}  // namespace treadle
