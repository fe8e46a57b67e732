// Turns scheduled stages into loops.

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"
#include "schedule/schedule.h"

namespace treadle {
namespace {

using Stages = std::span<const Stage>;

/// A wider range comes from a symbolic extent, and is no bound to allocate by.
constexpr int64_t kLargestWindow = 1 << 24;

/// How many leading loops all these stages share.
size_t shared_depth(Stages stages) {
  for (size_t depth = 0;; ++depth) {
    for (const Stage& stage : stages) {
      if (depth == stage.loops.size() || stage.loops[depth].mark != LoopMark::Independent ||
          !stage.loops[depth].var.is(stages[0].loops[depth].var)) {
        return depth;
      }
    }
  }
}

/// `loops[depth]` around `body`, under the guards that it decides. A guard becomes a shorter extent where it can.
Stmt guarded_loop(std::span<const Loop> loops, size_t depth, const Exprs& guards, Stmt body) {
  Loop loop = loops[depth];
  const Exprs inner = vars_of(loops.subspan(depth + 1));
  for (const Expr& guard : guards) {
    if (!uses(guard, loop.var) || uses_any(guard, inner)) continue;
    const auto step = linear_coefficient(guard[0] - guard[1], loop.var);
    if (loop.kind != LoopKind::Unrolled && step && is_int(*step, 1)) {
      loop.extent = min(loop.extent, Substitution(loop.var, 0)(guard[1] - guard[0]));
    } else {
      body = if_then(guard, body);
    }
  }
  if (loop.kind != LoopKind::Parallel) return for_loop(loop, body);
  return for_loop(loop, body, grain_for(Substitution(loop.var, 0)(work_in(body))));
}

Stmt guarded_nest(std::span<const Loop> loops, size_t from, const Exprs& guards, Stmt body) {
  for (size_t depth = loops.size(); depth-- > from;) body = guarded_loop(loops, depth, guards, body);
  return body;
}

/// A stage from its first loop that is not independent, with the accumulators set just before that loop.
Stmt reduction_nest(const Stage& stage, size_t depth) {
  Exprs guards = stage.guards;
  const Exprs reduced = vars_of(loops_marked(stage, LoopMark::Reduction));
  std::erase_if(guards, [&](const Expr& guard) { return uses_any(guard, reduced); });
  std::vector<Loop> kept = stage.loops;
  std::erase_if(kept, [](const Loop& loop) { return loop.mark == LoopMark::Reduction; });
  return block({guarded_nest(kept, depth, guards, block({stage.init})),
                guarded_nest(stage.loops, depth, stage.guards, stage.body)});
}

/// A temporary that lives inside the loops that `stages[first..last]` share.
struct Placement {
  Buffer buffer;
  size_t first = 0;
  size_t last = 0;
  size_t depth = 0;
};

std::vector<Access> accesses_to(const Buffer& buffer, const Stage& stage) {
  const Stmt all = block({stage.init, stage.body});
  std::vector<Access> accesses = reads_of(all);
  std::ranges::copy(writes_of(all), std::back_inserter(accesses));
  std::erase_if(accesses, [&](const Access& access) { return access.buffer != buffer; });
  return accesses;
}

/// The part of one axis of a temporary that an iteration of the shared loops touches.
struct Window {
  Expr start;
  Expr size;
};

Window window_of(const Placement& place, Stages users, size_t axis) {
  const Window whole = {0, place.buffer->shape[axis]};
  const Exprs outer = vars_of(std::span(users[0].loops).first(place.depth));
  Expr start;
  int64_t size = 1;
  for (const Stage& stage : users) {
    const Facts facts = Facts().inside(stage.loops);
    for (const Access& access : accesses_to(place.buffer, stage)) {
      const Polynomial index(access.indices[axis]);
      Polynomial fixed;
      for (const Term& term : index.terms()) {
        if (uses_any(product(term.atoms), outer)) fixed = fixed + Polynomial(term);
      }
      const Interval span = facts.range(index - fixed);
      const Expr own_start = fixed.expr();
      if (is_int(own_start, 0) || uses_any(own_start, vars_of(std::span(stage.loops).subspan(place.depth))) ||
          (start && !same(start, own_start)) || span.low < 0 || span.high >= kLargestWindow) {
        return whole;
      }
      start = own_start;
      size = std::max(size, span.high + 1);
    }
  }
  return {start, size};
}

/// Finds where a temporary lives, and cuts it down to what one iteration there touches.
std::optional<Placement> place_temporary(const Buffer& buffer, std::vector<Stage>& stages) {
  std::vector<size_t> users;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (!accesses_to(buffer, stages[i]).empty()) users.push_back(i);
  }
  if (users.empty()) return std::nullopt;
  const std::span<Stage> span = std::span(stages).subspan(users.front(), users.back() - users.front() + 1);
  Placement place{buffer, users.front(), users.back(), shared_depth(span)};

  Exprs starts;
  Exprs shape;
  for (size_t axis = 0; axis < buffer->shape.size(); ++axis) {
    const Window window = window_of(place, span, axis);
    starts.push_back(window.start);
    shape.push_back(window.size);
  }
  place.buffer = make_buffer(buffer->name, buffer->dtype, shape, storage_order(buffer));
  const auto redirect = [&](Access access) {
    if (access.buffer != buffer) return access;
    for (size_t axis = 0; axis < starts.size(); ++axis)
      access.indices[axis] = Polynomial(access.indices[axis] - starts[axis]).expr();
    return Access{place.buffer, access.indices};
  };
  for (Stage& stage : span) {
    stage.init = rewrite_accesses(stage.init, redirect);
    stage.body = rewrite_accesses(stage.body, redirect);
  }
  return place;
}

/// `stages[first, end)`, which share their first `depth` loops, from there inward.
Stmt build_level(Stages stages, size_t first, size_t end, size_t depth, const std::vector<Placement>& placements) {
  Stmts stmts;
  for (const Placement& place : placements) {
    if (place.depth == depth && place.first >= first && place.last < end) stmts.push_back(alloc(place.buffer));
  }
  for (size_t i = first, next = 0; i < end; i = next) {
    const Stage& stage = stages[i];
    next = i + 1;
    if (shared_depth(stages.subspan(i, 1)) == depth) {
      stmts.push_back(reduction_nest(stage, depth));
      continue;
    }
    while (next < end && shared_depth(stages.subspan(i, next - i + 1)) > depth) ++next;
    stmts.push_back(
        guarded_loop(stage.loops, depth, stage.guards, build_level(stages, i, next, depth + 1, placements)));
  }
  return block(stmts);
}

}  // namespace

Kernel Schedule::build() const {
  std::vector<Stage> stages = kernel_.stages;
  std::vector<Placement> placements;
  for (const Buffer& temporary : kernel_.temporaries) {
    if (auto place = place_temporary(temporary, stages)) placements.push_back(std::move(*place));
  }
  const Stmt body = simplify(build_level(stages, 0, stages.size(), 0, placements));
  return make_kernel(kernel_.name, kernel_.buffers, body, kernel_.attributes);
}

}  // namespace treadle
