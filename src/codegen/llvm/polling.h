#pragma once

// Where generated code asks the runtime whether its call should stop.
//
// Each function counts down the work that its long loops do, and polls when that reaches `kWorkBetweenPolls`. A loop
// that is known to be short counts nothing: its work is a part of one iteration of the loop around it.

#include <unordered_map>

#include "ir/stmt.h"

namespace treadle {

/// In operations on scalars or whole vectors. They take about a millisecond, and a poll takes tens of nanoseconds.
constexpr int64_t kWorkBetweenPolls = 1 << 20;

/// A loop that may do more work than that.
struct LongLoop {
  int64_t work = 1;           ///< Of one iteration at most, without the long loops inside it.
  bool is_innermost = false;  ///< Among long loops. It may be hot, so it counts chunks of iterations, and not each one.
};

using LongLoops = std::unordered_map<const StmtNode*, LongLoop>;

/// Among the For and While statements of a lowered kernel.
LongLoops find_long_loops(const Stmt& body);

}  // namespace treadle
