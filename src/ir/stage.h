#pragma once

// A kernel before scheduling: a list of named stages, each a perfect loop nest around a small body.

#include <span>

#include "ir/precision.h"
#include "ir/routine.h"
#include "ir/stmt.h"

namespace treadle {

/// An associative way to fold values, or tuples of them. Outside a scan it is commutative too, and has an identity.
struct Reducer {
  Exprs left;  ///< Variables, one for each member of the tuple.
  Exprs right;
  Exprs combined;
  Exprs identity;

  static std::shared_ptr<const Reducer> of(Op op, DType dtype);
  Exprs combine(const Exprs& a, const Exprs& b) const;
  /// Whether it adds single numbers.
  bool is_sum() const;

  /// Stores `values` at the element `at` of each target.
  static Stmt assign(const std::vector<Buffer>& targets, const Exprs& at, const Exprs& values);
  /// Folds `terms` into the element `at` of each target.
  Stmt update(const std::vector<Buffer>& targets, const Exprs& at, const Exprs& terms) const;
};

struct Stage {
  std::string name;
  /// Outermost first. Neighbouring stages that begin with the same loop variables run inside the same loops.
  std::vector<Loop> loops;
  /// Of a reduction: sets the accumulators, once for each point of the loops that are not marked as reductions.
  Stmt init;
  Stmt body;
  /// Conditions on the loop variables, left by splits that do not divide.
  Exprs guards;
  std::shared_ptr<const Reducer> reducer;  ///< If set, `body` does what its `update` does.
  Expr init_before;                        ///< The loop that `init` runs before, if not the first reduction.
  std::shared_ptr<const Routine> routine;

  /// Its routine, if it has one of this kind.
  template <class Kind>
  const Kind* as() const {
    return routine ? routine->as<Kind>() : nullptr;
  }
};

struct StagedKernel {
  std::string name;
  std::vector<Buffer> buffers;      ///< Its arguments.
  std::vector<Buffer> temporaries;  ///< Written and read only by its stages.
  std::vector<Stage> stages;
  Attributes attributes;
  Precision precision = Precision::Float32;
};

Exprs vars_of(std::span<const Loop> loops);
Exprs extents_of(std::span<const Loop> loops);
/// How many iterations the loops have together.
inline Expr count_of(std::span<const Loop> loops) { return product(extents_of(loops)); }
std::vector<Loop> loops_marked(const Stage& stage, LoopMark mark);

/// A loop with a fresh variable for each extent, named `prefix` and a number.
std::vector<Loop> make_loops(const std::string& prefix, const Exprs& extents, LoopMark mark = LoopMark::Independent);

Stmt nest(std::span<const Loop> loops, Stmt body);

/// Takes the loops that hold nothing but the next one off `body`, as long as they pass `is_wanted`.
std::vector<Loop> unnest(Stmt& body, const std::function<bool(const Stmt&)>& is_wanted);

/// An unscheduled stage as plain loops.
Stmt nest(const Stage& stage);

/// Everything in a stage, its extents and guards included, for analyses to look through.
Stmt code_of(const Stage& stage);

/// The same for a routine, which may be null.
Stmt code_of(const std::shared_ptr<const Routine>& routine);

/// Wraps a body as a kernel whose scalars are the free variables of the body and the buffers, oldest first.
Kernel make_kernel(std::string name, std::vector<Buffer> buffers, const Stmt& body, Attributes attributes = {});

}  // namespace treadle
