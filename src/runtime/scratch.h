#pragma once

#include <vector>

#include "runtime/recycler.h"

namespace treadle {

/// A thread's scratch memory, which generated code takes and releases in stack order. Each level keeps its block unless
/// that is large, so a warm thread allocates nothing, and an idle one holds little.
class ScratchStack {
 public:
  static ScratchStack& of_this_thread();

  /// Large blocks are borrowed from `lender`, until `unwind`.
  void* push(int64_t bytes, Recycler& lender);
  /// Releases a block and all later ones.
  void release(const void* block);
  /// Releases what generated code took since the stack had this depth, even if it returned early.
  void unwind(size_t depth);

  size_t depth() const { return depth_; }
  int64_t bytes_in_use() const { return depth_ == 0 ? 0 : levels_[depth_ - 1].total; }

 private:
  struct Level {
    Bytes block;
    int64_t total = 0;  ///< The bytes in use up to and including this level.
  };
  std::vector<Level> levels_;
  size_t depth_ = 0;
};

}  // namespace treadle
