#pragma once

// What a compile says about the loops that a user wrote or scheduled.

#include "driver/compile.h"

namespace treadle {

/// For `td.explain`: a report on each kernel on the CPU that has a schedule, or a `td.compute` or `td.loops` of
/// `graph`.
std::vector<std::string> remarks_on_loops(Plan plan, const Graph& graph, const Target& target);

/// Gives a note for each loop that a schedule vectorizes in vain.
void note_refused_vectors(const Schedule& schedule, const CompileOptions& options);

}  // namespace treadle
