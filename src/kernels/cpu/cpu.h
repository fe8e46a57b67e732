#pragma once

#include "kernels/implementation.h"
#include "schedule/choices.h"

namespace treadle {

/// Uses the first generator that matches the stages, or else the default schedule.
Implementation implement_for_cpu(const StagedKernel& staged, const ConstantOf& constant_of, const Target& target,
                                 Precision precision, Choices& choices);

}  // namespace treadle
