#pragma once

namespace treadle {

/// While one exists, a fork by any other thread waits. It goes around code that holds locks or leaves global state half
/// changed, such as LLVM or the initialiser of a static, which would hang a forked child that uses the same code.
///
/// Guards may nest. The code inside must not fork, or wait for a thread that might: so it never calls Python.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

}  // namespace treadle
