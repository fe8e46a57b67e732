#pragma once

#include "ir/stmt.h"

namespace treadle {

/// Gives a `Let` to each part that a large expression uses more than once. A loop in Python that feeds a value back
/// into itself makes few nodes, but a tree of exponential size, which no later pass could walk.
Stmt name_shared_parts(const Stmt& s);

}  // namespace treadle
