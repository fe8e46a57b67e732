#include <algorithm>
#include <limits>

#include "arith/estimate.h"
#include "kernels/contraction.h"

namespace treadle {
namespace {

/// Cycles for one step of a tile, on a core that starts two FMAs and two loads a cycle, finishes an FMA in four, and
/// streams 32 bytes a cycle from L2.
double step_cycles(int64_t rows, int64_t vectors, const Target& target) {
  if (rows == 0) return 0;
  const auto fmas = static_cast<double>(rows * vectors);
  const auto loads = static_cast<double>(rows + vectors + 1);
  const auto bytes = static_cast<double>(vectors * target.vector_bytes);
  // The last term breaks ties toward fewer loads.
  return std::max({fmas / 2, loads / 2, 4.0, bytes / 32}) + (loads / 16);
}

}  // namespace

Tiling choose_tiling(const Contraction& contraction, const Target& target) {
  const int64_t element = size_of(contraction.sums->dtype);
  const int64_t columns = estimate(contraction.column.extent);
  const int64_t depth = estimate(product(extents_of(contraction.depth)));
  // An unknown number of rows is taken to be large, and a multiple of every tile.
  const int64_t rows = as_int(product(extents_of(contraction.rows))).value_or(840);
  // Each row needs a general register for its address, and x86 has few. Beyond 8 they spill.
  constexpr int64_t kMostRows = 8;

  Tiling best{.lanes = target.lanes(size_of(contraction.sums->dtype))};
  double least_cycles = std::numeric_limits<double>::infinity();
  for (int64_t vectors = 1; vectors <= 4; ++vectors) {
    // Beside the sums, registers hold a row of the panel and one broadcast element.
    const int64_t fitting = (target.vector_registers - vectors - 1) / vectors;
    for (int64_t height = 1; height <= std::min({fitting, kMostRows, rows}); ++height) {
      const int64_t full_tiles = rows / height;
      const double per_panel = (static_cast<double>(full_tiles) * step_cycles(height, vectors, target)) +
                               step_cycles(rows % height, vectors, target);
      const double cycles = per_panel * static_cast<double>(ceil_divide(columns, vectors * best.lanes));
      if (cycles >= least_cycles) continue;
      least_cycles = cycles;
      best.tile_rows = height;
      best.tile_vectors = vectors;
    }
  }

  // This block of `b` and the next stay in L2 with room to spare: 768 steps of 64 floats, in 1 MiB.
  best.block_depth = target.l2_bytes * 3 / 16 / (best.tile_columns() * element);
  // If all of `b` stays in cache, short blocks of rows keep `a` and the result there too. If not, each pass over it
  // has to serve many rows.
  const int64_t b_bytes = depth * columns * element;
  best.block_tiles = (contraction.b_is_constant && b_bytes <= target.l2_bytes / 4 ? 96 : 288) / best.tile_rows;
  best.prefetch = contraction.b_is_constant && b_bytes > target.l2_bytes / 16;
  best.cached_bytes = target.l2_bytes / 2;
  // Beside a longer sum, the way through memory costs under 2%, and saves code.
  best.finishes_in_registers = depth <= 256 && estimate(work_in(contraction.epilogue)) <= 24;
  // Measured: an element from another core's cache costs about four of a prefetched constant.
  best.splits_rows = contraction.b_is_constant && depth * columns < 4 * rows * (depth + columns);
  return best;
}

}  // namespace treadle
