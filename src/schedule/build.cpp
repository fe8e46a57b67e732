// Turns scheduled stages into loops. First each reduction's init becomes a stage of its own; then neighbours that begin
// with the same loops are merged, like the words of a trie.

#include <algorithm>

#include "arith/bounds_checks.h"
#include "arith/estimate.h"
#include "ir/visit.h"
#include "schedule/partition.h"
#include "schedule/schedule.h"
#include "schedule/tail.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

std::string init_name(const std::string& stage) { return stage + "\n"; }

/// The stage that sets the accumulators, before the stage's loop number `depth`.
Stage init_of(const Stage& stage, size_t depth) {
  Stage init{init_name(stage.name),
             {stage.loops.begin(), stage.loops.begin() + static_cast<ptrdiff_t>(depth)},
             {},
             stage.init,
             stage.guards};
  const Exprs reduced = vars_of(loops_marked(stage, LoopMark::Reduction));
  std::erase_if(init.guards, [&](const Expr& guard) { return uses_any(guard, reduced); });
  Substitution renamed;
  for (const Loop& loop : std::span(stage.loops).subspan(depth)) {
    if (loop.mark == LoopMark::Reduction) continue;
    init.loops.push_back({variable(loop.var->text + ".init"), loop.extent, loop.mark, loop.kind});
    renamed.set(loop.var, init.loops.back().var);
  }
  return renamed(init);
}

/// Where a stage whose reduction is bound must have set its accumulators: before the launch, or before its threads.
std::optional<size_t> atomic_depth(const Stage& stage) {
  const auto reduces_across = [&](bool (*test)(LoopKind)) {
    return std::ranges::any_of(loops_marked(stage, LoopMark::Reduction), test, &Loop::kind);
  };
  if (!reduces_across(is_bound)) return std::nullopt;
  const auto first =
      std::ranges::find_if(stage.loops, reduces_across(binds_blocks) ? is_bound : binds_threads, &Loop::kind);
  return std::max(first - stage.loops.begin(), std::ranges::count(stage.loops, true, &Loop::is_borrowed));
}

/// A temporary that lives inside the loops that `stages[first..last]` share.
struct Placement {
  Buffer buffer;
  size_t first = 0;
  size_t last = 0;
  size_t depth = 0;
};

std::vector<Access> accesses_to(const Buffer& buffer, const Stage& stage) {
  const Stmt all = code_of(stage);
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

std::optional<Window> window_of(const Placement& place, std::span<const Stage> users, size_t axis) {
  const Exprs outer = vars_of(std::span(users[0].loops).first(place.depth));
  Expr start;
  Interval span{Interval::kTop, Interval::kBottom};
  for (const Stage& stage : users) {
    const Facts facts = Facts().inside(stage.loops);
    for (const Access& access : accesses_to(place.buffer, stage)) {
      const Polynomial index = without_checks(facts.simplify(access.indices[axis]));
      Polynomial fixed;
      for (const Term& term : index.terms()) {
        if (uses_any(product(term.atoms), outer)) fixed = fixed + Polynomial(term);
      }
      const Expr own_start = fixed.expr();
      if (uses_any(own_start, vars_of(std::span(stage.loops).subspan(place.depth))) ||
          (start && !same(start, own_start)))
        return std::nullopt;
      start = own_start;
      span = span.unite(facts.range(index - fixed));
    }
  }
  if (is_int(start, 0) || span.low <= -kLargestWindow || span.high >= kLargestWindow) return std::nullopt;
  return Window{start + span.low, std::max<int64_t>(span.high - span.low + 1, 0)};
}

/// Finds where a temporary lives, and cuts it down to what one iteration there touches.
std::optional<Placement> place_temporary(const Buffer& buffer, std::vector<Stage>& stages) {
  std::vector<size_t> users;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (!accesses_to(buffer, stages[i]).empty()) users.push_back(i);
  }
  if (users.empty()) return std::nullopt;
  const std::span<Stage> span = std::span(stages).subspan(users.front(), users.back() - users.front() + 1);
  Placement place{buffer, users.front(), users.back(), span[0].loops.size()};
  for (const Stage& stage : span) place.depth = std::min(place.depth, shared_loops(stage, span[0]));
  // What a call does with an address is not known.
  bool is_passed = false;
  for (const Stage& stage : span) {
    if (has_effects(stage.body))
      visit_exprs(stage.body, [&](const Expr& e) { is_passed |= e->op == Op::Address && e->buffer == buffer; });
  }
  if (place.depth == 0 || is_passed) return place;

  Exprs starts;
  Exprs shape;
  for (size_t axis = 0; axis < buffer->shape.size(); ++axis) {
    const Window window = window_of(place, span, axis).value_or(Window{0, buffer->shape[axis]});
    starts.push_back(window.start);
    shape.push_back(window.size);
  }
  place.buffer = make_buffer(buffer->name, buffer->dtype, shape, storage_order(buffer));
  for (Stage& stage : span) {
    stage.body = rewrite_accesses(stage.body, [&](Access access) {
      if (access.buffer != buffer) return access;
      for (size_t axis = 0; axis < starts.size(); ++axis)
        access.indices[axis] = Polynomial(access.indices[axis] - starts[axis]).expr();
      return Access{place.buffer, access.indices};
    });
  }
  return place;
}

/// Takes from the stages the guards that they all have and that their loop number `depth` decides.
Exprs take_guards(std::span<Stage> stages, size_t depth) {
  Exprs taken;
  const Exprs inner = vars_of(std::span(stages[0].loops).subspan(depth + 1));
  for (const Expr& guard : Exprs(stages[0].guards)) {
    const auto is_this = [&](const Expr& other) { return same(guard, other); };
    if (uses_any(guard, inner) ||
        !std::ranges::all_of(stages, [&](const Stage& stage) { return std::ranges::any_of(stage.guards, is_this); }))
      continue;
    taken.push_back(guard);
    for (Stage& stage : stages) std::erase_if(stage.guards, is_this);
  }
  return taken;
}

/// A guard becomes a shorter extent where it can.
Stmt guarded_loop(Loop loop, const Exprs& guards, Stmt body) {
  for (auto guard = guards.rbegin(); guard != guards.rend(); ++guard) {
    const auto step = (*guard)->op == Op::Lt ? linear_coefficient((*guard)[0] - (*guard)[1], loop.var) : std::nullopt;
    // An earlier guard may be what makes a load in this one safe.
    const bool may_move = !(*guard)->has_load || guards.size() == 1;
    // A constant extent is what lets a thread keep its part of a buffer in registers.
    if (loop.kind != LoopKind::Unrolled && !is_bound(loop.kind) && step && is_int(*step, 1) && may_move) {
      loop.extent = min(loop.extent, Substitution(loop.var, 0)((*guard)[1] - (*guard)[0]));
    } else {
      body = if_then(*guard, body);
    }
  }
  const Expr grain = loop.kind != LoopKind::Parallel ? Expr()
                     : has_effects(body)             ? 1
                                                     : grain_for(Substitution(loop.var, 0)(work_in(body)));
  Stmt result = for_loop(loop, body, grain);
  return loop.peel_first + loop.peel_last > 0 && !is_empty(result) ? peel_loop(result, loop.peel_first, loop.peel_last)
                                                                   : result;
}

/// `stages[first, end)`, which share their first `depth` loops, from there inward.
Stmt build_level(std::vector<Stage>& stages, size_t first, size_t end, size_t depth,
                 const std::vector<Placement>& placements) {
  Stmts stmts;
  for (const Placement& place : placements) {
    if (place.depth == depth && place.first >= first && place.last < end) stmts.push_back(alloc(place.buffer));
  }
  for (size_t i = first, next = 0; i < end; i = next) {
    const Stage& stage = stages[i];
    next = i + 1;
    if (stage.loops.size() == depth) {
      stmts.push_back(stage.body);
      for (size_t g = stage.guards.size(); g-- > 0;) stmts.back() = if_then(stage.guards[g], stmts.back());
      continue;
    }
    Loop loop = stage.loops[depth];
    for (; next < end && shared_loops(stage, stages[next]) > depth; ++next)
      loop.mark = std::max(loop.mark, stages[next].loops[depth].mark);
    const Exprs guards = take_guards(std::span(stages).subspan(i, next - i), depth);
    stmts.push_back(guarded_loop(loop, guards, build_level(stages, i, next, depth + 1, placements)));
  }
  return block(stmts);
}

/// Puts `code` in place of the stage's loops from position `first` on. Where a guard cuts that tile short, as at the
/// end of a split that does not divide, the loops run instead.
void replace_tile(Stage& stage, size_t first, const Stmt& code) {
  const auto tile = std::span(stage.loops).subspan(first);
  const auto cuts_tile = [&](const Expr& guard) { return uses_any(guard, vars_of(tile)); };
  std::vector<Stage> tail = {stage};
  std::erase_if(tail[0].guards, std::not_fn(cuts_tile));
  std::erase_if(stage.guards, cuts_tile);
  Expr is_whole = true;
  for (const Expr& guard : tail[0].guards) is_whole = is_whole & holds_throughout(guard, tile);
  stage.body = if_then(is_whole, code, build_level(tail, 0, 1, first, {}));
  stage.loops.resize(first);
}

}  // namespace

Stmt atomic_form(const Stage& stage) {
  const Stmt& update = stage.body;
  const Expr value = update->kind == StmtKind::Store ? update->args[0] : Expr();
  if (!value || !has_atomic(value->op, value->dtype) || !same(value[0], load(update->buffer, indices_of(update))) ||
      reads_buffer(value[1], update->buffer))
    fail("stage {} is not a sum, minimum or maximum of 32-bit or 64-bit numbers, so it cannot be atomic",
         quote(stage.name));
  return atomic(value->op, update->buffer, indices_of(update), value[1]);
}

Kernel Schedule::build() const {
  std::vector<Stage> stages;
  for (const Stage& stage : kernel_.stages) {
    size_t depth = std::ranges::find(stage.loops, LoopMark::Reduction, &Loop::mark) - stage.loops.begin();
    if (stage.init_before) depth = std::min(depth, *position_in(stage, stage.init_before));
    if (tensorized_.contains(stage.name)) depth = std::min(depth, *position_in(stage, tensorized_.at(stage.name).loop));
    const auto atomic = atomic_depth(stage);
    if (atomic && tensorized_.contains(stage.name))
      fail("stage {} cannot be both tensorized and atomic", quote(stage.name));
    depth = std::min(depth, atomic.value_or(depth));
    const auto before =
        std::ranges::find_if(stages, [&](const Stage& other) { return shared_loops(other, stage) > depth; });
    if (stage.init) stages.insert(before, init_of(stage, depth));
    stages.push_back(stage);
    stages.back().init = nullptr;
    if (atomic) stages.back().body = atomic_form(stage);
  }

  std::vector<Placement> placements;
  for (const Buffer& temporary : kernel_.temporaries) {
    if (auto place = place_temporary(temporary, stages)) placements.push_back(std::move(*place));
  }

  for (const auto& [name, use] : tensorized_) {
    Stage& stage = *std::ranges::find(stages, name, &Stage::name);
    const size_t first = *position_in(stage, use.loop);
    stage.init = kernel_.stages[stage_named(name)].init;
    const IntrinsicCode code = at_place(fmt::format("tensorize({}, {})", use.loop->text, use.intrinsic->name),
                                        [&] { return match_intrinsic(*use.intrinsic, stage, first, true); });
    if (const auto init = std::ranges::find(stages, init_name(name), &Stage::name); code.reset) {
      // The init's loops are those of the stage without its reductions.
      const Substitution to_init(vars_of(loops_marked(stage, LoopMark::Independent)), vars_of(init->loops));
      const auto replaced =
          std::ranges::count(std::span(stage.loops).subspan(first), LoopMark::Independent, &Loop::mark);
      replace_tile(*init, init->loops.size() - static_cast<size_t>(replaced), to_init(code.reset));
    }
    replace_tile(stage, first, code.update);
  }

  const Stmt body = simplify(build_level(stages, 0, stages.size(), 0, placements));
  return make_kernel(kernel_.name, kernel_.buffers, body, kernel_.attributes);
}

}  // namespace treadle
