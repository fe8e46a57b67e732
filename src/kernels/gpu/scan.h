#pragma once

// Scans across the threads of a block, and across blocks.

#include "kernels/gpu/blocks.h"

namespace treadle::gpu {

/// An array for each member of the tuples that a reducer folds.
struct Tuples {
  Tuples(Builder& b, const std::string& name, const Reducer& reducer, const Exprs& shape);
  Exprs operator()(const Exprs& at) const;
  Stmt set(const Exprs& at, const Exprs& values) const;

  std::vector<Buffer> arrays;
};

/// Two tuples folded, and named.
Exprs combined(Builder& b, const Reducer& reducer, const Exprs& left, const Exprs& right);

/// Turns each of `kThreads` tuples into the fold of those up to it.
void scan_block(Builder& b, const Tuples& tuples, const Reducer& reducer, const Target& target);

/// A scan along each of some lines, which are cut into tiles of one block each.
struct TiledScan {
  Expr lines;
  Expr tiles;  ///< Of each line.
  std::shared_ptr<const Reducer> carry;
  /// Writes the code that folds a tile, and returns the result. That must stay readable.
  std::function<Exprs(const Expr& line, const Expr& tile)> fold;
  /// Writes the rest, given the fold of the tiles before. The first tile has none, and must not read it.
  std::function<void(const Expr& line, const Expr& tile, const Exprs& before, const Exprs& own)> finish;
  bool finish_needs_fold = true;  ///< Whether it uses what `fold` leaves in the block's memory.
};

/// With CUDA it is one launch, in which each block looks back at those before it. OpenCL does not promise that they
/// run meanwhile, so there the tiles are folded, their results scanned, and the tiles finished, in three. Those
/// are faster on CUDA too if `finish` does not need the fold, since then nothing is read twice.
void scan_tiles(Builder& b, const TiledScan& scan, const Target& target);

}  // namespace treadle::gpu
