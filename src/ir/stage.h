#pragma once

// A kernel before scheduling: a list of named stages, each a perfect loop nest around a small body.

#include <span>

#include "ir/stmt.h"

namespace treadle {

struct Stage {
  std::string name;
  /// Outermost first. Neighbouring stages that begin with the same loop variables run inside the same loops.
  std::vector<Loop> loops;
  /// Of a reduction: sets the accumulators, once for each point of the loops that are not marked as reductions.
  Stmt init;
  Stmt body;
  /// Conditions on the loop variables, left by splits that do not divide.
  Exprs guards;
};

struct StagedKernel {
  std::string name;
  std::vector<Buffer> buffers;      ///< Its arguments.
  std::vector<Buffer> temporaries;  ///< Written and read only by its stages.
  std::vector<Stage> stages;
  Attributes attributes;
};

Exprs vars_of(std::span<const Loop> loops);
Exprs extents_of(std::span<const Loop> loops);
std::vector<Loop> loops_marked(const Stage& stage, LoopMark mark);

/// A loop with a fresh variable for each extent, named `prefix` and a number.
std::vector<Loop> make_loops(const std::string& prefix, const Exprs& extents, LoopMark mark = LoopMark::Independent);

Stmt nest(std::span<const Loop> loops, Stmt body);

/// An unscheduled stage as plain loops.
Stmt nest(const Stage& stage);

/// Wraps a body as a kernel whose scalars are the free variables of the body and the buffers, oldest first.
Kernel make_kernel(std::string name, std::vector<Buffer> buffers, const Stmt& body, Attributes attributes = {});

}  // namespace treadle
