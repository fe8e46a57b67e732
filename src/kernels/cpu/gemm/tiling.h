#pragma once

// How the GEMM generator cuts up a product.

#include "kernels/cpu/gemm/method.h"
#include "kernels/cpu/gemm/tile.h"
#include "schedule/choices.h"

namespace treadle {

struct Tiling {
  TileShape tile;
  int64_t block_tiles = 1;  ///< The most row tiles that pass over a panel of `b` in one task.
  int64_t block_k = 1;      ///< The most steps of a panel that have to stay in cache meanwhile.
  bool prefetch = false;    ///< Whether to fetch the next block of `b` while working on this one.

  /// Whether a block of rows goes through all the batches before the next. That keeps it in cache if they are groups of
  /// channels, which share its cache lines and pages.
  bool interleaves_batches = false;
  bool has_many_rows = false;  ///< Whether rows of unknown number are pixels. A short last tile then costs little.
  bool finishes_in_registers = false;  ///< Whether a whole tile gets its own unrolled epilogue.
  /// With more rows than this, each thread keeps its own rows, as it did in the layer before, and reads all of `b`.
  int64_t splits_rows_above = 0;
  /// With more rows than this, a block of narrow weights is widened once for all its tiles.
  int64_t widens_above = 0;
  int64_t cached_bytes = 0;   ///< How much may be counted on to stay in a core's cache.
  int64_t fetched_bytes = 0;  ///< What the epilogue touches of a buffer this large is fetched while its tile is summed.
};

Tiling choose_tiling(const Contraction& c, const Method& method, const Target& target, Choices& choices);

}  // namespace treadle
