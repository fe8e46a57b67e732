#pragma once

// Rows that pick their matrices are sorted by them when the kernel starts. Each matrix then has an ordinary product
// with its own rows, and one with none is never read.

#include "ir/builder.h"
#include "kernels/match/contraction.h"

namespace treadle {

class PickedRows {
 public:
  explicit PickedRows(const Contraction& whole);

  /// The product of the `count` sorted rows from `first` on.
  Contraction part() const;
  const Expr first = variable("first_sorted");
  const Expr count = variable("sorted_rows", DType::I64, Sort::Size);
  const Expr total;

  void sort(Builder& b) const;
  /// The matrix of the sorted row with this number.
  Expr matrix_of(const Expr& sorted) const;

  /// Lists blocks of at most `most_tiles` tiles, each within the rows of one matrix. Returns their number.
  Expr list_blocks(Builder& b, int64_t tile_rows, int64_t most_tiles);
  struct Block {
    Expr matrix;
    Expr first_tile;
    Expr tiles;
  };
  /// Gives `first` and `count` the values for a block's matrix.
  Block open_block(Builder& b, const Expr& number) const;

 private:
  const Contraction& whole_;
  Expr matrices_;
  Buffer order_;
  Buffer starts_;
  Buffer blocks_;
};

}  // namespace treadle
