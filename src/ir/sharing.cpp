#include "ir/sharing.h"

#include <algorithm>
#include <unordered_set>

#include "ir/visit.h"
#include "support/error.h"

namespace treadle {
namespace {

constexpr uint32_t kLarge = 20'000;
constexpr uint32_t kTooLarge = 1'000'000;

bool is_larger(const Stmt& s, uint32_t size) {
  return std::ranges::any_of(s->args, [&](const Expr& arg) { return arg->size > size; });
}

class Namer {
 public:
  Stmts run(const Stmt& s) {
    Exprs args = s->args;
    for (const Expr& arg : args) {
      count_uses(arg);
      find_certain(arg);
    }
    for (Expr& arg : args) arg = rebuild(arg);
    stmts_.push_back(with_parts(s, std::move(args), s->body));
    if (std::ranges::any_of(stmts_, [](const Stmt& stmt) { return is_larger(stmt, kTooLarge); }))
      fail("an expression has over {} operations; split it into several tensors", kTooLarge);
    return stmts_;
  }

 private:
  void count_uses(const Expr& e) {
    if (++uses_[e.get()] > 1) return;
    for (const Expr& arg : e->args) count_uses(arg);
  }

  /// Only what is evaluated in any case may be evaluated earlier.
  void find_certain(const Expr& e) {
    if (!certain_.insert(e.get()).second) return;
    const size_t count = e->op == Op::If ? 1 : e->op == Op::Check ? 2 : e->args.size();
    for (size_t i = 0; i < count; ++i) find_certain(e[i]);
  }

  Expr rebuild(const Expr& e) {
    if (const auto found = rebuilt_.find(e.get()); found != rebuilt_.end()) return found->second;
    Exprs args;
    for (const Expr& arg : e->args) args.push_back(rebuild(arg));
    Expr result = with_args(e, std::move(args));
    if (uses_[e.get()] > 1 && result->size > 3 && certain_.contains(e.get()) && !e->has_call) {
      result = stmts_.emplace_back(let(variable_for("shared", result), result))->var;
    }
    return rebuilt_[e.get()] = result;
  }

  std::unordered_map<const ExprNode*, int> uses_;
  std::unordered_set<const ExprNode*> certain_;
  std::unordered_map<const ExprNode*, Expr> rebuilt_;
  Stmts stmts_;
};

}  // namespace

Stmt name_shared_parts(const Stmt& s) {
  // A Let is spliced into its block, so that its name stays in scope.
  Stmts stmts;
  for (const Stmt& child : statements_of(s)) {
    if (child->kind == StmtKind::Block) {
      stmts.push_back(name_shared_parts(child));
      continue;
    }
    Stmts body = child->body;
    for (Stmt& inner : body) inner = name_shared_parts(inner);
    const Stmt rebuilt = with_parts(child, child->args, std::move(body));
    // The condition of a While is evaluated again and again, so no part of it can be named before.
    const bool is_named = rebuilt->kind != StmtKind::While && is_larger(rebuilt, kLarge);
    std::ranges::copy(is_named ? Namer().run(rebuilt) : Stmts{rebuilt}, std::back_inserter(stmts));
  }
  return block(stmts);
}

}  // namespace treadle
