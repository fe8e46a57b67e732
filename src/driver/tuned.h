#pragma once

// Compiling with tuning records.

#include "driver/compile.h"

namespace treadle {

/// The `Tuner` of a compile. It calls `generate` with the usual picks, and again if the options have others for the
/// kernel.
Choices generate_tuned(const CompileOptions& options, std::span<const StagedKernel> layers,
                       const std::function<void(Choices&)>& generate, const std::function<Kernel()>& made);

}  // namespace treadle
