#include "kernels/cpu/gemm/tiling.h"

#include <algorithm>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"
#include "support/bytes.h"
#include "support/error.h"
#include "support/limits.h"

namespace treadle {
namespace {

/// With more, the registers have no room for widening, and each tile would repeat it.
constexpr int64_t kFewRows = 4;

/// The bytes that a step reads for each column, once they are widened.
int64_t bytes_per_column(const Method& method) {
  if (method.quantized) return int64_t{4} * (32 / method.quantized->bits / method.instruction.k);
  return size_of(method.instruction.sum);
}

TileShape choose_tile(const Contraction& c, const Method& method, const Target& target, Choices& choices) {
  const auto rows = as_int(count_of(c.rows));
  const std::vector<TileCost> costs = tile_costs(method.instruction, rows, as_int(c.column.extent), target);
  if (costs.empty()) return {.lanes = target.lanes(size_of(c.sums->dtype))};
  const auto name_of = [](const TileCost& cost) { return fmt::format("{}x{}", cost.shape.rows, cost.shape.vectors); };
  const TileCost usual = std::ranges::min(costs, {}, &TileCost::cycles);
  std::vector<std::string> close;
  for (const TileCost& cost : costs) {
    if (cost.cycles <= usual.cycles * (rows == 1 ? 4 : 1.2)) close.push_back(name_of(cost));
  }
  return std::ranges::find(costs, choices.pick_named("tile", close, name_of(usual)), name_of)->shape;
}

bool batches_lie_within_rows(const Contraction& c) {
  if (c.batch.empty() || c.rows.empty()) return false;
  const Loop loops[] = {c.batch.back(), c.rows.back()};
  const Exprs offsets = offsets_in(c.a, loops);
  return !offsets.empty() && estimate_stride(offsets.back(), loops[0]) < estimate_stride(offsets.back(), loops[1]);
}

/// An image has its channels before its other axes, though they lie last.
bool rows_are_pixels(const Contraction& c) {
  const std::vector<Access> writes = writes_of(c.epilogue);
  return !writes.empty() && writes[0].indices.size() > 2 && uses_any(writes[0].indices.back(), vars_of(c.rows));
}

/// If the rows are not known, the kernel compares them with `usual` when it runs, unless the tuner says otherwise.
int64_t pick_split(const std::optional<int64_t>& rows, int64_t usual, Choices& choices) {
  if (rows) return choices.flag("splits_rows", *rows > usual) ? 0 : kMaxSize;
  const std::string pick = choices.pick_named("splits_rows", {"0", "1", "if_many"}, "if_many");
  return pick == "if_many" ? usual : pick == "1" ? 0 : kMaxSize;
}

}  // namespace

Tiling choose_tiling(const Contraction& c, const Method& method, const Target& target, Choices& choices) {
  const int64_t columns = estimate(c.column.extent);
  const int64_t k = estimate(count_of(c.reduced));
  const int64_t rows = likely_extent(count_of(c.rows));
  Tiling best{choose_tile(c, method, target, choices)};

  // This block of `b` and the next stay in L2 with room to spare: 768 steps of 64 floats, in 1 MiB.
  const int64_t step_bytes = bytes_per_column(method);
  best.block_k = target.l2_bytes * 3 / 16 / (best.tile.columns() * step_bytes);
  // Narrower vectors would get longer blocks, whose sums round more. On a Zen 3, they made models under 1% faster.
  if (target.lanes() < 16 && is_float(method.instruction.sum)) best.block_k = std::min<int64_t>(best.block_k, 768);
  // If all of `b` stays in cache, short blocks of rows keep `a` and the result there too. If not, each pass over it
  // has to serve many rows.
  const int64_t b_bytes = ceil_divide(k, method.instruction.k) * columns * size_of(method.instruction.sum);
  best.block_tiles = (c.b_is_constant && b_bytes <= target.l2_bytes / 4 ? 96 : 288) / best.tile.rows;
  // Measured: a single row streams through `b`, and the CPU's own prefetching does that up to 6% faster.
  best.prefetch = c.b_is_constant && rows > 1 && b_bytes > target.l2_bytes / 16;
  best.interleaves_batches = c.b_is_constant && batches_lie_within_rows(c);
  best.has_many_rows = rows_are_pixels(c);
  best.widens_above = best.has_many_rows ? 0 : kFewRows;
  best.cached_bytes = target.l2_bytes / 2;
  // Beside a longer sum, the way through memory costs under 2%, and saves code.
  best.finishes_in_registers = k <= 256 && estimate(work_in(c.epilogue)) <= kShortEpilogue;
  // Measured: an element from another core's cache costs about four of a prefetched constant.
  best.splits_rows_above = c.b_is_constant ? k * columns / std::max<int64_t>(4 * (k + columns), 1) : kMaxSize;

  // Tuning records hold the names of these knobs.
  best.block_k = choices.scale("depth_block", {12, 25, 50, 300}, best.block_k);
  best.prefetch = c.b_is_constant && choices.flag("prefetch", best.prefetch);
  if (rows > best.tile.rows) {
    best.block_tiles = choices.scale("row_block", {12, 25, 50, 200, 400}, best.block_tiles);
    best.splits_rows_above = pick_split(as_int(count_of(c.rows)), best.splits_rows_above, choices);
    best.finishes_in_registers = choices.flag("finishes_in_registers", best.finishes_in_registers);
  }
  best.fetched_bytes = choices.scale("fetches_results_from", {0, 100'000}, best.cached_bytes);
  return best;
}

}  // namespace treadle
