#pragma once

#include "driver/compile.h"

namespace treadle {

/// The kernels and the host program that a compile would turn into code.
std::vector<Kernel> lower_to_loops(const Graph& source, const CompileOptions& options);

}  // namespace treadle
