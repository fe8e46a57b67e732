#pragma once

// Walking and rewriting the loop IR.

#include <functional>
#include <unordered_map>

#include "ir/stage.h"

namespace treadle {

using ExprVisitor = std::function<void(const Expr&)>;
using ExprRewriter = std::function<Expr(const Expr&)>;
using StmtRewriter = std::function<Stmt(const Stmt&)>;

/// Visits every node, operands first. A large shared subexpression is visited once.
void visit(const Expr& e, const ExprVisitor& visitor);
/// Visits every statement, parents first.
void visit(const Stmt& s, const std::function<void(const Stmt&)>& visitor);
/// Visits every node of every expression in `s`, the shapes of the buffers that it declares included.
void visit_exprs(const Stmt& s, const ExprVisitor& visitor);

/// Rebuilds from the leaves up, passing each node through `rewriter` after its operands.
Expr rewrite(const Expr& e, const ExprRewriter& rewriter);
Stmt rewrite(const Stmt& s, const StmtRewriter& rewriter);
/// Passes every node of every expression through `rewriter`. A declared buffer whose shape changes is replaced.
Stmt rewrite_exprs(const Stmt& s, const ExprRewriter& rewriter);
Stage rewrite_exprs(Stage stage, const ExprRewriter& rewriter);

/// `s` with other operands and children, folded as its constructor would.
Stmt with_parts(const Stmt& s, Exprs args, Stmts body);

/// Replacements for variables.
class Substitution {
 public:
  Substitution() = default;
  Substitution(const Expr& var, const Expr& value) { set(var, value); }
  Substitution(const Exprs& vars, const Exprs& values);
  void set(const Expr& var, const Expr& value) { values_[var->newest] = value; }

  Expr operator()(const Expr& e) const;
  Exprs operator()(Exprs exprs) const;
  Stmt operator()(const Stmt& s) const;
  Stage operator()(const Stage& stage) const;

 private:
  Expr replace(const Expr& node) const;
  std::unordered_map<uint64_t, Expr> values_;
};

/// The values of the loops' variables in their iteration with this number.
Substitution at_position(std::span<const Loop> loops, const Expr& position);

/// Whether the extents are fixed before the first of the loops starts.
bool is_box(std::span<const Loop> loops);

/// The routine over new variables, which nothing else uses and which are newer than every symbol.
Routine with_new_axes(Routine routine);

/// Where a load, store or address goes.
struct Access {
  Buffer buffer;
  Exprs indices;
};

/// Redirects every load, store and address in `s`.
Stmt rewrite_accesses(const Stmt& s, const std::function<Access(Access)>& redirect);
Stage rewrite_accesses(Stage stage, const std::function<Access(Access)>& redirect);
Stmt replace_buffer(const Stmt& s, const Buffer& from, const Buffer& to);

Exprs loads_in(const Expr& e);
std::vector<Access> reads_of(const Stmt& s);
std::vector<Access> writes_of(const Stmt& s);

bool reads_buffer(const Expr& e, const Buffer& buffer);
bool uses(const Expr& e, const Expr& var);
bool uses_any(const Expr& e, const Exprs& vars);
bool uses(const Stmt& s, const Expr& var);

/// Whether the code calls a user's function.
bool has_effects(const Stmt& s);

/// Whether the code calls this `Service`.
bool calls(const Stmt& s, std::string_view service);

/// Whether the code has a loop, of a kind that passes the test if one is given.
bool has_loop(const Stmt& s, bool (*is_wanted)(LoopKind) = [](LoopKind) { return true; });

/// The variables that are used but not declared, oldest first.
Exprs free_variables(const Stmt& s);
Exprs free_variables(const Exprs& exprs);
/// The buffers that are used but not declared, in order of first use.
std::vector<Buffer> free_buffers(const Stmt& s);

}  // namespace treadle
