#include "kernels/match/rows.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/picks.h"
#include "ir/visit.h"
#include "kernels/match/reduction.h"

namespace treadle {
namespace {

/// Further than this, an index is taken to go anywhere.
constexpr int64_t kMaxRowReach = 1 << 12;

std::vector<Access> accesses_of(const Stage& stage) {
  const Stmt code = code_of(stage);
  std::vector<Access> accesses = writes_of(code);
  std::ranges::copy(reads_of(code), std::back_inserter(accesses));
  return accesses;
}

/// For each loop, the axis that its variable is the index of. Empty if one has none.
RowAxes axes_along(std::span<const Loop> loops, const Exprs& indices) {
  RowAxes axes;
  for (const Loop& loop : loops) {
    const auto index = std::ranges::find(indices, loop.var.get(), &Expr::get);
    if (index == indices.end()) return {};
    axes.push_back(index - indices.begin());
  }
  return axes;
}

bool is_plain(const Stage& stage) {
  // Each band of a grouped product would read the matrices again.
  if (summed_product(stage) && match_picked_matrix(summed_product(stage))) return false;
  return !stage.routine && is_box(stage.loops) && !count_of(stage.loops)->has_load && !has_loop(stage.body) &&
         !has_effects(code_of(stage)) && loops_marked(stage, LoopMark::Serial).empty();
}

}  // namespace

std::optional<RowWise> match_row_wise(const StagedKernel& staged, size_t loops) {
  RowWise result;
  for (const Stage& stage : staged.stages) {
    if (stage.loops.size() < loops || !is_plain(stage)) return std::nullopt;
    const std::span first = std::span(stage.loops).first(loops);
    if (result.extents.empty()) result.extents = extents_of(first);
    if (!same(result.extents, extents_of(first)) ||
        std::ranges::count(first, LoopMark::Independent, &Loop::mark) != std::ssize(first))
      return std::nullopt;
    for (const Access& write : writes_of(code_of(stage)))
      result.written.try_emplace(write.buffer, axes_along(first, write.indices));
    for (const auto& [buffer, indices] : accesses_of(stage)) {
      const auto known = result.written.find(buffer);
      if (known != result.written.end() && (known->second.empty() || known->second != axes_along(first, indices)))
        return std::nullopt;
    }
  }
  return result.written.empty() ? std::nullopt : std::optional(result);
}

std::optional<RowReads> match_row_reads(const StagedKernel& staged, const Buffer& operand, const RowAxes& axes) {
  std::optional<RowReads> result;
  for (const Stage& stage : staged.stages) {
    const Expr& row = stage.loops[axes.size() - 1].var;
    for (const auto& [buffer, indices] : accesses_of(stage)) {
      if (buffer != operand) continue;
      const Expr& index = indices[axes.back()];
      const int64_t stride = as_int(linear_coefficient(index, row).value_or(Expr())).value_or(0);
      const Interval reach = Facts().inside(stage.loops).range(Facts().simplify(Substitution(row, 0)(index)));
      if (stride < 1 || stride > kMaxRowReach || index->may_wrap || reach.low < -kMaxRowReach ||
          reach.high > kMaxRowReach || (result && result->stride != stride) ||
          (axes.size() > 1 && !indices[axes[0]].is(stage.loops[0].var)))
        return std::nullopt;
      result = {stride, result ? result->reach.unite(reach) : reach};
    }
  }
  return result;
}

}  // namespace treadle
