#pragma once

#include "ir/stage.h"

namespace treadle {

/// A user's instruction: the loops that it replaces, and the code that replaces them.
struct Intrinsic {
  std::string name;
  Stage description;
  /// The description's result, then its inputs.
  std::vector<Buffer> buffers;
  /// What the code calls them: views of the same shapes, whose strides are variables.
  std::vector<Buffer> views;
  Stmt update;
  Stmt reset;  ///< If null, the stage's own loops set the accumulators.
};

struct IntrinsicCode {
  Stmt update;
  Stmt reset;
};

/// The intrinsic's code for the loops of `stage` from position `first` on. A mismatch is an `Error` that shows both.
///
/// An index may hold anything that does not vary within those loops. If `has_final_layout`, it also requires that the
/// code uses the strides of each region that is not contiguous.
IntrinsicCode match_intrinsic(const Intrinsic& intrinsic, const Stage& stage, size_t first, bool has_final_layout);

}  // namespace treadle
