// The cost model of the contraction generator: which method, and which tiles.

#include <algorithm>

#include "arith/estimate.h"
#include "kernels/cpu/gemm/arithmetic.h"
#include "support/error.h"

namespace treadle {
namespace {

/// An unknown number of rows is taken to be large, and a multiple of every tile.
int64_t likely_rows(const Contraction& c) { return as_int(count_of(c.rows)).value_or(840); }

/// What a method asks of a tile.
struct Demand {
  int64_t group = 1;         ///< Elements of the depth in a step.
  int64_t planes = 1;        ///< Vectors of the panel that a step reads for each of the tile's.
  int64_t weight_bytes = 4;  ///< Of a lane of each.
  int64_t spare = 1;         ///< Registers beside those and the sums.
};

Demand demand_of(const Contraction& c, Method method) {
  switch (method) {
    case Method::Plain: return {.weight_bytes = size_of((c.b_is_constant ? narrow_source(c.b) : c.b)->dtype)};
    case Method::RoundedWeights: return {.weight_bytes = 2};
    case Method::BFloat16: return {.group = 2};
    case Method::Bytes:
    case Method::SignedBytes: return {.group = 4};
    default: return {.group = 4, .planes = method == Method::SplitBytes ? 2 : 1, .spare = 3};
  }
}

/// Cycles for one step of a tile, on a core that starts two multiplications and two loads a cycle, finishes an FMA in
/// four, and streams 32 bytes a cycle from L2.
double step_cycles(int64_t rows, int64_t vectors, Method method, const Demand& demand, const Target& target) {
  if (rows == 0) return 0;
  const int64_t per_row = vectors * demand.planes * (method >= Method::SaturatingBytes ? 2 : 1);
  const auto loads = static_cast<double>(rows + (vectors * demand.planes) + 1);
  const auto bytes = static_cast<double>(vectors * demand.planes * target.vector_bytes);
  // The last term breaks ties toward fewer loads.
  return std::max({static_cast<double>(rows * per_row) / 2, loads / 2, 4.0, bytes / 32}) + (loads / 16);
}

}  // namespace

Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target, Precision precision) {
  if (as_byte_factor(c.a, c) && as_byte_factor(c.b, c)) {
    if (target.has(*find_instruction("dot_bytes"))) return Method::Bytes;
    if (target.has(*find_instruction("dot_signed_bytes"))) return Method::SignedBytes;
    if (!target.triple.starts_with("x86")) return Method::Plain;
    return c.b_is_constant && constant_bytes(c, constant_of) ? Method::SaturatingBytes : Method::SplitBytes;
  }
  if (c.sums->dtype != DType::F32) return Method::Plain;
  const bool may_round = precision == Precision::BFloat16;
  const int weight_bytes = size_of(narrow_source(c.b)->dtype);
  const auto is_rounded = [](const Expr& e) { return e->op == Op::Cast && e[0]->dtype == DType::BF16; };
  // With few rows, the time goes into reading the weights.
  if (target.has(*find_instruction("dot_bfloat16")) && likely_rows(c) >= 4 &&
      ((may_round && weight_bytes > 1) || (is_rounded(c.a) && is_rounded(c.b))))
    return Method::BFloat16;
  return may_round && c.b_is_constant && weight_bytes == 4 ? Method::RoundedWeights : Method::Plain;
}

Tiling choose_tiling(const Contraction& contraction, Method method, const Target& target, Choices& choices) {
  const Demand demand = demand_of(contraction, method);
  const int64_t columns = estimate(contraction.column.extent);
  const int64_t depth = estimate(count_of(contraction.depth));
  const int64_t rows = likely_rows(contraction);
  // Each row needs a general register for its address, and x86 has few. Beyond 8 they spill.
  constexpr int64_t kMostRows = 8;

  Tiling best{.lanes = target.lanes(size_of(contraction.sums->dtype))};
  struct Tile {
    std::string name;
    int64_t rows;
    int64_t vectors;
    double cycles;
  };
  std::vector<Tile> tiles;
  for (int64_t vectors = 1; vectors <= 4; ++vectors) {
    const int64_t fitting = (target.vector_registers - (vectors * demand.planes) - demand.spare) / vectors;
    for (int64_t height = 1; height <= std::min({fitting, kMostRows, rows}); ++height) {
      const int64_t full_tiles = rows / height;
      const double per_panel =
          (static_cast<double>(full_tiles) * step_cycles(height, vectors, method, demand, target)) +
          step_cycles(rows % height, vectors, method, demand, target);
      const double cycles = per_panel * static_cast<double>(ceil_divide(columns, vectors * best.lanes));
      tiles.push_back({fmt::format("{}x{}", height, vectors), height, vectors, cycles});
    }
  }
  if (!tiles.empty()) {
    const Tile usual = std::ranges::min(tiles, {}, &Tile::cycles);
    std::vector<std::string> close;
    for (const Tile& tile : tiles) {
      if (tile.cycles <= usual.cycles * (rows == 1 ? 4 : 1.2)) close.push_back(tile.name);
    }
    const Tile& tile = *std::ranges::find(tiles, choices.pick_named("tile", close, usual.name), &Tile::name);
    best.tile_rows = tile.rows;
    best.tile_vectors = tile.vectors;
  }

  // This block of `b` and the next stay in L2 with room to spare: 768 steps of 64 floats, in 1 MiB.
  const int64_t step_bytes = demand.planes * demand.weight_bytes;
  best.block_depth = target.l2_bytes * 3 / 16 / (best.tile_columns() * step_bytes);
  // If all of `b` stays in cache, short blocks of rows keep `a` and the result there too. If not, each pass over it
  // has to serve many rows.
  const int64_t b_bytes = ceil_divide(depth, demand.group) * columns * step_bytes;
  best.block_tiles = (contraction.b_is_constant && b_bytes <= target.l2_bytes / 4 ? 96 : 288) / best.tile_rows;
  // Measured: a single row streams through `b`, and the CPU's own prefetching does that up to 6% faster.
  best.prefetch = contraction.b_is_constant && rows > 1 && b_bytes > target.l2_bytes / 16;
  best.cached_bytes = target.l2_bytes / 2;
  // Beside a longer sum, the way through memory costs under 2%, and saves code.
  best.finishes_in_registers = depth <= 256 && estimate(work_in(contraction.epilogue)) <= 24;
  // Measured: an element from another core's cache costs about four of a prefetched constant.
  best.splits_rows = contraction.b_is_constant && depth * columns < 4 * rows * (depth + columns);

  best.block_depth = choices.scale("depth_block", {12, 25, 50, 300}, best.block_depth);
  best.prefetch = contraction.b_is_constant && choices.flag("prefetch", best.prefetch);
  if (rows > best.tile_rows) {
    best.block_tiles = choices.scale("row_block", {12, 25, 50, 200, 400}, best.block_tiles);
    best.splits_rows = choices.flag("splits_rows", best.splits_rows);
    best.finishes_in_registers = choices.flag("finishes_in_registers", best.finishes_in_registers);
  }
  best.fetched_bytes = choices.scale("fetches_results_from", {0, 100'000}, best.cached_bytes);
  return best;
}

}  // namespace treadle
