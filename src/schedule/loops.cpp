// The rewrites of single loops.

#include <algorithm>

#include "arith/facts.h"
#include "ir/printer.h"
#include "ir/syntax.h"
#include "ir/visit.h"
#include "schedule/schedule.h"
#include "support/bytes.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// Replaces `count` loops from `position` on by others, whose variables give the old ones through `old_values`.
void replace_loops(Stage& stage, size_t position, size_t count, std::vector<Loop> loops,
                   const Substitution& old_values) {
  for (Loop& loop : loops) {
    loop.mark = stage.loops[position].mark;
    loop.is_borrowed = stage.loops[position].is_borrowed;
  }
  if (stage.init_before && uses_any(stage.init_before, vars_of(std::span(stage.loops).subspan(position, count))))
    stage.init_before = loops[0].var;
  stage = old_values(stage);
  const auto first = stage.loops.begin() + static_cast<ptrdiff_t>(position);
  stage.loops.insert(stage.loops.erase(first, first + static_cast<ptrdiff_t>(count)), loops.begin(), loops.end());
}

std::string_view describe(LoopMark mark) { return mark == LoopMark::Serial ? "serial" : "a reduction"; }

void require_legal_order(const std::string& step, const Stage& before, const Stage& after) {
  for (size_t i = 0; i < before.loops.size(); ++i) {
    for (size_t j = i + 1; j < before.loops.size(); ++j) {
      const Loop& outer = before.loops[i];
      const Loop& inner = before.loops[j];
      if (position_in(after, outer.var) < position_in(after, inner.var)) continue;
      if (uses(inner.extent, outer.var))
        fail("{}: the extent of {} depends on {}", step, quote(inner.var->text), quote(outer.var->text));
      if (outer.mark == LoopMark::Serial)
        fail("{}: loop {} is serial, so {} cannot move outside it", step, quote(outer.var->text),
             quote(inner.var->text));
    }
  }
}

/// A stage that is computed at a loop covers what the loops inside that one read, so those have to stay inside.
void require_same_attachments(const std::string& step, const std::vector<Stage>& before,
                              const std::vector<Stage>& after) {
  for (size_t i = 0; i < before.size(); ++i) {
    const auto borrowed = static_cast<size_t>(std::ranges::count(before[i].loops, true, &Loop::is_borrowed));
    bool holds = std::ranges::is_partitioned(after[i].loops, &Loop::is_borrowed);
    for (size_t j = 0; j < before.size(); ++j)
      holds &= shared_loops(after[i], after[j]) >= std::min(borrowed, shared_loops(before[i], before[j]));
    if (!holds)
      fail("{}: stage {} is computed at one of these loops; reorder before compute_at", step, quote(before[i].name));
  }
}

}  // namespace

std::optional<size_t> position_in(const Stage& stage, const Expr& var) {
  for (size_t i = 0; i < stage.loops.size(); ++i) {
    if (stage.loops[i].var.is(var)) return i;
  }
  return std::nullopt;
}

size_t shared_loops(const Stage& a, const Stage& b) {
  return std::ranges::mismatch(a.loops, b.loops, &Expr::is, &Loop::var, &Loop::var).in1 - a.loops.begin();
}

size_t Schedule::owner_of(const Expr& var) const {
  std::vector<std::string> names;
  for (size_t i = 0; i < kernel_.stages.size(); ++i) {
    for (const Loop& loop : kernel_.stages[i].loops) {
      if (loop.is_borrowed) continue;
      if (loop.var.is(var)) return i;
      names.push_back(loop.var->text);
    }
  }
  fail("kernel {} has no loop {}; its loops are {}", quote(kernel_.name), quote(var->text), join(names));
}

const Loop& Schedule::loop(const Expr& var) const {
  const Stage& owner = kernel_.stages[owner_of(var)];
  return owner.loops[*position_in(owner, var)];
}

size_t Schedule::stage_named(const std::string& name) const {
  const auto found = std::ranges::find(kernel_.stages, name, &Stage::name);
  if (found != kernel_.stages.end()) return found - kernel_.stages.begin();
  fail("kernel {} has no stage {}; its stages are {}", quote(kernel_.name), quote(name),
       join(kernel_.stages, [](const Stage& s) { return quote(s.name); }));
}

Loop Schedule::free_loop(const std::string& step, const Expr& var, bool must_be_plain) const {
  const Loop& found = loop(var);
  for (const auto& [name, use] : tensorized_) {
    const Stage& stage = kernel_.stages[stage_named(name)];
    if (position_in(stage, var) >= position_in(stage, use.loop))
      fail("{}: loop {} is tensorized", step, quote(var->text));
  }
  if (must_be_plain && (found.kind != LoopKind::Plain || found.peel_first + found.peel_last > 0)) {
    fail("{}: loop {} is already parallel, vectorized, unrolled, bound or peeled", step, quote(var->text));
  }
  return found;
}

void Schedule::touch(const Expr& var) {
  is_changed_ = true;
  for (const Stage& stage : kernel_.stages) {
    if (position_in(stage, var)) touched_.insert(stage.name);
  }
}

std::pair<Expr, Expr> Schedule::split(const Expr& loop, int64_t factor) {
  const std::string step = fmt::format("split({}, {})", loop->text, factor);
  const Loop old = free_loop(step, loop, true);
  if (factor < 1 || factor >= (1 << 30)) fail("{}: the factor must be positive, and below 2^30", step);
  touch(old.var);
  const Facts facts;
  const Loop outer{variable(loop->text + ".outer"), facts.simplify(ceil_div(old.extent, factor))};
  const Loop inner{variable(loop->text + ".inner"), factor};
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
  const std::string step = fmt::format("fuse({}, {})", outer->text, inner->text);
  const Loop a = free_loop(step, outer, true);
  const Loop b = free_loop(step, inner, true);
  if (a.mark != b.mark) fail("{}: only one of the loops is a reduction or serial", step);
  if (uses(b.extent, outer)) fail("{}: the extent of {} depends on {}", step, quote(inner->text), quote(outer->text));
  for (const Stage& stage : kernel_.stages) {
    const auto first = position_in(stage, outer);
    if (position_in(stage, inner) != (first ? std::optional(*first + 1) : std::nullopt)) {
      fail("{}: in stage {}, {} is not directly inside {}", step, quote(stage.name), quote(inner->text),
           quote(outer->text));
    }
    if (first && stage.loops[*first].is_borrowed != stage.loops[*first + 1].is_borrowed)
      fail("{}: stage {} is computed between them", step, quote(stage.name));
  }
  touch(a.var);
  const Loop fused{variable(outer->text + "." + inner->text), a.extent * b.extent};
  const Substitution old_values({a.var, b.var}, {fused.var / b.extent, fused.var % b.extent});
  for (Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, a.var)) replace_loops(stage, *position, 2, {fused}, old_values);
  }
  return fused.var;
}

void Schedule::reorder(const Exprs& loops) {
  const std::string step = "reorder" + str(loops);
  for (const Expr& var : loops) free_loop(step, var, false);
  std::vector<Stage> stages = kernel_.stages;
  bool found = false;
  for (Stage& stage : stages) {
    std::vector<size_t> places;
    for (const Expr& var : loops) {
      if (const auto position = position_in(stage, var)) places.push_back(*position);
    }
    if (places.size() != loops.size()) continue;
    found = true;
    const Stage before = stage;
    std::vector<size_t> sorted = places;
    std::ranges::sort(sorted);
    if (std::ranges::adjacent_find(sorted) != sorted.end()) fail("{}: a loop is named twice", step);
    for (size_t i = 0; i < places.size(); ++i) stage.loops[sorted[i]] = before.loops[places[i]];
    require_legal_order(step, before, stage);
  }
  if (!found) fail("{}: the loops belong to different stages", step);
  require_same_attachments(step, kernel_.stages, stages);
  kernel_.stages = std::move(stages);
  for (const Expr& var : loops) touch(var);
}

void Schedule::set_kind(const std::string& step, const Expr& loop, LoopKind kind) {
  if (const LoopKind old = free_loop(step, loop, false).kind; old != LoopKind::Plain && old != kind)
    free_loop(step, loop, true);
  touch(loop);
  for (Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, loop)) stage.loops[*position].kind = kind;
  }
}

void Schedule::parallel(const Expr& loop) {
  const std::string step = fmt::format("parallel({})", loop->text);
  const LoopMark mark = this->loop(loop).mark;
  if (mark != LoopMark::Independent)
    fail("{}: loop {} is {}{}", step, quote(loop->text), describe(mark),
         mark == LoopMark::Serial ? "" : "; use rfactor first");
  set_kind(step, loop, LoopKind::Parallel);
}

void Schedule::vectorize(const Expr& loop) {
  const std::string step = fmt::format("vectorize({})", loop->text);
  if (this->loop(loop).mark == LoopMark::Serial) fail("{}: loop {} is serial", step, quote(loop->text));
  for (const Stage& stage : kernel_.stages) {
    if (position_in(stage, loop) && has_effects(stage.body))
      fail("{}: stage {} calls a function, which has no vector form", step, quote(stage.name));
  }
  set_kind(step, loop, LoopKind::Vectorized);
}

void Schedule::unroll(const Expr& loop) {
  const std::string step = fmt::format("unroll({})", loop->text);
  const Expr& extent = this->loop(loop).extent;
  if (!as_int(extent)) fail("{}: its extent {} is not a constant; use split first", step, str(extent));
  constexpr int64_t kMostCopies = 4096;
  for (const Stage& stage : kernel_.stages) {
    Expr copies = extent;
    for (const Loop& other : stage.loops)
      copies = other.kind == LoopKind::Unrolled && !other.var.is(loop) ? copies * other.extent : copies;
    if (position_in(stage, loop) && as_int(copies) > kMostCopies)
      fail("{}: that makes more than {} copies of the body; use split first", step, kMostCopies);
  }
  set_kind(step, loop, LoopKind::Unrolled);
}

void Schedule::bind(const Expr& loop, LoopKind axis, bool is_atomic) {
  const std::string step = fmt::format("bind({}, {})", loop->text, syntax::kLoopKinds[static_cast<int>(axis)]);
  const LoopMark mark = this->loop(loop).mark;
  if (mark == LoopMark::Serial) fail("{}: loop {} is serial", step, quote(loop->text));
  if (mark == LoopMark::Reduction && !is_atomic)
    fail("{}: loop {} is a reduction; use rfactor first, or atomic=True", step, quote(loop->text));
  if (mark == LoopMark::Reduction) at_place(step, [&] { atomic_form(kernel_.stages[owner_of(loop)]); });
  for (const Stage& stage : kernel_.stages) {
    const auto position = position_in(stage, loop);
    if (!position) continue;
    if (has_effects(stage.body)) fail("{}: stage {} calls a function, which a GPU cannot", step, quote(stage.name));
    for (const Loop& other : stage.loops) {
      if (other.kind == axis && !other.var.is(loop))
        fail("{}: stage {} has loop {} bound to that already", step, quote(stage.name), quote(other.var->text));
    }
  }
  set_kind(step, loop, axis);
}

void Schedule::peel(const Expr& loop, int64_t first, int64_t last) {
  const std::string step = fmt::format("peel({}, {}, {})", loop->text, first, last);
  free_loop(step, loop, false);
  if (std::min(first, last) < 0 || std::max(first, last) > kMaxSize)
    fail("{}: that is not a number of iterations", step);
  touch(loop);
  for (Stage& stage : kernel_.stages) {
    if (const auto position = position_in(stage, loop))
      std::tie(stage.loops[*position].peel_first, stage.loops[*position].peel_last) = std::pair(first, last);
  }
}

void Schedule::decompose_reduction(size_t stage, const Expr& loop) {
  Stage& target = kernel_.stages.at(stage);
  const std::string step = fmt::format("decompose_reduction({}, {})", target.name, loop->text);
  free_loop(step, loop, false);
  const auto position = position_in(target, loop);
  if (!target.init) fail("{}: the stage is not a reduction", step);
  if (!position || target.loops[*position].is_borrowed) fail("{}: the loop is not one of the stage's own", step);
  for (size_t i = 0; i < *position; ++i) {
    if (target.loops[i].mark == LoopMark::Reduction)
      fail("{}: the accumulators cannot be set inside the reduction loop {}", step, quote(target.loops[i].var->text));
  }
  touch(loop);
  target.init_before = loop;
}

void Schedule::tensorize(const Expr& loop, std::shared_ptr<const Intrinsic> intrinsic) {
  const std::string step = fmt::format("tensorize({}, {})", loop->text, intrinsic->name);
  const Stage& stage = kernel_.stages[owner_of(loop)];
  if (tensorized_.contains(stage.name)) fail("{}: stage {} is already tensorized", step, quote(stage.name));
  for (const Stage& other : kernel_.stages) {
    if (&other != &stage && position_in(other, loop))
      fail("{}: stage {} runs inside that loop too", step, quote(other.name));
  }
  at_place(step, [&] { match_intrinsic(*intrinsic, stage, *position_in(stage, loop), false); });
  touch(loop);
  tensorized_[stage.name] = {loop, std::move(intrinsic)};
}

}  // namespace treadle
