#pragma once

// The checking mode, which TREADLE_POISON=1 turns on. Memory that holds no live tensor is filled with the byte 0xFF,
// which is NaN as a float and -1 as an integer. So a read of such memory shows in the results, whatever ran before. A
// guard of the same bytes follows each tensor, and a kernel that writes to it fails the call.

#include "driver/library.h"
#include "ir/builder.h"
#include "plan/plan.h"

namespace treadle {

/// Writes the checking mode's part of a host program.
class Poisoner {
 public:
  using Places = std::unordered_map<Buffer, Expr>;
  static constexpr int64_t kGuardBytes = 64;

  Poisoner(Builder& host, KernelSet& kernels, const Places& places);

  void fill(const Expr& pointer, const Expr& bytes);
  /// Checks the guards of what a step has written, and poisons the tensors that it was the last to use.
  void after_step(const Program& program, size_t step);

 private:
  Builder& host_;
  const Places& places_;
  std::string fill_;  ///< The names of kernels.
  std::string check_;
};

}  // namespace treadle
