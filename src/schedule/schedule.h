#pragma once

#include "ir/stage.h"

namespace treadle {

/// Checked rewrites of a kernel's loops. None changes what the kernel computes, beyond the order of a reduction; an
/// illegal one is an `Error` and leaves the schedule as it was.
///
/// A loop is named by its variable, which stays valid until a rewrite consumes it. A rewrite of a loop that several
/// stages share applies to all of them.
class Schedule {
 public:
  explicit Schedule(StagedKernel kernel) : kernel_(std::move(kernel)) {}

  const StagedKernel& kernel() const { return kernel_; }
  const Loop& loop(const Expr& var) const;

  /// Returns the outer and the inner loop. The extent may be symbolic, and need not divide.
  std::pair<Expr, Expr> split(const Expr& loop, int64_t factor);
  /// Joins a loop and the one directly inside it.
  Expr fuse(const Expr& outer, const Expr& inner);
  /// Puts these loops in this order, in the places that they hold now.
  void reorder(const Exprs& loops);
  void parallel(const Expr& loop);
  /// The loop must be a stage's innermost. On a reduction loop, each lane keeps a partial result.
  void vectorize(const Expr& loop);
  void unroll(const Expr& loop);
  /// Runs a stage inside `loop`, and the loops around it, of the stage before. They replace its own first loops.
  void reverse_compute_at(size_t stage, const Expr& loop);

  /// The loops as they stand. Each temporary is allocated as deep, and as small, as its uses allow.
  Kernel build() const;

 private:
  void set_kind(const Expr& loop, LoopKind kind);

  StagedKernel kernel_;
};

}  // namespace treadle
