#include "schedule/schedule.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

std::optional<size_t> position_in(const Stage& stage, const Expr& var) {
  for (size_t i = 0; i < stage.loops.size(); ++i) {
    if (stage.loops[i].var.is(var)) return i;
  }
  return std::nullopt;
}

/// Replaces `count` loops from `position` on by others, whose variables give the old ones through `old_values`.
void replace_loops(Stage& stage, size_t position, size_t count, const std::vector<Loop>& loops,
                   const Substitution& old_values) {
  stage = old_values(stage);
  const auto first = stage.loops.begin() + static_cast<ptrdiff_t>(position);
  stage.loops.insert(stage.loops.erase(first, first + static_cast<ptrdiff_t>(count)), loops.begin(), loops.end());
}

void require_plain(std::string_view step, const Loop& loop) {
  if (loop.kind != LoopKind::Plain)
    fail("{}: loop {} is already parallel, vectorized or unrolled", step, quote(loop.var->text));
}

/// Whether an iteration of `loops` reads only what the same iteration wrote.
bool stays_in_iteration(const Access& write, const Access& read, std::span<const Loop> loops) {
  return std::ranges::all_of(loops, [&](const Loop& loop) {
    for (size_t axis = 0; axis < write.indices.size(); ++axis) {
      if (write.indices[axis].is(loop.var) && read.indices[axis].is(loop.var)) return true;
    }
    return is_int(loop.extent, 1);
  });
}

}  // namespace

const Loop& Schedule::loop(const Expr& var) const {
  std::vector<std::string> names;
  for (const Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, var)) return stage.loops[*position];
    for (const Loop& other : stage.loops) names.push_back(other.var->text);
  }
  fail("kernel {} has no loop {}; its loops are {}", quote(kernel_.name), quote(var->text), join(names));
}

std::pair<Expr, Expr> Schedule::split(const Expr& loop, int64_t factor) {
  const Loop old = this->loop(loop);
  const std::string step = fmt::format("split({}, {})", loop->text, factor);
  require_plain(step, old);
  if (factor < 1) fail("{}: the factor must be positive", step);
  const Facts facts;
  const Loop outer{variable(loop->text + ".outer"), facts.simplify(ceil_div(old.extent, factor)), old.mark};
  const Loop inner{variable(loop->text + ".inner"), factor, old.mark};
  const Expr value = outer.var * factor + inner.var;
  for (Stage& stage : kernel_.stages) {
    const auto position = position_in(stage, old.var);
    if (!position) continue;
    replace_loops(stage, *position, 1, {outer, inner}, {old.var, value});
    if (!facts.proves(eq(old.extent % factor, 0))) stage.guards.push_back(value < old.extent);
  }
  return {outer.var, inner.var};
}

Expr Schedule::fuse(const Expr& outer, const Expr& inner) {
  const Loop a = loop(outer);
  const Loop b = loop(inner);
  const std::string step = fmt::format("fuse({}, {})", outer->text, inner->text);
  require_plain(step, a);
  require_plain(step, b);
  if (a.mark != b.mark) fail("{}: only one of the loops is a reduction or serial", step);
  if (uses(b.extent, outer)) fail("{}: the extent of {} depends on {}", step, quote(inner->text), quote(outer->text));
  for (const Stage& stage : kernel_.stages) {
    const auto first = position_in(stage, outer);
    if (position_in(stage, inner) == (first ? std::optional(*first + 1) : std::nullopt)) continue;
    fail("{}: in stage {}, {} is not directly inside {}", step, quote(stage.name), quote(inner->text),
         quote(outer->text));
  }
  const Loop fused{variable(outer->text + "." + inner->text), a.extent * b.extent, a.mark};
  const Substitution old_values({a.var, b.var}, {fused.var / b.extent, fused.var % b.extent});
  for (Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, a.var)) replace_loops(stage, *position, 2, {fused}, old_values);
  }
  return fused.var;
}

void Schedule::reorder(const Exprs& loops) {
  const std::string step = "reorder" + str(loops);
  for (const Expr& var : loops) loop(var);
  std::vector<Stage> stages = kernel_.stages;
  bool found = false;
  for (Stage& stage : stages) {
    std::vector<size_t> places;
    for (const Expr& var : loops) {
      if (const auto position = position_in(stage, var)) places.push_back(*position);
    }
    if (places.size() != loops.size()) continue;
    found = true;
    const std::vector<Loop> before = stage.loops;
    std::vector<size_t> sorted = places;
    std::ranges::sort(sorted);
    if (std::ranges::adjacent_find(sorted) != sorted.end()) fail("{}: a loop is named twice", step);
    for (size_t i = 0; i < places.size(); ++i) stage.loops[sorted[i]] = before[places[i]];

    for (size_t i = 0; i < before.size(); ++i) {
      for (size_t j = i + 1; j < before.size(); ++j) {
        if (position_in(stage, before[i].var) < position_in(stage, before[j].var)) continue;
        const std::string outer = quote(before[i].var->text);
        const std::string inner = quote(before[j].var->text);
        if (uses(before[j].extent, before[i].var)) fail("{}: the extent of {} depends on {}", step, inner, outer);
        if (before[i].mark == LoopMark::Serial && before[j].mark != LoopMark::Independent) {
          fail("{}: loop {} is serial, so {} cannot move outside it", step, outer, inner);
        }
        if (before[j].kind == LoopKind::Vectorized)
          fail("{}: loop {} is vectorized, so it must stay innermost", step, inner);
      }
    }
  }
  if (!found) fail("{}: the loops belong to different stages", step);
  kernel_.stages = std::move(stages);
}

void Schedule::set_kind(const Expr& loop, LoopKind kind) {
  for (Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, loop)) stage.loops[*position].kind = kind;
  }
}

void Schedule::parallel(const Expr& loop) {
  const LoopMark mark = this->loop(loop).mark;
  if (mark != LoopMark::Independent) {
    fail("parallel({}): loop {} is {}", loop->text, quote(loop->text),
         mark == LoopMark::Serial ? "serial" : "a reduction");
  }
  set_kind(loop, LoopKind::Parallel);
}

void Schedule::vectorize(const Expr& loop) {
  if (this->loop(loop).mark == LoopMark::Serial)
    fail("vectorize({}): loop {} is serial", loop->text, quote(loop->text));
  for (const Stage& stage : kernel_.stages) {
    if (!position_in(stage, loop) || stage.loops.back().var.is(loop)) continue;
    fail("vectorize({}): loop {} is inside it; use reorder first", loop->text, quote(stage.loops.back().var->text));
  }
  set_kind(loop, LoopKind::Vectorized);
}

void Schedule::unroll(const Expr& loop) {
  const Expr& extent = this->loop(loop).extent;
  if (!as_int(extent)) fail("unroll({}): its extent {} is not a constant; use split first", loop->text, str(extent));
  set_kind(loop, LoopKind::Unrolled);
}

void Schedule::reverse_compute_at(size_t stage, const Expr& loop) {
  this->loop(loop);
  Stage moved = kernel_.stages.at(stage);
  const std::string step = fmt::format("reverse_compute_at({}, {})", moved.name, loop->text);
  const auto position = stage == 0 ? std::nullopt : position_in(kernel_.stages[stage - 1], loop);
  if (!position) fail("{}: the loop must belong to the stage directly before", step);
  const Stage& host = kernel_.stages[stage - 1];
  const std::vector<Loop> shared(host.loops.begin(), host.loops.begin() + static_cast<ptrdiff_t>(*position) + 1);
  if (moved.loops.size() < shared.size() || !host.guards.empty() || !moved.guards.empty()) {
    fail("{}: the stage's first loops do not match {}", step, str(vars_of(shared)));
  }
  for (size_t i = 0; i < shared.size(); ++i) {
    const Loop own = moved.loops[i];
    if (own.mark != LoopMark::Independent || shared[i].mark != LoopMark::Independent ||
        !Facts().proves_equal(own.extent, shared[i].extent)) {
      fail("{}: loops {} and {} must be independent and of one extent", step, quote(own.var->text),
           quote(shared[i].var->text));
    }
    replace_loops(moved, i, 1, {shared[i]}, {own.var, shared[i].var});
  }
  for (size_t earlier = 0; earlier < stage; ++earlier) {
    const Stage& producer = kernel_.stages[earlier];
    if (!position_in(producer, shared[0].var)) continue;
    for (const Access& write : writes_of(producer.body)) {
      for (const Access& read : reads_of(block({moved.init, moved.body}))) {
        if (read.buffer != write.buffer || stays_in_iteration(write, read, shared)) continue;
        fail("{}: it reads elements of {} that other iterations write", step, quote(read.buffer->name));
      }
    }
  }
  kernel_.stages[stage] = std::move(moved);
}

}  // namespace treadle
