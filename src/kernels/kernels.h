#pragma once

#include <functional>

#include "schedule/schedule.h"
#include "support/target.h"

namespace treadle {

/// A kernel that runs once, at compile time, and fills `result` from constants.
struct Preparation {
  Kernel kernel;
  Buffer result;
};

/// A fused group's fast form. Beside the group's own buffers, its kernel may read the results of its preparations.
struct Implementation {
  Kernel kernel;
  std::vector<Preparation> preparations;
};

using IsConstant = std::function<bool(const Buffer&)>;

/// Uses a generator if one matches the group, else the default schedule.
Implementation implement(const StagedKernel& group, const IsConstant& is_constant, const Target& target);

/// Completes a user's schedule. A stage that it left alone gets the default one, or if that reads only constants,
/// becomes a preparation.
Implementation implement(Schedule schedule, const IsConstant& is_constant, const Target& target);

/// A generator for a stage that reads along one loop and writes along another. It transposes tiles in registers.
std::optional<Kernel> generate_transpose(const StagedKernel& group, const Target& target);

/// Runs the stages row by row where they allow it, with the outer loops threaded and the inner ones vectorized.
Kernel default_schedule(const StagedKernel& group, const Target& target);

/// What a group has to do, whatever its implementation: the yardstick in a profile.
struct Work {
  Expr flops;  ///< Only the multiplications and additions of sums of products count.
  Expr bytes;
};
Work work_of(const StagedKernel& group);

}  // namespace treadle
