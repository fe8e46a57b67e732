#pragma once

// A convolution's rows are pixels. Where they do not follow on from each other in memory, as in a padded image, a
// row's address would take divisions. A task instead counts through its pixels once, and lists their offsets.

#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/match/contraction.h"

namespace treadle {

class RowOffsets {
 public:
  /// `row` stands for all the contraction's row loops. A task has at most `most_rows`.
  RowOffsets(const Contraction& c, const Loop& row, int64_t most_rows);

  /// Code over the contraction's loops, in terms of `row` and flat buffers. It is valid after `open`.
  Stmt flatten(const Stmt& code);
  Expr flatten(const Expr& e) { return flatten(invoke("", {e}))->args[0]; }

  /// Whether it is a flat buffer of that code.
  bool moves_with_rows(const Buffer& buffer) const;
  /// Flattened code for a given row, with its offsets loaded now. LLVM could not tell that they stay the same.
  Stmt named(Builder& b, const Stmt& code) const;

  /// Declares what the flattened code reads, for `count` rows from `first` on. Rows past the end repeat the last.
  void open(Builder& b, const Expr& first, const Expr& count) const;

 private:
  /// An offset that only the row loops move.
  Expr offset_of_row(const Expr& part);

  const Contraction& c_;
  Loop row_;
  int64_t most_rows_;
  Expr first_ = variable("first_listed");
  std::vector<std::pair<Buffer, Buffer>> views_;  ///< Each whole buffer, and its flat view.
  std::vector<std::pair<Expr, Buffer>> lists_;
};

}  // namespace treadle
