#include "ir/readable.h"

#include <algorithm>
#include <unordered_set>

#include "ir/line_width.h"
#include "ir/printer.h"
#include "ir/visit.h"

namespace treadle {
namespace {

constexpr size_t kLineWidth = 120;
constexpr size_t kBriefWidth = 48;
/// In nodes. An index such as `i.outer * 8 + i.inner` is easier to read than a name for it.
constexpr uint32_t kLargestUnnamed = 5;

/// A check stays if leaving it out would hide a call.
Expr unchecked(const Expr& e) { return e->op == Op::Check && !e[0]->has_call ? e[1] : e; }

struct HashOfTree {
  size_t operator()(const Expr& e) const { return e->hash; }
};

struct SameTree {
  bool operator()(const Expr& a, const Expr& b) const { return same(a, b); }
};

/// Keyed by structure, so that equal trees are one key.
template <class Value>
using ExprMap = std::unordered_map<Expr, Value, HashOfTree, SameTree>;

/// Puts a `Let` for each repeated subexpression in the outermost block that knows its variables.
///
/// The result is only for printing: a load may move out of the branch that makes it safe. But a name always stands for
/// the right value, since one that reads memory which may change serves a single statement.
class Abbreviator {
 public:
  explicit Abbreviator(const Stmt& code) {
    visit(code, [&](const Stmt& s) {
      if (s->buffer) changing_.insert(s->buffer);
    });
    visit_exprs(code, [&](const Expr& e) {
      if (e->op == Op::Address) changing_.insert(e->buffer);
    });
    visit(code, [&](const Stmt& s) { count_uses(s, stable_uses_); });
  }

  Stmt abbreviate_block(const Stmt& body) {
    scopes_.emplace_back();
    for (const Stmt& s : statements_of(body)) {
      Stmt result = abbreviate(s);
      scopes_.back().stmts.push_back(std::move(result));
    }
    Stmt result = make_stmt({.body = std::move(scopes_.back().stmts)});
    scopes_.pop_back();
    return result;
  }

 private:
  struct Scope {
    Stmts stmts;
    ExprMap<Expr> names;
  };

  /// Calls stay where they run, and a reader looks for an access's vector shape and its address in place.
  static bool may_have_name(const Expr& e) {
    return !e->has_call && e->op != Op::Ramp && e->op != Op::Broadcast && e->op != Op::Address;
  }

  /// Whether it has the same value wherever its variables do.
  bool is_stable(const Expr& e) {
    if (e->has_call) return false;
    if (!e->has_load) return true;
    if (const auto found = stable_.find(e.get()); found != stable_.end()) return found->second;
    const bool result =
        !changing_.contains(e->buffer) && std::ranges::all_of(e->args, [&](const Expr& arg) { return is_stable(arg); });
    return stable_[e.get()] = result;
  }

  /// Adds the uses of stable subexpressions to `stable_uses`, and starts the count of the others again.
  void count_uses(const Stmt& s, ExprMap<int>& stable_uses) {
    local_uses_.clear();
    for (const Expr& arg : s->args) count_uses(arg, stable_uses);
  }

  void count_uses(const Expr& e, ExprMap<int>& stable_uses) {
    if (e->args.empty() || (may_have_name(e) && ++(is_stable(e) ? stable_uses : local_uses_)[e] > 1)) return;
    for (const Expr& arg : e->args) count_uses(arg, stable_uses);
  }

  Stmt abbreviate(const Stmt& s) {
    if (s->kind == StmtKind::Block) return abbreviate_block(s);
    ExprMap<int> counted_before;
    count_uses(s, counted_before);
    // The condition of a While is evaluated again after its body has changed memory.
    if (s->kind == StmtKind::While) local_uses_.clear();
    local_names_.clear();

    StmtNode node = *s;
    for (Expr& arg : node.args) arg = abbreviate(arg);
    if (s->kind == StmtKind::For) depths_[s->var->newest] = scopes_.size();
    if (is_declaration(s)) depths_[s->var ? s->var->newest : s->buffer->serial] = scopes_.size() - 1;
    for (Stmt& body : node.body) body = abbreviate_block(body);
    return make_stmt(std::move(node));
  }

  Expr abbreviate(const Expr& e) {
    if (e->args.empty()) return e;
    if (const auto found = local_names_.find(e); found != local_names_.end()) return found->second;
    for (const Scope& scope : scopes_) {
      if (const auto found = scope.names.find(e); found != scope.names.end()) return found->second;
    }
    ExprNode node = *e.get();
    for (Expr& arg : node.args) arg = abbreviate(arg);
    Expr value = make_expr(std::move(node));
    const bool stable = is_stable(e);
    if (value->size <= kLargestUnnamed || (stable ? stable_uses_ : local_uses_)[e] < 2) return value;

    const size_t depth = stable ? depth_of(value) : scopes_.size() - 1;
    Expr name = variable_for("t" + std::to_string(++name_count_), value);
    depths_[name->newest] = depth;
    scopes_[depth].stmts.push_back(let(name, value));
    (stable ? scopes_[depth].names : local_names_)[e] = name;
    return name;
  }

  /// The outermost scope in which all its variables and buffers are declared.
  size_t depth_of(const Expr& value) {
    size_t depth = 0;
    visit(value, [&](const Expr& e) {
      if (e->op == Op::Var || e->buffer) depth = std::max(depth, depths_[e->buffer ? e->buffer->serial : e->newest]);
    });
    return std::min(depth, scopes_.size() - 1);
  }

  std::unordered_set<Buffer> changing_;
  std::unordered_map<const ExprNode*, bool> stable_;
  ExprMap<int> stable_uses_;  ///< In the whole code.
  ExprMap<int> local_uses_;   ///< In the current statement.
  ExprMap<Expr> local_names_;
  std::vector<Scope> scopes_;                    ///< The open blocks, outermost first.
  std::unordered_map<uint64_t, size_t> depths_;  ///< The scope that declares each variable and buffer, by its serial.
  int name_count_ = 0;
};

std::string readable_text(const Stmt& code, bool shows_checks, int indent,
                          const std::function<std::string(const Stmt&)>& print) {
  bool hides_checks = false;
  const Stmt shown = shows_checks ? code : rewrite_exprs(code, [&](const Expr& e) {
    Expr value = unchecked(e);
    hides_checks |= !value.is(e);
    return value;
  });
  const std::string text = wrap_code(print(Abbreviator(shown).abbreviate_block(shown)), kLineWidth);
  return hides_checks ? text + std::string(indent, ' ') + "# Run-time checks are hidden.\n" : text;
}

}  // namespace

std::string readable(const Kernel& kernel, bool shows_checks) {
  return readable_text(kernel.body, shows_checks, 0, [&](const Stmt& body) { return str(with_body(kernel, body)); });
}

std::string readable(const Stmt& s, bool shows_checks, int indent) {
  return readable_text(s, shows_checks, indent, [&](const Stmt& body) { return Printer().print(body, indent); });
}

std::string brief(const Expr& e) { return shorten_code(str(rewrite(e, unchecked)), kBriefWidth); }

}  // namespace treadle
