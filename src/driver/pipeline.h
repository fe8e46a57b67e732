#pragma once

// The passes from a graph to a complete plan, in their order.

#include "driver/interface.h"

namespace treadle {

/// Runs the graph passes, fuses the result, and applies the user's schedules.
Plan fused_plan(const Interface& interface, const CompileOptions& options);

/// Selects the kernels of such a plan, and gives them their devices, weights and memory.
Plan complete(Plan plan, const Target& target, const CompileOptions& options);

/// Tells the user's `progress`, if any, that a phase has begun.
void report(const CompileOptions& options, std::string_view phase);

}  // namespace treadle
