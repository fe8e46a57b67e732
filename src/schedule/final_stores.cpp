#include "schedule/final_stores.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/sharing.h"
#include "ir/visit.h"
#include "schedule/schedule.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The elements that a loop nest visits.
struct Walk {
  std::vector<Loop> loops;
  Exprs guards;
  Exprs indices;

  void substitute(const Expr& var, const Expr& value) {
    std::erase_if(loops, [&](const Loop& loop) { return loop.var.is(var); });
    const Facts facts = Facts().inside(loops);
    guards = facts.simplify(Substitution(var, value)(guards));
    indices = facts.simplify(Substitution(var, value)(indices));
  }
};

/// Splits one loop that is a fusion of two, whose variable the indices divide. False if there is none.
bool undo_fuse(Walk& walk) {
  Expr division;
  for (const Expr& index : walk.indices) {
    visit(index, [&](const Expr& e) {
      if ((e->op == Op::Div || e->op == Op::Mod) && e[0]->op == Op::Var && !uses_any(e[1], vars_of(walk.loops)))
        division = e;
    });
  }
  if (!division) return false;
  const auto fused = std::ranges::find_if(walk.loops, [&](const Loop& loop) { return loop.var.is(division[0]); });
  if (fused == walk.loops.end()) return false;
  const Loop outer{variable("outer"), Facts().simplify(fused->extent / division[1])};
  const Loop inner{variable("inner"), division[1]};
  if (!Facts().proves_equal(outer.extent * inner.extent, fused->extent)) return false;
  walk.loops.insert(walk.loops.end(), {outer, inner});
  walk.substitute(division[0], outer.var * inner.extent + inner.var);
  return true;
}

/// Whether `index` is a mixed-radix number that counts from 0 to at least `size`. Its digits are taken out of `loops`.
bool counts_through(const Expr& index, const Expr& size, std::vector<Loop>& loops) {
  std::vector<Term> digits = Polynomial(index).terms();
  std::ranges::sort(digits, {}, &Term::coefficient);
  Expr covered = 1;
  for (const Term& digit : digits) {
    const auto loop = std::ranges::find_if(
        loops, [&](const Loop& each) { return digit.atoms.size() == 1 && each.var.is(digit.atoms[0]); });
    if (loop == loops.end() || !is_int(covered, digit.coefficient)) return false;
    covered = Facts().simplify(covered * loop->extent);
    loops.erase(loop);
  }
  return Facts().proves(covered >= size);
}

/// False means only that no proof was found.
bool visits_each_once(Walk walk, const Exprs& shape) {
  if (!is_box(walk.loops)) return false;
  while (undo_fuse(walk)) continue;
  for (const Loop& loop : std::vector(walk.loops)) {
    if (is_int(loop.extent, 1)) walk.substitute(loop.var, 0);
  }
  Facts in_bounds = Facts().inside(walk.loops);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!counts_through(walk.indices[axis], shape[axis], walk.loops)) return false;
    in_bounds.assume(walk.indices[axis] < shape[axis]);
  }
  return walk.loops.empty() &&
         std::ranges::all_of(walk.guards, [&](const Expr& guard) { return in_bounds.proves(guard); });
}

/// What `writer` has finished when its reductions end: its first `depth` loops, and new ones for the other axes.
Walk finished_by(const Stage& writer, size_t depth, const Exprs& indices) {
  Walk walk{{writer.loops.begin(), writer.loops.begin() + static_cast<ptrdiff_t>(depth)}, writer.guards, indices};
  Substitution renamed;
  for (const Loop& loop : std::span(writer.loops).subspan(depth)) {
    if (loop.mark == LoopMark::Reduction) continue;
    walk.loops.push_back({variable(loop.var->text + ".final"), renamed(loop.extent), loop.mark, loop.kind});
    renamed.set(loop.var, walk.loops.back().var);
  }
  const Exprs reduced = vars_of(loops_marked(writer, LoopMark::Reduction));
  std::erase_if(walk.guards, [&](const Expr& guard) { return uses_any(guard, reduced); });
  return {walk.loops, renamed(walk.guards), renamed(walk.indices)};
}

}  // namespace

std::string FinalStores::place() const { return fmt::format("final_stores({})", quote(tensor)); }

Stage final_stage(const FinalStores& stores, const Buffer& from, const Buffer& to) {
  const std::vector<Loop> axes = make_loops("i", to->shape);
  const Exprs at = vars_of(axes);
  const Expr computed = load(from, at);
  const Expr changed = stores.change(computed, at);
  visit(changed, [&](const Expr& e) {
    if ((e->buffer && !same(e, computed)) || (e->op == Op::Var && !uses_any(e, at)))
      fail("the new value may depend only on the old one, its index and calls, but it uses {}",
           quote(e->buffer ? e->buffer->name : e->text));
  });
  return {stores.tensor + ".final", axes, {}, name_shared_parts(store(to, at, changed))};
}

void add_final_stage(Schedule& schedule, const Buffer& buffer, const FinalStores& stores) {
  const std::vector<Stage>& stages = schedule.kernel().stages;
  std::vector<Access> writes;
  size_t last = 0;
  for (size_t i = 0; i < stages.size(); ++i) {
    for (const Access& write : writes_of(stages[i].body)) {
      if (write.buffer != buffer) continue;
      writes.push_back(write);
      last = i;
    }
  }
  if (writes.empty()) fail("the schedule inlines the tensor, so nothing stores it; leave out that step");

  const Stage& writer = stages[last];
  Stage stage = final_stage(stores, buffer, buffer);
  if (const size_t depth = last + 1 < stages.size() ? shared_loops(writer, stages[last + 1]) : 0; depth > 0) {
    const Walk walk = finished_by(writer, depth, writes[0].indices);
    const auto is_independent = [](const Loop& loop) { return loop.mark == LoopMark::Independent; };
    const auto reduces_across_threads = [](const Loop& loop) {
      return loop.mark == LoopMark::Reduction && is_bound(loop.kind);
    };
    if (writes.size() > 1 || !std::ranges::all_of(walk.loops, is_independent) ||
        std::ranges::any_of(writer.loops, reduces_across_threads))
      fail("stage {} has not finished its elements within loop {}; compute the next stage outside that loop",
           quote(writer.name), quote(writer.loops[depth - 1].var->text));
    // A stage's own loops visit each element once. Those of `compute_at` visit whatever its readers need.
    if (writer.loops[0].is_borrowed && !visits_each_once(walk, buffer->shape))
      fail(
          "inside loop {}, the schedule may compute an element twice, or never; leave out compute_at, or use "
          "reverse_compute_at on its reader",
          quote(writer.loops[depth - 1].var->text));
    stage = {stage.name, walk.loops, {}, Substitution(vars_of(stage.loops), walk.indices)(stage.body), walk.guards};
  }
  schedule.insert_stage(last + 1, std::move(stage));
}

}  // namespace treadle
