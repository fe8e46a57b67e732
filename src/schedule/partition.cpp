#include "schedule/partition.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {
namespace {

/// Iterations [begin, end) of a loop, with another body.
Stmt part_of(const Stmt& loop, const std::string& suffix, const Expr& begin, const Expr& end, const Stmt& body) {
  Loop part = loop_of(loop);
  part.var = suffix.empty() ? loop->var : variable(loop->var->text + suffix);
  part.extent = Facts().simplify(end - begin);
  return for_loop(part, Substitution(loop->var, part.var + Facts().simplify(begin))(body),
                  loop->args.size() > 1 ? loop->args[1] : Expr());
}

/// A guard, and the value that it has in the interior, where `gap >= 0`.
struct Guard {
  Expr e;
  Expr interior;
  Expr gap;
};

std::vector<Guard> guards_in(const Stmt& body) {
  std::vector<Guard> guards;
  const std::function<void(const Expr&)> add = [&](const Expr& c) {
    if (c->op == Op::And) std::ranges::for_each(c->args, add);
    if ((c->op == Op::Lt || c->op == Op::Le) && c[0]->dtype == DType::I64)
      guards.push_back({c, true, c[1] - c[0] - (c->op == Op::Lt ? 1 : 0)});
  };
  visit_exprs(body, [&](const Expr& e) {
    if (e->op == Op::If || e->op == Op::Select) add(e[0]);
  });
  visit(body, [&](const Stmt& s) {
    if (s->kind == StmtKind::If) add(s->args[0]);
    // The tail of a split.
    if (s->kind == StmtKind::For && s->args[0]->op == Op::Min && as_int(s->args[0][1]))
      guards.push_back({s->args[0], s->args[0][1], s->args[0][0] - s->args[0][1]});
  });
  return guards;
}

/// The least that `gap` gets as the loops inside `body` run, or null if that is not known.
Expr least_over(const Stmt& body, Expr gap) {
  Stmts inner;
  visit(body, [&](const Stmt& s) {
    if (s->var) inner.push_back(s);
  });
  for (auto s = inner.rbegin(); s != inner.rend() && !gap->may_wrap; ++s) {
    if (!uses(gap, (*s)->var)) continue;
    const auto step = as_int(linear_coefficient(gap, (*s)->var).value_or(Expr()));
    const Expr& extent = (*s)->args[0];
    if (!step && (*s)->kind == StmtKind::For) return {};
    const Expr last = (extent->op == Op::Min && as_int(extent[1]) ? extent[1] : extent) - 1;
    gap = Substitution((*s)->var, (*s)->kind == StmtKind::Let ? extent : *step < 0 ? last : 0)(gap);
  }
  return gap->may_wrap || gap->has_call || gap->lanes != 1 ? Expr() : gap;
}

Stmt partition(const Stmt& s) {
  const auto partition_inside = [](const Stmt& parent) {
    Stmts body = parent->body;
    for (Stmt& child : body) child = partition(child);
    return with_parts(parent, parent->args, std::move(body));
  };
  if (s->kind != StmtKind::For || s->loop_kind == LoopKind::Unrolled || s->args[0]->may_wrap)
    return partition_inside(s);
  const Expr& extent = s->args[0];
  Expr begin = 0;
  Expr end = extent;
  std::vector<Guard> decided;
  for (const Guard& guard : guards_in(s->body[0])) {
    const Expr gap = least_over(s->body[0], guard.gap);
    const int64_t step = gap ? as_int(linear_coefficient(gap, s->var).value_or(Expr())).value_or(0) : 0;
    if (step == 0) continue;
    const Expr rest = Substitution(s->var, 0)(gap);
    if (step > 0) begin = max(begin, ceil_div(-rest, step));
    if (step < 0) end = min(end, rest / -step + 1);
    decided.push_back(guard);
  }
  // If the interior is the smaller part, a loop further in will do better.
  if (decided.empty() || 2 * estimate(end - begin) < estimate(extent)) return partition_inside(s);
  Stmt interior = s->body[0];
  for (const Guard& guard : decided)
    interior = rewrite_exprs(interior, [&](const Expr& e) { return same(e, guard.e) ? guard.interior : e; });
  return block({part_of(s, ".first", 0, min(begin, extent), s->body[0]),
                part_of(s, "", begin, end, partition(interior)),
                part_of(s, ".last", max(end, begin), extent, s->body[0])});
}

}  // namespace

Stmt peel_loop(const Stmt& loop, int64_t first, int64_t last) {
  const Expr& extent = loop->args[0];
  const Stmt& body = loop->body[0];
  return block({first == 0 ? Stmt() : part_of(loop, ".first", 0, min(extent, first), body),
                part_of(loop, "", first, extent - last, body),
                last == 0 ? Stmt() : part_of(loop, ".last", max(extent - last, first), extent, body)});
}

Kernel partition_loops(const Kernel& kernel) { return with_body(kernel, simplify(partition(simplify(kernel.body)))); }

}  // namespace treadle
