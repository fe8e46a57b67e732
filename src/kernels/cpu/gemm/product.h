#pragma once

// What the GEMM generator's loops hand to the code of one tile.

#include "kernels/cpu/gemm/panels.h"
#include "kernels/cpu/gemm/row_offsets.h"

namespace treadle {

/// A contraction, with all that has been decided about it.
struct Product {
  const Contraction& c;
  const MatrixInstruction& instruction;
  const Arithmetic& arithmetic;
  const Tiling& tiling;
  Panels panels{c, arithmetic, tiling};
  Loop row{variable("row"), Facts().simplify(count_of(c.rows))};  ///< All the row loops as one.
  Substitution row_axes = at_position(c.rows, row.var);
  RowOffsets offsets{c, row, tiling.block_tiles * tiling.tile.rows};
  // In terms of `row`, inside a task.
  Expr a;
  Stmt epilogue;

  /// Whether it is a sum of floats that has to go in runs.
  bool is_long() const;
  /// Whether a block of narrow weights is widened before its tiles, and not by each of them.
  Expr widens() const;
};

/// One pass over a block of a panel.
struct PanelPass {
  Expr block_index;
  KBlocks::Block block;
  Expr batch;
  Expr panel;
  Buffer stored;
  Buffer widened;  ///< If not null, tiles read this.
  Expr tiles;
  /// Where the sum is split among threads, a pass does only one of these: it takes the sums of its block, or it adds
  /// them to those of the blocks before.
  Expr multiplies;
  Expr adds;
};

struct RowTile {
  Expr index;
  Expr first_row;
  Expr height;
  Buffer block_sums;  ///< The same as `sums`, if there is only one block.
  Buffer sums;
  Buffer rests;  ///< Of a long sum: what `sums` has no digits for. It is added with the next block.
};

/// Adds the pass's block to the tile's sums, and after the last block, runs the epilogue.
void write_tile(Builder& b, const Product& product, const PanelPass& pass, const RowTile& tile);

}  // namespace treadle
