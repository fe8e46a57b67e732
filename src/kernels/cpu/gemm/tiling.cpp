#include "kernels/cpu/gemm/tiling.h"

#include <algorithm>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/cpu/gemm/arithmetic.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"
#include "support/bytes.h"
#include "support/error.h"
#include "support/limits.h"

namespace treadle {
namespace {

bool holds_integers(const MatrixInstruction& instruction, const Contraction& c, const ConstantOf& constant_of) {
  const auto a = as_integer_factor(c.a, c);
  const auto b = as_integer_factor(c.b, c);
  return a && b && size_of(a->codes->dtype) <= size_of(instruction.a) &&
         size_of(b->codes->dtype) <= size_of(instruction.b) &&
         // Only weights that are known now can be made safe from saturation.
         (!instruction.saturates || (c.b_is_constant && constant_codes(c, constant_of)));
}

bool holds_floats(const MatrixInstruction& instruction, const Contraction& c, Precision precision) {
  const auto is_widened = [](const Expr& e, DType from) { return e->op == Op::Cast && e[0]->dtype == from; };
  const bool may_round =
      precision == Precision::BFloat16 && instruction.b == DType::BF16 && size_of(narrow_source(c.b)->dtype) > 1;
  // With few rows, the time goes into reading the weights, and packing the rows would only add to it.
  return likely_extent(count_of(c.rows)) >= 4 &&
         (may_round || (is_widened(c.a, instruction.a) && is_widened(c.b, instruction.b)));
}

/// The bytes that a step reads for each column.
int64_t bytes_per_column(const Contraction& c, const Method& method) {
  if (method.instruction.is_dot()) return 4;
  return method.rounds_weights ? 2 : size_of((c.b_is_constant ? narrow_source(c.b) : c.b)->dtype);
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

Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target, Precision precision) {
  const auto cost = [](const MatrixInstruction& each) { return static_cast<double>(each.multiplies) / each.k; };
  MatrixInstruction best = multiply_add(c.sums->dtype);
  for (const MatrixInstruction& each : dot_instructions()) {
    if (each.sum == best.sum && cost(each) < cost(best) && target.has(each) &&
        (is_float(each.sum) ? holds_floats(each, c, precision) : holds_integers(each, c, constant_of)))
      best = each;
  }
  if (best.b != DType::F32) return {best};
  // In place, each panel would convert every 16-bit element of `a` again, and one at a time.
  const bool converts_a = c.a->op == Op::Cast && is_half(c.a[0]->dtype);
  return {
      .instruction = best,
      .rounds_weights = precision == Precision::BFloat16 && c.b_is_constant && size_of(narrow_source(c.b)->dtype) == 4,
      .packs_rows = converts_a && likely_extent(c.column.extent) > int64_t{2} * target.lanes()};
}

Tiling choose_tiling(const Contraction& c, const Method& method, const Target& target, Choices& choices) {
  const int64_t columns = estimate(c.column.extent);
  const int64_t k = estimate(count_of(c.reduced));
  const int64_t rows = likely_extent(count_of(c.rows));
  Tiling best{choose_tile(c, method, target, choices)};

  // This block of `b` and the next stay in L2 with room to spare: 768 steps of 64 floats, in 1 MiB.
  const int64_t step_bytes = bytes_per_column(c, method);
  best.block_k = target.l2_bytes * 3 / 16 / (best.tile.columns() * step_bytes);
  // If all of `b` stays in cache, short blocks of rows keep `a` and the result there too. If not, each pass over it
  // has to serve many rows.
  const int64_t b_bytes = ceil_divide(k, method.instruction.k) * columns * step_bytes;
  best.block_tiles = (c.b_is_constant && b_bytes <= target.l2_bytes / 4 ? 96 : 288) / best.tile.rows;
  // Measured: a single row streams through `b`, and the CPU's own prefetching does that up to 6% faster.
  best.prefetch = c.b_is_constant && rows > 1 && b_bytes > target.l2_bytes / 16;
  best.interleaves_batches = c.b_is_constant && batches_lie_within_rows(c);
  best.has_many_rows = rows_are_pixels(c);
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
