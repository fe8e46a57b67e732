#pragma once

// One generator for every sum of products in which both factors are reused: matrix products and convolutions.

#include <optional>

#include "kernels/match/reduction.h"

namespace treadle {

/// sums[batch, row, column] = the sum over `depth` of a[batch, row, depth] * b[batch, depth, column]
///
/// `a` and `b` are any expressions over those loops, so strides, windows and casts need no special cases.
struct Contraction {
  std::vector<Loop> batch;
  std::vector<Loop> rows;
  Loop column;              ///< Innermost in the result.
  std::vector<Loop> depth;  ///< In the order in which `a` lies in memory.
  Expr a;
  Expr b;
  bool b_is_constant = false;
  Buffer sums;
  Stmt epilogue;  ///< Runs once for each element, and reads its sum from `sums`.
};

struct Tiling {
  int64_t lanes = 1;
  int64_t tile_rows = 1;  ///< The tile of sums that stays in registers.
  int64_t tile_vectors = 1;
  int64_t block_tiles = 1;  ///< The most row tiles that pass over a panel of `b` in one task.
  int64_t block_depth = 1;  ///< The most steps of a panel that have to stay in cache meanwhile.
  bool prefetch = false;    ///< Whether to fetch the next block of `b` while working on this one.

  bool finishes_in_registers = false;  ///< Whether a whole tile gets its own unrolled epilogue.
  /// Whether each thread had better keep its own rows, as it did in the layer before, and read all of `b`.
  bool splits_rows = false;
  int64_t cached_bytes = 0;   ///< How much may be counted on to stay in a core's cache.
  int64_t fetched_bytes = 0;  ///< What the epilogue touches of a buffer this large is fetched while its tile is summed.

  int64_t tile_columns() const { return tile_vectors * lanes; }
};

/// Whether `term` is a product in which one factor is the same for a whole run of `column`.
bool is_contraction_term(const Expr& term, const Loop& column);

std::optional<Contraction> match_contraction(const StagedKernel& staged, const ConstantOf& constant_of);

}  // namespace treadle
