#pragma once

#include "driver/compile.h"

namespace treadle {

/// Runs the passes in order, and the verifier after each; a fault is blamed on the pass by name. A kernel that they
/// change gets its accesses checked, and starts from zeroed `results` and temporaries, so it never shows stale memory.
Kernel run_user_passes(Kernel kernel, const std::vector<UserPass>& passes, const std::vector<Buffer>& results);

}  // namespace treadle
