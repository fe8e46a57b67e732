#pragma once

#include <span>

#include "ir/stmt.h"

namespace treadle {

/// The condition under which `guard` holds in every iteration of the loops of `tile`. It uses none of their variables.
/// Null if there is none, since the guard is not linear in them.
Expr holds_throughout(const Expr& guard, std::span<const Loop> tile);

}  // namespace treadle
