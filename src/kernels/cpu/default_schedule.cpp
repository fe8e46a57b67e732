#include "kernels/cpu/default_schedule.h"

#include <algorithm>

#include "arith/estimate.h"
#include "ir/visit.h"
#include "kernels/match/strides.h"
#include "schedule/schedule.h"
#include "support/error.h"

namespace treadle {
namespace {

/// A long loop is cut into runs of this many elements, to share it among threads.
constexpr int64_t kRun = 4096;

bool may_exceed(const Expr& extent, int64_t limit) { return as_int(extent).value_or(limit + 1) > limit; }

/// Whether a loop goes through many tensors, a few elements from each, as in a concatenation of columns. A vector would
/// take a masked load from every one of them, while each unrolled step knows its own.
bool picks_among_narrow_parts(const Stage& stage, const Loop& loop) {
  constexpr int64_t kFewestParts = 8;
  constexpr int64_t kWidestPart = 4;
  int64_t parts = 1;
  visit_exprs(stage.body, [&](const Expr& e) {
    if (e->op == Op::If && e[0]->op == Op::Lt && e[0][0].is(loop.var) && as_int(e[0][1])) ++parts;
  });
  return parts >= kFewestParts && !may_exceed(loop.extent, std::min<int64_t>(parts * kWidestPart, 128));
}

class DefaultScheduler {
 public:
  DefaultScheduler(const StagedKernel& staged, const Target& target)
      : s_(staged), lanes_(target.lanes()), registers_(target.vector_registers) {}

  Kernel run() {
    const size_t depth = share_outer_loops(s_);
    for (size_t i = 0; i < stages().size(); ++i) order_reduction(i);
    const auto has_inner = [&](LoopMark mark) {
      return std::ranges::any_of(stages(), [&](const Stage& stage) {
        return std::ranges::count(std::span(stage.loops).subspan(depth), mark, &Loop::mark) > 0;
      });
    };
    // A reduction of one term leaves nothing in a row to run a vector along.
    const bool has_rows = has_inner(LoopMark::Reduction) && std::ranges::all_of(stages(), reads_along_rows);
    if (!has_inner(LoopMark::Reduction) && stages().size() == 1) {
      schedule_elementwise();
    } else if (depth == 0 || has_inner(LoopMark::Independent) || has_ragged_columns(depth) || has_rows) {
      schedule_rows(depth);
    } else {
      schedule_columns(depth);
    }
    return s_.build();
  }

  /// The independent loops after the last serial one, if any, go in the order in which the stage writes.
  void follow_the_result() {
    const Stage& stage = stages()[0];
    const auto last = std::find_if(stage.loops.rbegin(), stage.loops.rend(),
                                   [](const Loop& loop) { return loop.mark != LoopMark::Independent; });
    const std::vector<Loop> inner(last.base(), stage.loops.end());
    const std::vector<Access> writes = writes_of(stage.body);
    if (inner.size() < 2 || writes.empty() || has_loop(stage.body) || !is_box(inner)) return;
    s_.reorder(vars_of(sorted_by_stride(inner, offset_in(writes[0].buffer, writes[0].indices))));
    merge_inner_loops(0, LoopMark::Independent);
  }

  Kernel run_around_serial_loops() {
    const std::vector<Loop> loops = stages()[0].loops;
    const auto serial =
        std::ranges::find_if(loops, [](const Loop& loop) { return loop.mark != LoopMark::Independent; });
    if (serial != loops.end() && loops.back().mark == LoopMark::Independent) s_.vectorize(loops.back().var);
    run_in_parallel(vars_of({loops.begin(), serial}));
    return s_.build();
  }

 private:
  const std::vector<Stage>& stages() const { return s_.kernel().stages; }

  /// Whether neighbouring results differ in the length of their reduction.
  bool has_ragged_columns(size_t depth) const {
    return std::ranges::any_of(
        stages(), [&](const Stage& stage) { return uses(count_of(stage.loops), stage.loops[depth - 1].var); });
  }

  /// The offset of the first access that a stage's reduction moves.
  static Expr reduced_offset(const Stage& stage) {
    const Exprs reduced = vars_of(loops_marked(stage, LoopMark::Reduction));
    for (const Expr& offset : offsets_in(stage.body, stage.loops)) {
      if (uses_any(offset, reduced)) return offset;
    }
    return 0;
  }

  /// Fuses a stage's innermost loops while they have this mark and walk memory as one.
  void merge_inner_loops(size_t index, LoopMark mark) {
    while (stages()[index].loops.size() > 1) {
      const Stage& stage = stages()[index];
      const Loop inner = stage.loops.back();
      const Loop outer = stage.loops[stage.loops.size() - 2];
      if (inner.mark != mark || outer.mark != mark || uses(inner.extent, outer.var) || inner.extent->may_wrap ||
          !are_one_run(outer, inner, stage.body, stage.loops))
        return;
      s_.fuse(outer.var, inner.var);
    }
  }

  void order_reduction(size_t index) {
    const std::vector<Loop> loops = loops_marked(stages()[index], LoopMark::Reduction);
    if (loops.size() < 2 || !is_box(loops)) return;
    s_.reorder(vars_of(sorted_by_stride(loops, reduced_offset(stages()[index]))));
    merge_inner_loops(index, LoopMark::Reduction);
  }

  void run_in_parallel(const Exprs& loops) {
    if (loops.empty()) return;
    Expr fused = loops[0];
    for (size_t i = 1; i < loops.size(); ++i) fused = s_.fuse(fused, loops[i]);
    s_.parallel(fused);
  }

  void schedule_elementwise() {
    merge_inner_loops(0, LoopMark::Independent);
    Exprs outer = vars_of(stages()[0].loops);
    if (outer.empty()) return;
    Loop inner = stages()[0].loops.back();
    outer.pop_back();
    Expr rows = 1;
    for (const Expr& var : outer) rows = rows * s_.loop(var).extent;
    if (estimate(rows) < 16 && may_exceed(inner.extent, kRun)) {
      const auto [runs, within] = s_.split(inner.var, kRun);
      outer.push_back(runs);
      inner = s_.loop(within);
    }
    if (picks_among_narrow_parts(stages()[0], inner)) {
      s_.unroll(inner.var);
    } else {
      s_.vectorize(inner.var);
    }
    // Loops that stay out of the parallel one cost no division to step.
    for (int64_t size = estimate(inner.extent); outer.size() > 1; outer.pop_back()) {
      size *= estimate(s_.loop(outer.back()).extent);
      if (size > kRun) break;
    }
    run_in_parallel(outer);
  }

  /// Each thread takes whole rows through all the stages, and each stage's vectors run along the row.
  void schedule_rows(size_t depth) {
    const Exprs shared = vars_of(std::span(stages()[0].loops).first(depth));
    for (size_t i = 0; i < stages().size(); ++i) {
      if (stages()[i].loops.size() > depth) s_.vectorize(Expr(stages()[i].loops.back().var));
    }
    run_in_parallel(shared);
  }

  /// The float operations in a reduction's step that are the same for every value of `column`.
  static int shared_operations(const Stage& stage, const Expr& column) {
    int count = 0;
    visit_exprs(stage.init ? stage.body : Stmt(),
                [&](const Expr& e) { count += is_float(e->dtype) && !e->args.empty() && !uses(e, column); });
    return count;
  }

  /// Vectors run across neighbouring results, whose accumulators stay in registers through the reduction.
  void schedule_columns(size_t depth) {
    Exprs shared = vars_of(std::span(stages()[0].loops).first(depth));
    const auto count = as_int(s_.loop(shared.back()).extent);
    // Wider strips share the work on addresses among more vectors, as long as the sums fit in registers.
    // If a step costs far more than its vectors, sharing it is worth keeping the sums in L1.
    int64_t width =
        std::ranges::any_of(stages(), [&](const Stage& stage) { return shared_operations(stage, shared.back()) > 40; })
            ? 512
            : int64_t{registers_ / 4} * lanes_;
    if (count && *count % lanes_ == 0) {
      while (*count % width != 0) width -= lanes_;
    }
    const auto [strips, within] = s_.split(shared.back(), std::clamp<int64_t>(count.value_or(width), 1, width));
    shared.back() = strips;
    for (size_t i = 0; i < stages().size(); ++i) {
      Exprs order = vars_of(loops_marked(stages()[i], LoopMark::Reduction));
      order.push_back(within);
      s_.reorder(order);
    }
    s_.vectorize(within);
    run_in_parallel(shared);
  }

  Schedule s_;
  int lanes_;
  int registers_;
};

}  // namespace

bool is_free(const Stage& stage) {
  return !has_effects(code_of(stage)) && loops_marked(stage, LoopMark::Serial).empty() && !has_loop(stage.body);
}

bool reads_along_rows(const Stage& stage) {
  if (stage.loops.empty() || stage.loops.back().mark != LoopMark::Reduction) return true;
  const Loop& inner = stage.loops.back();
  const Exprs offsets = offsets_in(stage.body, stage.loops);
  return may_exceed(inner.extent, 7) &&
         std::ranges::all_of(offsets, [&](const Expr& o) { return estimate_stride(o, inner) <= 1; });
}

size_t share_outer_loops(Schedule& schedule) {
  const std::vector<Stage> stages = schedule.kernel().stages;
  size_t depth = stages[0].loops.size();
  for (const Stage& stage : stages) depth = std::min(depth, loops_marked(stage, LoopMark::Independent).size());
  for (; depth > 0; --depth) {
    Schedule attempt = schedule;
    try {
      for (size_t i = 1; i < stages.size(); ++i) attempt.share_loops(i, stages[0].loops[depth - 1].var);
    } catch (const Error&) {
      continue;
    }
    schedule = std::move(attempt);
    break;
  }
  return depth;
}

Kernel default_schedule(const StagedKernel& staged, const Target& target) {
  if (std::ranges::all_of(staged.stages, is_free)) return DefaultScheduler(staged, target).run();
  // Calls run exactly as written, and serial loops in their order.
  Schedule schedule(staged);
  for (size_t i = 0; i < staged.stages.size(); ++i) {
    if (has_effects(code_of(staged.stages[i]))) continue;
    DefaultScheduler alone({staged.name, {}, {}, {staged.stages[i]}}, target);
    alone.follow_the_result();
    schedule.replace_stage(i, (is_free(staged.stages[i]) ? alone.run() : alone.run_around_serial_loops()).body);
  }
  return schedule.build();
}

}  // namespace treadle
