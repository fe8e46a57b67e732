#pragma once

#include "kernels/implementation.h"
#include "schedule/schedule.h"

namespace treadle {

/// Completes a user's schedule. A stage that it left alone gets the default one, or if that reads only constants,
/// becomes a preparation. The kernel is for a GPU if the target has one and a loop is bound.
Implementation complete_schedule(Schedule schedule, const ConstantOf& constant_of, const Target& target);

}  // namespace treadle
