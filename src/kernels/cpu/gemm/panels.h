#pragma once

// The factor `b`, packed into panels as wide as a tile, in the order in which they are read.

#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/gemm/k_blocks.h"

namespace treadle {

class Panels {
 public:
  Panels(const Contraction& c, const Arithmetic& arithmetic, const Tiling& tiling);

  const KBlocks& blocks() const { return blocks_; }
  /// In each batch.
  const Expr& count() const { return count_; }

  /// Of a constant `b`: all its panels, and the code that fills them.
  const Buffer& packed() const { return packed_; }
  Stmt pack_all() const;
  Buffer packed_block(Builder& b, const Expr& batch, const Expr& panel, const Expr& block) const;
  /// What a constant `b` stores for a step, counted along all of K, and a column of the panel.
  Expr packed_element(Builder& b, const Expr& batch, const Expr& panel, const Expr& step, const Expr& j) const;

  /// Fills a buffer with a row for each step of the block. Columns past the end are zero.
  void pack(Builder& b, const Buffer& destination, const Expr& panel, const KBlocks::Block& block) const;
  /// The instruction's operand for the current step of a block, from its stored form.
  Expr operand(const Buffer& stored, const Expr& panel, const KBlocks::Block& block, int use, const Expr& j) const;
  /// Fills a buffer with a row for each of those operands.
  void widen(Builder& b, const Buffer& destination, const Buffer& stored, const Expr& panel,
             const KBlocks::Block& block) const;

 private:
  const Contraction& c_;
  const Arithmetic& m_;
  int64_t width_;
  KBlocks blocks_;
  Expr count_;
  Buffer packed_;
};

}  // namespace treadle
