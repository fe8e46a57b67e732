#pragma once

#include <mutex>

#include "support/fork_guard.h"

namespace treadle {

/// Held by code that replaces the process's signal handlers or puts them back. Without it, one thread could save
/// another's temporary handler as the program's own, and put that back for good.
class SignalHandlersLock {
 private:
  static inline std::mutex mutex;
  ForkGuard guard_;
  std::scoped_lock<std::mutex> lock_{mutex};
};

}  // namespace treadle
