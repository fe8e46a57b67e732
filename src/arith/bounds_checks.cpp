#include "arith/bounds_checks.h"

#include <algorithm>
#include <unordered_set>

#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

struct Scope {
  Facts facts;
  std::vector<Loop> loops;  ///< Those since the last condition, so that an access runs in all their iterations.
  std::vector<std::pair<Expr, size_t>> names;  ///< Each with how many of those loops are outside it.
  bool surely_runs = true;

  Scope under(const Expr& condition) const {
    Scope inner{facts, {}, {}, false};
    inner.facts.assume(condition);
    return inner;
  }
};

/// `Facts` does not compare data with a symbol, so this looks through minima and maxima itself.
bool is_below(const Expr& e, const Expr& limit, const Facts& facts) {
  if (e->op == Op::Min) return is_below(e[0], limit, facts) || is_below(e[1], limit, facts);
  if (e->op == Op::Max) return is_below(e[0], limit, facts) && is_below(e[1], limit, facts);
  return facts.proves(e < limit);
}

bool is_clipped(const Expr& index, const Expr& size, const Facts& facts) {
  return (index->op == Op::Min || index->op == Op::Max) && facts.range(index).low >= 0 && is_below(index, size, facts);
}

class Checker {
 public:
  Checker(const Stmt& code, const std::string& place) : place_(escape_braces(place)) {
    for (const Access& write : writes_of(code)) written_.insert(write.buffer);
    // A function that is called may write what it is given.
    visit_exprs(code, [&](const Expr& e) {
      if (e->op == Op::Address) written_.insert(e->buffer);
    });
  }

  Stmt check(const Stmt& s, Scope scope) const {
    Exprs args = check(s->args, scope);
    Stmts body;
    if (is_update(s)) {
      const Exprs indices = check_access(s->buffer, {args.begin() + 1, args.end()}, scope, "writes");
      return with_target(s, s->buffer, indices, args[0]);
    }
    if (s->kind == StmtKind::While) scope = scope.under(true);
    if (s->kind == StmtKind::For) {
      scope.surely_runs &= scope.facts.proves(s->args[0] > 0);
      scope.facts.enter(scope.loops.emplace_back(loop_of(s)));
    }
    for (const Stmt& child : s->body) {
      body.push_back(
          check(child, s->kind == StmtKind::If ? scope.under(body.empty() ? s->args[0] : ~s->args[0]) : scope));
      if (child->kind != StmtKind::Let) continue;
      scope.facts.define(child->var, child->args[0]);
      scope.names.emplace_back(child->var, scope.loops.size());
    }
    return with_parts(s, std::move(args), std::move(body));
  }

 private:
  Exprs check(Exprs exprs, const Scope& scope) const {
    std::unordered_map<const ExprNode*, Expr> done;
    for (Expr& e : exprs) e = check(e, scope, done);
    return exprs;
  }

  Expr check(const Expr& e, const Scope& scope, std::unordered_map<const ExprNode*, Expr>& done) const {
    if (!e->has_load && !e->has_call) return e;
    if (done.contains(e.get())) return done.at(e.get());
    Exprs args;
    for (const Expr& arg : e->args) {
      const bool is_branch = e->op == Op::If && !args.empty();
      // What a branch checks holds only there.
      auto in_branch = is_branch ? done : std::unordered_map<const ExprNode*, Expr>();
      args.push_back(is_branch ? check(arg, scope.under(args.size() == 1 ? e[0] : ~e[0]), in_branch)
                               : check(arg, scope, done));
    }
    if (e->op == Op::Load) args = check_access(e->buffer, args, scope, "reads");
    if (is_view_argument(e) && e[0]->op == Op::Address) {
      Exprs starts = args[0]->args;
      for (size_t axis = 0; axis < starts.size(); ++axis) {
        const Expr size = is_int(e[axis + 1], -1) ? 1 : args[axis + 1];
        starts[axis] = check_range(e[0]->buffer, axis, starts[axis], size - 1, scope, "passes on");
      }
      args[0] = address(e[0]->buffer, starts);
    }
    return done[e.get()] = with_args(e, std::move(args));
  }

  Exprs check_access(const Buffer& buffer, Exprs indices, const Scope& scope, const char* verb) const {
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      const Expr index = indices[axis];
      if (index->lanes == 1) {
        indices[axis] = check_range(buffer, axis, index, 0, scope, verb);
        continue;
      }
      if (index->op != Op::Ramp || !is_int(index[1], 1))
        fail("a vector index of {} must be a run of neighbours", quote(buffer->name));
      indices[axis] = ramp(check_range(buffer, axis, index[0], index->lanes - 1, scope, verb), 1, index->lanes);
    }
    return indices;
  }

  bool can_change(const Expr& e) const {
    return e->has_call ||
           std::ranges::any_of(loads_in(e), [&](const Expr& read) { return written_.contains(read->buffer); });
  }

  /// Whether a loop further in may be empty in only some iterations of the loop at this position.
  bool shapes_others(const Scope& scope, size_t position) const {
    Exprs varying = {scope.loops[position].var};
    for (const auto& [name, outside] : scope.names) {
      if (outside > position) varying.push_back(name);
    }
    return std::ranges::any_of(std::span(scope.loops).subspan(position + 1), [&](const Loop& inner) {
      return uses_any(inner.extent, varying) || can_change(inner.extent);
    });
  }

  /// Checks the elements from `index` to `index + reach` on one axis.
  Expr check_range(const Buffer& buffer, size_t axis, const Expr& index, const Expr& reach, const Scope& scope,
                   const char* verb) const {
    const Expr& size = buffer->shape[axis];
    if (scope.facts.proves((index >= 0) & (index < size - reach) & (reach >= -1))) return index;
    const std::string message = fmt::format("it {} {} from index {{}} to {{}} on axis {}, whose size is {{}}", verb,
                                            escape_braces(quote(buffer->name)), axis);
    // An index that is clipped to the axis is out of bounds only if that is empty, which is one check for all lanes.
    if (index->has_load && !as_int(size) && is_int(reach, 0) && is_clipped(index, size, scope.under(size > 0).facts))
      return checked(size > 0, index, place_ + ": " + message, {0, 0, size});

    size_t first = can_change(index) ? scope.loops.size() : 0;
    for (const auto& [name, outside] : scope.names) first = uses(index, name) ? std::max(first, outside) : first;
    Expr fixed = index;
    Expr moving = 0;
    Expr low = 0;
    Expr high = reach;
    Expr fits = reach >= -1;
    for (size_t i = first; i < scope.loops.size(); ++i) {
      const Loop& loop = scope.loops[i];
      const int64_t step = as_int(linear_coefficient(fixed, loop.var).value_or(Expr())).value_or(0);
      if (step == 0 || step < -(1 << 15) || step > (1 << 15) || shapes_others(scope, i) || can_change(loop.extent) ||
          uses(reach, loop.var))
        continue;
      fixed = Polynomial(fixed - loop.var * step).expr();
      moving = moving + loop.var * step;
      // The extent is evaluated again here, so its own loads need their checks. Bounding it rules out overflow.
      const Expr extent = check({loop.extent}, scope.under(true))[0];
      (step < 0 ? low : high) = (step < 0 ? low : high) + (extent - 1) * step;
      fits = fits & (extent <= size);
    }
    const Expr holds = scope.facts.simplify(fits & (fixed >= -low) & (fixed < size - high));
    const Exprs details = scope.facts.simplify({fixed + low, fixed + high, size});
    if (is_int(holds, 0) && scope.surely_runs) {
      auto detail = details.begin();
      throw Error(fill_message(message, [&] { return str(*detail++); }));
    }
    if (index->has_call)
      fail("an index of {} calls a function; compute the index as a tensor of its own", quote(buffer->name));
    return checked(holds, fixed, place_ + ": " + message, details) + moving;
  }

  std::string place_;
  std::unordered_set<Buffer> written_;
};

}  // namespace

Stmt check_bounds(const Stmt& code, const Facts& facts, const std::string& place) {
  return Checker(code, place).check(code, {facts});
}

Polynomial without_checks(const Expr& index) {
  const Polynomial whole(index);
  Polynomial result;
  for (const Term& term : whole.terms()) {
    Polynomial part = term.coefficient;
    for (const Expr& atom : term.atoms)
      part = part * (atom->op == Op::Check ? without_checks(atom[1]) : Polynomial::atom(atom));
    result = result + part;
  }
  return result;
}

}  // namespace treadle
