#include "arith/long_sums.h"

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {
namespace {

using Buffers = std::unordered_set<Buffer>;

/// Where a store of the form `sum = sum + term` adds up, in terms that hold outside the reduction loop.
struct Accumulator {
  Stmt place;               ///< That store, with the names from inside the loop written out.
  std::vector<Loop> loops;  ///< The independent loops around it. Each of their iterations has a sum of its own.
  Expr exists = true;       ///< The part of the conditions around it that no step changes.
  Expr steps = 1;           ///< The most terms that it takes in one iteration of the reduction loop.
  bool sums_products = false;
};

/// The read of the element that a store writes.
Expr element_of(const Stmt& store) {
  return store->kind == StmtKind::MaskedStore ? masked_load(store->buffer, store->args[1], store->args[2])
                                              : load(store->buffer, indices_of(store));
}

Stmt with_value(const Stmt& store, const Expr& value) {
  StmtNode node = *store;
  node.args[0] = value;
  return make_stmt(std::move(node));
}

/// What a store adds to its element, or null if it does something else.
Expr term_of(const Stmt& store) {
  const Expr& value = store->args[0];
  if (value->dtype != DType::F32 && value->dtype != DType::F64) return {};
  const Expr sum = element_of(store);
  if (value->op == Op::Fma && same(value[2], sum)) return value[0] * value[1];
  if (value->op == Op::Dot && same(value[0], sum))
    return bitcast(value->dtype, value[1]) * bitcast(value->dtype, value[2]);
  if (value->op != Op::Add) return {};
  return same(value[0], sum) ? value[1] : same(value[1], sum) ? value[0] : Expr();
}

/// Finds the accumulators of one reduction loop.
class AccumulatorFinder {
 public:
  AccumulatorFinder(const Stmt& loop, const Facts& facts) {
    walk(loop->body[0], {.stepping = {loop->var}, .facts = inside(facts, loop)});
    std::erase_if(found, [&](const Accumulator& sum) {
      const auto reads_written = [&](const Buffer& buffer) { return reads_buffer(sum.exists, buffer); };
      return disturbed_.contains(sum.place->buffer) || std::ranges::any_of(written_, reads_written);
    });
  }

  std::vector<Accumulator> found;

 private:
  struct Scope {
    Accumulator sum;
    Exprs stepping;  ///< The variables of the loops that step through the terms.
    Facts facts;
    Substitution names;
    bool is_understood = true;  ///< Whether code outside the loop can reach the same elements.
  };

  static Facts inside(Facts facts, const Stmt& loop) {
    facts.enter(loop_of(loop));
    return facts;
  }

  static bool is_invariant(const Expr& e, const Scope& scope) {
    return !uses_any(e, scope.stepping) && !e->has_load && !e->has_check && !e->has_call;
  }

  void note_reads(const Expr& root) {
    visit(root, [&](const Expr& e) {
      if (e->buffer) disturbed_.insert(e->buffer);
    });
  }

  void walk(const Stmt& s, Scope scope) {
    if (s->kind == StmtKind::Store || s->kind == StmtKind::MaskedStore) return add_store(s, scope);
    if (s->buffer) {
      disturbed_.insert(s->buffer);
      written_.insert(s->buffer);
    }
    for (const Expr& arg : s->args) note_reads(arg);
    if (s->kind == StmtKind::For) enter_loop(s, scope);
    if (s->kind == StmtKind::While) scope.is_understood = false;
    for (size_t i = 0; i < s->body.size(); ++i) {
      const Stmt& child = s->body[i];
      Scope own = scope;
      if (s->kind == StmtKind::If) enter_branch(scope.names(i == 0 ? s->args[0] : ~s->args[0]), own);
      walk(child, std::move(own));
      if (child->kind == StmtKind::Let) scope.names.set(child->var, scope.names(child->args[0]));
    }
  }

  static void enter_loop(const Stmt& s, Scope& scope) {
    Loop loop = loop_of(s);
    loop.extent = scope.names(loop.extent);
    const bool is_fixed = is_invariant(loop.extent, scope);
    const bool is_box = is_fixed && !uses_any(loop.extent, vars_of(scope.sum.loops));
    if (loop.mark == LoopMark::Independent) {
      scope.is_understood &= is_box && !binds_blocks(loop.kind);
      scope.sum.loops.push_back(loop);
    } else {
      // Beyond the longest uncut sum, the count makes no difference.
      const Expr count = is_box ? loop.extent : scope.facts.range(loop.extent).high;
      scope.sum.steps = scope.sum.steps * clamp(count, 1, kTileRuns.longest_uncut + 1);
      scope.sum.steps = min(scope.sum.steps, kTileRuns.longest_uncut + 1);
      scope.stepping.push_back(loop.var);
    }
    scope.facts.enter(loop);
  }

  static void enter_branch(const Expr& condition, Scope& scope) {
    if (condition->op == Op::And) {
      for (const Expr& part : condition->args) enter_branch(part, scope);
    } else if (uses_any(condition, scope.stepping)) {
      scope.is_understood &= !uses_any(condition, vars_of(scope.sum.loops));
    } else {
      scope.is_understood &= !condition->has_call;
      scope.sum.exists = if_else(scope.sum.exists, condition, false);
    }
  }

  void add_store(const Stmt& s, const Scope& scope) {
    written_.insert(s->buffer);
    const Expr term = term_of(s);
    note_reads(term ? term : s->args[0]);
    StmtNode place = *s;
    bool stays = scope.is_understood;
    for (Expr& arg : std::span(place.args).subspan(1)) {
      note_reads(arg);
      arg = scope.names(arg);
      stays &= is_invariant(arg, scope);
    }
    if (!term || !stays) {
      disturbed_.insert(s->buffer);
      return;
    }
    Accumulator& sum = found.emplace_back(scope.sum);
    sum.place = make_stmt(std::move(place));
    sum.sums_products = term->op == Op::Mul && !same(term[0], term[1]);
  }

  Buffers disturbed_;  ///< Those that the loop declares, or uses in any other way.
  Buffers written_;
};

/// The totals beside one accumulator.
class Totals {
 public:
  Totals(Builder& b, const Accumulator& sum) : b_(b), sum_(sum), partial_(element_of(sum.place)) {
    const int lanes = partial_->lanes;
    const Buffer totals = b.alloc("totals", partial_->dtype, {max(count_of(sum.loops), 0) * lanes});
    const Expr slot = linearize(vars_of(sum.loops), extents_of(sum.loops));
    total_ = load(totals, {lanes == 1 ? slot : ramp(slot * lanes, 1, lanes)});
    b.add(nest(sum.loops, store(totals, total_->args, broadcast(number(partial_->dtype, 0), lanes))));
  }

  void end_run() const {
    for_each_sum([&] {
      const Carried next = carry(b_, total_, partial_);
      b_.set(total_, next.total);
      b_.add(with_value(sum_.place, next.rest));
    });
  }

  void finish() const {
    for_each_sum([&] { b_.add(with_value(sum_.place, total_ + partial_)); });
  }

 private:
  void for_each_sum(const Builder::Body& body) const {
    b_.add(nest(sum_.loops, if_then(sum_.exists, b_.capture(body))));
  }

  Builder& b_;
  const Accumulator& sum_;
  Expr partial_;
  Expr total_;
};

SumRuns runs_for(const std::vector<Accumulator>& sums) {
  const bool has_several = sums.size() > 1 || !sums[0].loops.empty();
  return has_several && std::ranges::all_of(sums, &Accumulator::sums_products) ? kTileRuns : kPlainRuns;
}

/// What the loops around some code have found out about their sums.
struct Context {
  Facts facts;
  std::optional<SumRuns> runs;
  Buffers short_sums;
  Buffers long_sums;
};

Stmt cut(const Stmt& s, const Context& context);

Stmt cut_inside(const Stmt& s, Context context) {
  if (s->kind == StmtKind::For) context.facts.enter(loop_of(s));
  Stmts body;
  for (const Stmt& child : s->body) {
    if (child->kind == StmtKind::Let) context.facts.define(child->var, child->args[0]);
    body.push_back(cut(child, context));
  }
  return body == s->body ? s : with_parts(s, s->args, std::move(body));
}

/// `loop` in runs of `length` iterations.
void write_runs(Builder& b, const Stmt& loop, const Expr& length, const std::vector<Accumulator>& sums) {
  std::vector<Totals> totals;
  for (const Accumulator& sum : sums) totals.emplace_back(b, sum);
  const Expr& count = loop->args[0];
  b.loop("run", ceil_div(count, length), LoopMark::Serial, [&](const Expr& run) {
    Loop within = loop_of(loop);
    within.var = variable(loop->var->text);
    within.extent = is_int(length, 1) || is_int(count % length, 0) ? length : min(count - run * length, length);
    const Stmt step = Substitution(loop->var, run * length + within.var)(loop->body[0]);
    b.add(is_int(length, 1) ? block({Substitution(within.var, 0)(step)}) : for_loop(within, step));
    for (const Totals& each : totals) each.end_run();
  });
  for (const Totals& each : totals) each.finish();
}

Stmt cut_loop(const Stmt& loop, const std::vector<Accumulator>& sums, const Context& context) {
  Context if_short = context;
  Context if_long = context;
  Expr steps = 1;
  for (const Accumulator& sum : sums) {
    if_short.short_sums.insert(sum.place->buffer);
    if_long.long_sums.insert(sum.place->buffer);
    steps = context.facts.simplify(max(steps, sum.steps));
  }
  const SumRuns runs = context.runs.value_or(runs_for(sums));
  const bool is_part_of_long = context.long_sums.contains(sums[0].place->buffer);
  const Expr most = (is_part_of_long ? 2 * runs.length : runs.longest_uncut) / steps;
  if (context.facts.proves(loop->args[0] <= most)) return cut_inside(loop, if_short);

  Builder b;
  const Expr count = b.index("count", loop->args[0]);
  const Expr is_short = context.facts.simplify(count <= most);
  const auto with_count = [&](const Context& known) {
    return with_parts(loop, {count}, cut_inside(loop, known)->body);
  };
  const auto in_runs = [&] { write_runs(b, with_count(if_long), b.let("length", max(runs.length / steps, 1)), sums); };
  b.when(is_short, [&] { b.add(with_count(if_short)); }, in_runs);
  return b.finish();
}

bool has_reduction(const Stmt& s) {
  return (s->kind == StmtKind::For && s->mark == LoopMark::Reduction) || std::ranges::any_of(s->body, has_reduction);
}

Stmt cut(const Stmt& s, const Context& context) {
  if (!has_reduction(s)) return s;
  const bool runs_in_order = s->loop_kind == LoopKind::Plain || s->loop_kind == LoopKind::Vectorized;
  if (s->kind == StmtKind::For && s->mark == LoopMark::Reduction && runs_in_order && !has_effects(s)) {
    std::vector<Accumulator> sums = AccumulatorFinder(s, context.facts).found;
    std::erase_if(sums, [&](const Accumulator& sum) { return context.short_sums.contains(sum.place->buffer); });
    if (!sums.empty()) return cut_loop(s, sums, context);
  }
  return cut_inside(s, context);
}

}  // namespace

Stmt cut_long_sums(const Stmt& code, const std::optional<SumRuns>& runs) { return cut(code, {.runs = runs}); }

Carried carry(Builder& b, const Expr& total, const Expr& part) {
  const Expr before = b.let("before", total);
  const Expr added = b.let("part", part);
  const Expr after = b.let("after", before + added);
  const Expr rest = b.let("rest", added - (after - before));
  return {after, select(apply(Op::Abs, {rest}) < std::numeric_limits<double>::infinity(), rest, 0.0)};
}

}  // namespace treadle
