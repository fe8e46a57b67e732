#pragma once

// What the default schedules for CPUs and GPUs share.

#include "schedule/schedule.h"

namespace treadle {

/// Whether a stage's loops are all its own, and may run in any order.
bool is_free(const Stage& stage);

/// Whether the neighbours in memory that a stage reads are steps of its reduction, if it has one.
bool reads_along_rows(const Stage& stage);

/// Runs all stages inside as many of the first one's loops as is legal, and returns how many that is.
size_t share_outer_loops(Schedule& schedule);

}  // namespace treadle
