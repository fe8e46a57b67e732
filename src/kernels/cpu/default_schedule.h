#pragma once

#include "schedule/schedule.h"
#include "target/target.h"

namespace treadle {

/// Runs the stages row by row where they allow it, with the outer loops threaded and the inner ones vectorized.
Kernel default_schedule(const StagedKernel& staged, const Target& target);

// The default schedule for GPUs uses these too.

/// Whether a stage's loops are all its own, and may run in any order.
bool is_free(const Stage& stage);

/// Whether the neighbours in memory that a stage reads are steps of its reduction, if it has one.
bool reads_along_rows(const Stage& stage);

/// Runs all stages inside as many of the first one's loops as is legal, and returns how many that is.
size_t share_outer_loops(Schedule& schedule);

}  // namespace treadle
