#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/builder.h"
#include "ir/visit.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/cpu/generators.h"
#include "kernels/cpu/vectors.h"
#include "kernels/match/strides.h"

namespace treadle {
namespace {

/// A stage as `target[to] = value`, where `value` is a function of `source[from]` alone.
struct Copy {
  std::vector<Loop> loops;
  Expr from;
  Expr to;

  /// Joins neighbouring loops that both sides walk as one.
  void merge_loops() {
    for (size_t i = loops.size() - 1; i > 0; --i) {
      if (!is_contiguous(loops[i - 1], loops[i], {from, to})) continue;
      const Substitution without(loops[i - 1].var, 0);
      from = without(from);
      to = without(to);
      loops[i].extent = Facts().simplify(loops[i - 1].extent * loops[i].extent);
      loops.erase(loops.begin() + static_cast<ptrdiff_t>(i) - 1);
    }
  }

  /// Takes out the loop that steps `offset` by one element.
  std::optional<Loop> take_unit_loop(const Expr& offset) {
    const auto found = std::ranges::find_if(
        loops, [&](const Loop& loop) { return is_int(linear_coefficient(offset, loop.var).value_or(Expr()), 1); });
    if (found == loops.end()) return std::nullopt;
    Loop loop = std::move(*found);
    loops.erase(found);
    return loop;
  }
};

}  // namespace

std::optional<Kernel> generate_transpose(const StagedKernel& staged, const Target& target) {
  const Stage& stage = staged.stages[0];
  const Expr read = copied_load(stage);
  if (staged.stages.size() != 1 || !read || stage.init || stage.loops.size() < 2 ||
      !loops_marked(stage, LoopMark::Serial).empty())
    return std::nullopt;
  const Buffer& source = read->buffer;
  const Buffer& result = stage.body->buffer;
  if (size_of(source->dtype) < 2 || size_of(source->dtype) > 4) return std::nullopt;

  const Exprs offsets = offsets_in(stage.body, stage.loops);
  Copy copy{stage.loops, offsets[0], offsets[1]};
  copy.merge_loops();
  const auto across = copy.take_unit_loop(copy.to);
  const auto along = copy.take_unit_loop(copy.from);
  const int lanes = target.lanes();
  if (!across || !along || as_int(across->extent).value_or(lanes) < lanes ||
      as_int(along->extent).value_or(lanes) < lanes)
    return std::nullopt;

  Builder b;
  // The last tile of an axis steps back to fit, and writes some elements a second time.
  const auto start_of = [&](const Expr& tile, const Loop& loop) {
    return b.let("start", min(tile * lanes, loop.extent - lanes));
  };
  Exprs extents = extents_of(copy.loops);
  extents.push_back(ceil_div(along->extent, lanes));
  const Loop task{variable("task"), product(extents), LoopMark::Independent, LoopKind::Parallel};
  const Stmt tiles = b.capture([&] {
    b.loop(
        task,
        [&] {
          enter(b, copy.loops, task.var / extents.back());
          const Buffer in = flat_view(b, source);
          const Buffer out = flat_view(b, result);
          const Expr i = start_of(task.var % extents.back(), *along);
          b.loop("tile", ceil_div(across->extent, lanes), LoopMark::Serial, [&](const Expr& tile) {
            const Expr j = start_of(tile, *across);
            const auto run_of = [&](const Expr& offset, int di, int dj) {
              return ramp(Substitution({along->var, across->var}, {i + di, j + dj})(offset), 1, lanes);
            };
            Exprs rows;
            for (int k = 0; k < lanes; ++k) rows.push_back(b.let("row", load(in, {run_of(copy.from, 0, k)})));
            rows = transposed(b, rows);
            for (int k = 0; k < lanes; ++k) b.store(out, {run_of(copy.to, k, 0)}, cast(result->dtype, rows[k]));
          });
        },
        grain_for(across->extent * lanes * 2));
  });
  const Stmt body =
      if_then((along->extent >= lanes) & (across->extent >= lanes), tiles, default_schedule(staged, target).body);
  return make_kernel(staged.name, staged.buffers, simplify(body), staged.attributes);
}

}  // namespace treadle
