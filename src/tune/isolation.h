#pragma once

#include <functional>
#include <string>

namespace treadle::tune {

struct Isolation {
  double seconds = 0;  ///< The time limit.
  /// An embedding language may have its own way to fork.
  std::function<int()> fork;
  /// Called now and then while waiting. What it throws ends the work.
  std::function<void()> poll;
};

struct Outcome {
  enum class Kind : uint8_t { Done, Threw, Crashed, Late } kind = Kind::Done;
  std::string text;  ///< What the work returned, or else what went wrong.
};

/// Runs `work` in a copy of this process, which never outlives it.
Outcome run_isolated(const std::function<std::string()>& work, const Isolation& isolation);

}  // namespace treadle::tune
