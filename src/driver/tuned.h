#pragma once

// Compiling with tuning records.

#include "driver/compile.h"

namespace treadle {

/// Calls `generate` with the usual picks, and again if the options have others for the kernel. The last call stands,
/// and its choices are returned. `made` gives the code of the call before it. `parts` is the work as the graph has it.
Choices generate_tuned(const std::vector<const StagedKernel*>& parts, const CompileOptions& options,
                       const std::function<void(Choices&)>& generate, const std::function<Kernel()>& made);

}  // namespace treadle
