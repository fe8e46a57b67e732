#include "ir/visit.h"

#include <algorithm>
#include <map>
#include <unordered_set>
#include <utility>

namespace treadle {
namespace {

/// Smaller trees are cheaper to walk again than to look up.
constexpr uint32_t kWorthRemembering = 24;

void visit_once(const Expr& e, const ExprVisitor& visitor, std::unordered_set<const ExprNode*>& seen) {
  if (e->size >= kWorthRemembering && !seen.insert(e.get()).second) return;
  for (const Expr& arg : e->args) visit_once(arg, visitor, seen);
  visitor(e);
}

Expr rewrite_once(const Expr& e, const ExprRewriter& rewriter, std::unordered_map<const ExprNode*, Expr>& done) {
  // A call that is shared must stay shared, or it would run twice.
  if (e->args.empty() && !e->has_call) return rewriter(e);
  if (const auto found = done.find(e.get()); found != done.end()) return found->second;
  Exprs args;
  for (size_t i = 0; i < e->args.size(); ++i) {
    Expr arg = rewrite_once(e[i], rewriter, done);
    if (arg.is(e[i])) continue;
    if (args.empty()) args = e->args;
    args[i] = std::move(arg);
  }
  Expr result = e;
  if (!args.empty()) result = with_args(e, std::move(args));
  result = rewriter(result);
  if (!result.is(e) || e->size >= kWorthRemembering) done[e.get()] = result;
  return result;
}

bool declares_buffer(const Stmt& s) { return s->kind == StmtKind::Alloc || s->kind == StmtKind::View; }

Exprs rewrite_all(Exprs exprs, const ExprRewriter& rewriter) {
  for (Expr& e : exprs) e = rewrite(e, rewriter);
  return exprs;
}

std::shared_ptr<const Reducer> rewrite_exprs(const std::shared_ptr<const Reducer>& reducer,
                                             const ExprRewriter& rewriter) {
  if (!reducer) return reducer;
  return std::make_shared<const Reducer>(Reducer{reducer->left, reducer->right,
                                                 rewrite_all(reducer->combined, rewriter),
                                                 rewrite_all(reducer->identity, rewriter)});
}

ExprRewriter redirecting(const std::function<Access(Access)>& redirect) {
  return [&redirect](const Expr& e) {
    if (e->op != Op::Load && e->op != Op::Address) return e;
    auto [buffer, indices] = redirect({e->buffer, e->args});
    return e->op == Op::Load ? load(buffer, std::move(indices)) : address(buffer, std::move(indices));
  };
}

}  // namespace

void visit(const Expr& e, const ExprVisitor& visitor) {
  std::unordered_set<const ExprNode*> seen;
  visit_once(e, visitor, seen);
}

void visit(const Stmt& s, const std::function<void(const Stmt&)>& visitor) {
  if (!s) return;
  visitor(s);
  for (const Stmt& child : s->body) visit(child, visitor);
}

void visit_exprs(const Stmt& s, const ExprVisitor& visitor) {
  visit(s, [&](const Stmt& stmt) {
    for (const Expr& arg : stmt->args) visit(arg, visitor);
    if (!declares_buffer(stmt)) return;
    for (const Expr& size : stmt->buffer->shape) visit(size, visitor);
    for (const Expr& stride : stmt->buffer->strides) visit(stride, visitor);
  });
}

Expr rewrite(const Expr& e, const ExprRewriter& rewriter) {
  std::unordered_map<const ExprNode*, Expr> done;
  return rewrite_once(e, rewriter, done);
}

Stmt with_parts(const Stmt& s, Exprs args, Stmts body) {
  if (body == s->body && std::ranges::equal(args, s->args, &Expr::is)) return s;
  if (s->kind == StmtKind::Block) return block(body);
  if (s->kind == StmtKind::If) return if_then(args[0], body[0], body.size() > 1 ? body[1] : Stmt());
  if (s->kind == StmtKind::Evaluate) return evaluation(args[0]);
  if (s->kind == StmtKind::For && is_empty(body[0])) return block({});
  StmtNode node = *s;
  node.args = std::move(args);
  node.body = std::move(body);
  return make_stmt(std::move(node));
}

Stmt rewrite(const Stmt& s, const StmtRewriter& rewriter) {
  if (!s) return s;
  Stmts body;
  for (const Stmt& child : s->body) body.push_back(rewrite(child, rewriter));
  return rewriter(with_parts(s, s->args, std::move(body)));
}

Stmt rewrite_exprs(const Stmt& s, const ExprRewriter& rewriter) {
  std::vector<Buffer> declared;
  Stmt result = rewrite(s, [&](const Stmt& stmt) {
    if (declares_buffer(stmt) && std::ranges::count(declared, stmt->buffer) == 0) declared.push_back(stmt->buffer);
    return with_parts(stmt, rewrite_all(stmt->args, rewriter), stmt->body);
  });
  for (const Buffer& old : declared) {
    Exprs shape = rewrite_all(old->shape, rewriter);
    Exprs strides = rewrite_all(old->strides, rewriter);
    if (same(shape, old->shape) && same(strides, old->strides)) continue;
    result =
        replace_buffer(result, old, make_strided_buffer(old->name, old->dtype, std::move(shape), std::move(strides)));
  }
  return result;
}

Stage rewrite_exprs(Stage stage, const ExprRewriter& rewriter) {
  for (Loop& loop : stage.loops) loop.extent = rewrite(loop.extent, rewriter);
  stage.init = rewrite_exprs(stage.init, rewriter);
  stage.body = rewrite_exprs(stage.body, rewriter);
  stage.guards = rewrite_all(stage.guards, rewriter);
  stage.reducer = rewrite_exprs(stage.reducer, rewriter);
  if (stage.routine) {
    Routine routine = *stage.routine;
    const RoutineFields fields = fields_of(routine);
    for (Loop* axis : fields.axes) axis->extent = rewrite(axis->extent, rewriter);
    for (Expr* operand : fields.operands) *operand = rewrite(*operand, rewriter);
    for (Expr* other : fields.others) *other = rewrite(*other, rewriter);
    if (auto* scan = std::get_if<routines::Scan>(&routine.definition))
      scan->reducer = rewrite_exprs(scan->reducer, rewriter);
    stage.routine = std::make_shared<const Routine>(std::move(routine));
  }
  return stage;
}

Substitution::Substitution(const Exprs& vars, const Exprs& values) {
  for (size_t i = 0; i < vars.size(); ++i) set(vars[i], values[i]);
}

Expr Substitution::replace(const Expr& node) const {
  if (node->op != Op::Var) return node;
  const auto found = values_.find(node->newest);
  return found == values_.end() ? node : found->second;
}

Expr Substitution::operator()(const Expr& e) const {
  if (values_.empty()) return e;
  return rewrite(e, [this](const Expr& node) { return replace(node); });
}

Exprs Substitution::operator()(Exprs exprs) const {
  for (Expr& e : exprs) e = (*this)(e);
  return exprs;
}

Stmt Substitution::operator()(const Stmt& s) const {
  if (values_.empty()) return s;
  return rewrite_exprs(s, [this](const Expr& node) { return replace(node); });
}

Stage Substitution::operator()(const Stage& stage) const {
  return rewrite_exprs(stage, [this](const Expr& node) { return replace(node); });
}

Routine with_new_axes(Routine routine) {
  Substitution renamed;
  for (Loop* axis : fields_of(routine).axes) {
    const Expr fresh = variable(axis->var->text);
    renamed.set(std::exchange(axis->var, fresh), fresh);
  }
  return *renamed(Stage{.routine = std::make_shared<const Routine>(std::move(routine))}).routine;
}

Stmt rewrite_accesses(const Stmt& s, const std::function<Access(Access)>& redirect) {
  const ExprRewriter redirect_expr = redirecting(redirect);
  return rewrite(s, [&](const Stmt& old) {
    Stmt stmt = with_parts(old, rewrite_all(old->args, redirect_expr), old->body);
    if (!is_update(stmt)) return stmt;
    const auto [buffer, indices] = redirect({stmt->buffer, indices_of(stmt)});
    return with_target(stmt, buffer, indices, stmt->args[0]);
  });
}

Stage rewrite_accesses(Stage stage, const std::function<Access(Access)>& redirect) {
  const Stmt init = std::exchange(stage.init, nullptr);
  const Stmt body = std::exchange(stage.body, nullptr);
  stage = rewrite_exprs(stage, redirecting(redirect));
  stage.init = rewrite_accesses(init, redirect);
  stage.body = rewrite_accesses(body, redirect);
  return stage;
}

Stmt replace_buffer(const Stmt& s, const Buffer& from, const Buffer& to) {
  const auto replace_in = [&](const Expr& e) {
    if (e->buffer != from) return e;
    ExprNode node = *e.get();
    node.buffer = to;
    return make_expr(std::move(node));
  };
  return rewrite(s, [&](const Stmt& stmt) {
    StmtNode node = *stmt;
    node.args = rewrite_all(node.args, replace_in);
    if (node.buffer == from) node.buffer = to;
    return make_stmt(std::move(node));
  });
}

Exprs loads_in(const Expr& e) {
  Exprs loads;
  visit(e, [&](const Expr& node) {
    if (node->op == Op::Load) loads.push_back(node);
  });
  return loads;
}

std::vector<Access> reads_of(const Stmt& s) {
  std::vector<Access> reads;
  visit_exprs(s, [&](const Expr& e) {
    if (e->buffer) reads.push_back({e->buffer, e->args});
  });
  return reads;
}

std::vector<Access> writes_of(const Stmt& s) {
  std::vector<Access> writes;
  visit(s, [&](const Stmt& stmt) {
    if (stmt->buffer && !declares_buffer(stmt)) writes.push_back({stmt->buffer, indices_of(stmt)});
  });
  return writes;
}

bool reads_buffer(const Expr& e, const Buffer& buffer) {
  return std::ranges::any_of(loads_in(e), [&](const Expr& l) { return l->buffer == buffer; });
}

bool uses(const Expr& e, const Expr& var) {
  if (e->newest <= var->newest) return e->newest == var->newest;
  bool found = false;
  visit(e, [&](const Expr& node) { found |= node.is(var); });
  return found;
}

bool uses_any(const Expr& e, const Exprs& vars) {
  return std::ranges::any_of(vars, [&](const Expr& var) { return uses(e, var); });
}

bool uses(const Stmt& s, const Expr& var) {
  bool found = false;
  visit_exprs(s, [&](const Expr& node) { found |= node.is(var); });
  return found;
}

Substitution at_position(std::span<const Loop> loops, const Expr& position) {
  return {vars_of(loops), delinearize(position, extents_of(loops))};
}

bool is_box(std::span<const Loop> loops) {
  return std::ranges::none_of(loops, [&](const Loop& loop) { return uses_any(loop.extent, vars_of(loops)); });
}

bool calls(const Stmt& s, std::string_view service) {
  bool found = false;
  visit_exprs(s, [&](const Expr& e) { found |= e->op == Op::Call && !e->callee && e->text == service; });
  return found;
}

bool has_effects(const Stmt& s) {
  bool found = false;
  visit_exprs(s, [&](const Expr& e) { found |= e->callee != nullptr; });
  return found;
}

bool has_loop(const Stmt& s, bool (*is_wanted)(LoopKind)) {
  if (!s) return false;
  return (s->kind == StmtKind::For && is_wanted(s->loop_kind)) ||
         std::ranges::any_of(s->body, [&](const Stmt& child) { return has_loop(child, is_wanted); });
}

Exprs free_variables(const Stmt& s) {
  std::map<uint64_t, Expr> used;
  visit_exprs(s, [&](const Expr& e) {
    if (e->op == Op::Var) used[e->newest] = e;
  });
  visit(s, [&](const Stmt& stmt) {
    if (stmt->var) used.erase(stmt->var->newest);
  });
  Exprs vars;
  for (const auto& [serial, var] : used) vars.push_back(var);
  return vars;
}

Exprs free_variables(const Exprs& exprs) { return free_variables(invoke("", exprs)); }

std::vector<Buffer> free_buffers(const Stmt& s) {
  std::unordered_set<Buffer> seen;
  std::vector<Buffer> buffers;
  const auto note = [&](const Buffer& buffer) {
    if (buffer && seen.insert(buffer).second) buffers.push_back(buffer);
  };
  visit(s, [&](const Stmt& stmt) {
    for (const Expr& arg : stmt->args) visit(arg, [&](const Expr& e) { note(e->buffer); });
    if (declares_buffer(stmt)) seen.insert(stmt->buffer);
    note(stmt->buffer);
  });
  return buffers;
}

}  // namespace treadle
