#pragma once

// Where a tensor's final stores go. A generator may write an element several times, or hold it only in a register, so
// they usually get a kernel of their own. A kernel that a user has scheduled must stay whole, so it gets a stage.

#include "driver/interface.h"

namespace treadle {

/// The graph with a node for each of the options' final stores, except for those that it leaves to the schedules.
Interface place_final_stores(const Graph& graph, const CompileOptions& options);

/// Adds those that were left, once the schedules have run.
Plan add_final_stages(Plan plan, const std::vector<FinalStores>& scheduled);

}  // namespace treadle
