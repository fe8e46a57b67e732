#pragma once

#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle {

/// Uses the first generator that matches the stages, or else the default schedule.
Implementation implement_for_cpu(const StagedKernel& staged, const ConstantOf& constant_of, const Target& target,
                                 Choices& choices);

/// Whether that code may depend on what the constants hold, beyond their shapes.
bool code_depends_on_values(const StagedKernel& staged, const ConstantOf& constant_of);

}  // namespace treadle
