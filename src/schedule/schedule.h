#pragma once

#include <set>

#include "schedule/choices.h"
#include "schedule/intrinsic.h"

namespace treadle {

/// A wider range comes from a symbolic extent, and is no bound to allocate by.
constexpr int64_t kLargestWindow = 1 << 24;

/// Checked rewrites of a kernel's loops. None changes what the kernel computes, beyond the order of a reduction or of
/// calls; an illegal one is an `Error` and leaves the schedule as it was.
///
/// A loop is named by its variable, which stays valid until a rewrite consumes it. A rewrite of a loop that several
/// stages share applies to all of them.
class Schedule {
 public:
  explicit Schedule(StagedKernel kernel) : kernel_(std::move(kernel)) {}

  const StagedKernel& kernel() const { return kernel_; }
  /// As the stage that owns the loop has it.
  const Loop& loop(const Expr& var) const;
  size_t stage_named(const std::string& name) const;
  bool is_changed() const { return is_changed_ || !choices.knobs.empty(); }
  /// Whether a stage's loops are still those that it started with, and its own.
  bool is_untouched(size_t stage) const { return !touched_.contains(kernel_.stages[stage].name); }

  // Loops: loops.cpp.

  /// Returns the outer and the inner loop. The extent may be symbolic or loaded, and need not divide.
  std::pair<Expr, Expr> split(const Expr& loop, int64_t factor);
  /// Joins a loop and the one directly inside it.
  Expr fuse(const Expr& outer, const Expr& inner);
  /// Puts these loops in this order, in the places that they hold now.
  void reorder(const Exprs& loops);
  void parallel(const Expr& loop);
  /// On a reduction loop, each lane keeps a partial result.
  void vectorize(const Expr& loop);
  void unroll(const Expr& loop);
  /// Gives a loop's iterations to a GPU's blocks or threads. With `is_atomic` it may be a reduction, whose terms then
  /// join the result in any order.
  void bind(const Expr& loop, LoopKind axis, bool is_atomic);
  /// Runs the first and the last iterations as loops of their own, so that guards vanish from the rest.
  void peel(const Expr& loop, int64_t first, int64_t last);
  /// Sets a reduction's accumulators before `loop`, instead of directly before its first reduction loop.
  void decompose_reduction(size_t stage, const Expr& loop);
  /// Replaces `loop`, and those inside it, by an intrinsic that computes the same.
  void tensorize(const Expr& loop, std::shared_ptr<const Intrinsic> intrinsic);

  // Stages: stages.cpp.

  /// Substitutes an elementwise stage into those that read it.
  void inline_stage(size_t stage);
  /// Computes, in each iteration of a consumer's loop, the part of a stage that the iteration reads.
  void compute_at(size_t stage, const Expr& loop);
  /// Computes, in each iteration of a producer's loop, the part of a stage whose input that iteration finishes.
  void reverse_compute_at(size_t stage, const Expr& loop);
  /// Runs a stage inside `loop`, and the loops around it, of the stage before. They replace its own first loops.
  void share_loops(size_t stage, const Expr& loop);

  /// An axis of a staged copy: digits of an axis of the original. A `modulus` of 0 takes all that is left.
  struct Digit {
    size_t axis = 0;
    int64_t divisor = 1;
    int64_t modulus = 0;
  };
  /// Gives a stage a copy of a buffer that it reads or writes, laid out by `layout` (if not empty), and computed at
  /// `loop` (if any). Returns the name of the stage that copies.
  std::string stage(size_t user, const std::string& buffer, const std::vector<Digit>& layout, const Expr& loop);
  /// Makes the iterations of a reduction loop independent: each keeps a partial result, which a second stage combines.
  /// That one keeps the stage's name. Returns the name of the first.
  std::string rfactor(const Expr& loop);

  /// Replaces a stage by code that computes the same, or with null, removes it.
  void replace_stage(size_t stage, const Stmt& code);
  /// Adds a stage before the one at `position`, with no check.
  void insert_stage(size_t position, Stage stage);
  /// Makes a temporary an argument of the kernel.
  void expose(const Buffer& temporary);

  /// The loops as they stand. Each temporary is allocated as deep, and as small, as its uses allow.
  Kernel build() const;

  Choices choices;

 private:
  struct Tensorized {
    Expr loop;
    std::shared_ptr<const Intrinsic> intrinsic;
  };

  /// The loop, once it is known to be open to a rewrite.
  Loop free_loop(const std::string& step, const Expr& var, bool must_be_plain) const;
  void touch(const Expr& var);
  void set_kind(const std::string& step, const Expr& loop, LoopKind kind);
  size_t owner_of(const Expr& var) const;
  const Stage& movable_stage(const std::string& step, size_t stage) const;
  std::string unused_name(const std::string& wanted) const;

  StagedKernel kernel_;
  std::set<std::string> touched_;
  std::map<std::string, Tensorized> tensorized_;  ///< By stage.
  bool is_changed_ = false;
};

/// A reduction's update as one atomic operation. It is an `Error` if there is none for it.
Stmt atomic_form(const Stage& stage);

std::optional<size_t> position_in(const Stage& stage, const Expr& var);
/// How many leading loops two stages share.
size_t shared_loops(const Stage& a, const Stage& b);

}  // namespace treadle
