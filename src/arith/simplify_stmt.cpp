#include <algorithm>
#include <unordered_set>

#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {
namespace {

Stmt simplify_loop(const Stmt& s, const Facts& facts) {
  Exprs args = facts.simplify(s->args);
  if (facts.range(args[0]).high <= 0) return block({});
  if (is_int(args[0], 1)) return simplify(Substitution(s->var, 0)(s->body[0]), facts);
  Facts inner = facts;
  inner.enter({s->var, args[0]});
  return with_parts(s, std::move(args), {simplify(s->body[0], inner)});
}

Stmt simplify_branch(const Stmt& s, const Facts& facts) {
  const Expr condition = facts.simplify(s->args[0]);
  Stmts branches(2);
  for (size_t i = 0; i < s->body.size(); ++i) {
    if (is_int(condition, static_cast<int64_t>(i))) continue;
    Facts inner = facts;
    inner.assume(i == 0 ? condition : ~condition);
    branches[i] = simplify(s->body[i], inner);
  }
  return if_then(condition, block({branches[0]}), branches[1]);
}

/// Drops the names that nothing after them uses.
Stmt without_unused_names(const Stmts& stmts) {
  if (std::ranges::none_of(stmts, is_declaration)) return block(stmts);
  std::unordered_set<uint64_t> used;
  Stmts kept;
  for (size_t i = stmts.size(); i-- > 0;) {
    const Stmt& s = stmts[i];
    const bool has_effect = !s->args.empty() && (s->args[0]->has_check || s->args[0]->has_call);
    if (is_declaration(s) && !has_effect && !used.contains(s->var ? s->var->newest : s->buffer->serial)) continue;
    visit_exprs(s, [&](const Expr& e) { used.insert(e->buffer ? e->buffer->serial : e->newest); });
    for (const Access& write : writes_of(s)) used.insert(write.buffer->serial);
    kept.push_back(s);
  }
  return block({kept.rbegin(), kept.rend()});
}

Stmt simplify_block(Stmts rest, Facts facts) {
  Stmts done;
  for (size_t i = 0; i < rest.size(); ++i) {
    const Stmt s = simplify(rest[i], facts);
    if (s->kind == StmtKind::Let && (s->args[0]->op == Op::Const || s->args[0]->op == Op::Var)) {
      const Stmt after =
          Substitution(s->var, s->args[0])(block({rest.begin() + static_cast<ptrdiff_t>(i) + 1, rest.end()}));
      rest.resize(i + 1);
      const Stmts tail = statements_of(after);
      rest.insert(rest.end(), tail.begin(), tail.end());
      continue;
    }
    if (s->kind == StmtKind::Let) facts.define(s->var, s->args[0]);
    done.push_back(s);
  }
  return without_unused_names(done);
}

}  // namespace

Stmt simplify(const Stmt& s, const Facts& facts) {
  if (!s) return s;
  switch (s->kind) {
    case StmtKind::Block: return simplify_block(s->body, facts);
    case StmtKind::For: return simplify_loop(s, facts);
    case StmtKind::If: return simplify_branch(s, facts);
    case StmtKind::While: return while_loop(facts.simplify(s->args[0]), simplify(s->body[0], facts));
    default: return with_parts(s, facts.simplify(s->args), {});
  }
}

}  // namespace treadle
