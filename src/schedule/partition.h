#pragma once

#include "ir/stmt.h"

namespace treadle {

/// A loop as three: its first `first` iterations, the middle ones, and the last `last`.
Stmt peel_loop(const Stmt& loop, int64_t first, int64_t last);

/// Splits each loop at the points where a guard in its body changes value, so that the interior runs unguarded.
Kernel partition_loops(const Kernel& kernel);

}  // namespace treadle
