#pragma once

#include <functional>

#include "ir/stmt.h"

namespace treadle {

/// A kernel with no scalars, and the memory for each of its buffers.
struct Job {
  Kernel kernel;
  std::vector<void*> memory;
};

/// Runs jobs in order, on the machine that is compiling.
using Evaluator = std::function<void(const std::vector<Job>&)>;

}  // namespace treadle
