// The simplifier's rules for expressions. tests/cpp/arith holds them to plain evaluation on random input.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "arith/facts.h"

namespace treadle {
namespace {

/// The rules walk their operands as trees, and a few shared nodes can make a huge one.
constexpr uint32_t kTooLarge = 4000;

bool is_scalar_int64(const Expr& e) { return e->dtype == DType::I64 && e->lanes == 1; }

bool is_float_constant(const Expr& e, double value) {
  return e->op == Op::Const && is_float(e->dtype) && e->value.f == value &&
         std::signbit(e->value.f) == std::signbit(value);
}

/// Whether every value of `from` survives a cast to `to`.
bool is_lossless(DType from, DType to) {
  if (from == DType::Bool) return true;
  if (is_float(from)) return is_float(to) && size_of(to) > size_of(from);
  return is_integer(to) && size_of(to) > size_of(from) && (is_signed(to) || is_unsigned(from));
}

class Simplifier {
 public:
  explicit Simplifier(const Facts& facts) : facts_(facts) {}

  Expr run(const Expr& e) {
    if (e->op == Op::Const) return e;
    if (e->op == Op::Var) return run_on_atom(e);
    if (const auto found = done_.find(e.get()); found != done_.end()) return found->second.second;
    Expr result = is_scalar_int64(e) && is_ring_operation(e) && !e->has_call && e->size <= kTooLarge
                      ? recombine(expand(e)).expr()
                      : run_on_atom(e);
    done_[e.get()] = {e, result};
    return result;
  }

 private:
  static bool is_ring_operation(const Expr& e) {
    return e->op == Op::Add || e->op == Op::Sub || e->op == Op::Mul || e->op == Op::Neg;
  }

  Polynomial expand(const Expr& e) {
    switch (e->op) {
      case Op::Neg: return expand(e[0]) * -1;
      case Op::Add: return expand(e[0]) + expand(e[1]);
      case Op::Sub: return expand(e[0]) - expand(e[1]);
      case Op::Mul: return expand(e[0]) * expand(e[1]);
      default: return Polynomial(run(e));
    }
  }

  /// Puts divided indices back together, by a % b = a - b * (a / b), wherever that makes the sum smaller.
  Polynomial recombine(Polynomial p) {
    for (bool changed = true; changed;) {
      changed = false;
      for (const Term& term : p.terms()) {
        // The newest is an index, where the others may be sizes.
        const auto atom = std::find_if(term.atoms.rbegin(), term.atoms.rend(),
                                       [](const Expr& a) { return a->op == Op::Mod || a->op == Op::Div; });
        if (atom == term.atoms.rend()) continue;
        auto candidate = recombined(p, *atom);
        if (!candidate || candidate->expr()->size >= p.expr()->size) continue;
        p = std::move(*candidate);
        changed = true;
        break;
      }
    }
    return p;
  }

  std::optional<Polynomial> recombined(const Polynomial& p, const Expr& atom) {
    // In x % (b * n) / b, the remainder x % b may stand in the sum already, where it no longer shows its origin.
    const bool is_middle_index = atom->op == Op::Div && atom[0]->op == Op::Mod;
    if (atom->op == Op::Div && !is_middle_index && !is_int(facts_.replacement(atom[0] % atom[1]), 0))
      return std::nullopt;
    const Polynomial a(atom[0]);
    const Polynomial b(atom[1]);
    const auto [factor, rest] = p.split(atom);
    if (atom->op == Op::Mod && rest.as_constant()) return std::nullopt;
    if (atom->op == Op::Mod) return rest + factor * (a - b * Polynomial(run(atom[0] / atom[1])));
    const auto [times, left] = factor.divide(b);
    const Polynomial remainder(is_middle_index ? run(atom[0] % atom[1]) : 0);
    return rest + times * (a - remainder) + left * Polynomial::atom(atom);
  }

  Expr run_on_atom(const Expr& e) {
    Exprs args;
    args.reserve(e->args.size());
    for (const Expr& arg : e->args) args.push_back(run(arg));
    Expr result = with_args(e, std::move(args));
    if (result->has_call || result->size > kTooLarge) return result;
    if (result->op == e->op && result->lanes == 1) result = apply_rules(result);
    if (result->op == Op::Const) return result;
    if (const Expr known = facts_.replacement(result)) return run(known);
    if (is_scalar_int64(result)) {
      const Interval range = facts_.range(result);
      if (range.low == range.high && range.is_finite() && !result->has_check) return range.low;
    }
    return result;
  }

  Expr apply_rules(const Expr& e) {
    const Exprs& x = e->args;
    switch (e->op) {
      case Op::Cast:
        return x[0]->op == Op::Cast && is_lossless(x[0][0]->dtype, x[0]->dtype) &&
                       !is_float(x[0]->dtype) == !is_float(x[0][0]->dtype)
                   ? cast(e->dtype, x[0][0])
                   : e;
      case Op::Not: return negate(e);
      case Op::Add: return is_float_constant(x[1], -0.0) ? x[0] : e;
      case Op::Sub: return is_float_constant(x[1], 0.0) ? x[0] : e;
      case Op::Mul: return is_float_constant(x[1], 1) ? x[0] : is_float_constant(x[0], 1) ? x[1] : e;
      case Op::Div:
      case Op::Mod: return is_scalar_int64(e) ? divide(e) : is_float_constant(x[1], 1) ? x[0] : e;
      case Op::TruncDiv:
      case Op::TruncMod:
        if (!is_scalar_int64(e) || !at_most(0, x[0]) || !at_most(0, x[1])) return e;
        return run(e->op == Op::TruncDiv ? x[0] / x[1] : x[0] % x[1]);
      case Op::Abs: return is_scalar_int64(e) && at_most(0, x[0]) ? x[0] : e;
      case Op::Min:
      case Op::Max: return extremum(e);
      case Op::And:
      case Op::Or: return same(x[0], x[1]) ? x[0] : e;
      case Op::Eq:
      case Op::Ne:
      case Op::Lt:
      case Op::Le: return is_scalar_int64(x[0]) ? comparison(e) : e;
      case Op::Select:
      case Op::If: return selection(e);
      default: return e;
    }
  }

  /// a <= b, for simplified indices.
  bool at_most(const Expr& a, const Expr& b) const {
    if (a->may_wrap || b->may_wrap) return facts_.range(a).high <= facts_.range(b).low;
    return facts_.proves_nonnegative(Polynomial(b) - Polynomial(a));
  }

  Expr negate(const Expr& e) {
    const Expr& c = e[0];
    if (c->op == Op::Not) return c[0];
    if (c->op == Op::Eq || c->op == Op::Ne) return run(apply(c->op == Op::Eq ? Op::Ne : Op::Eq, c->args));
    if (!is_comparison(c->op) || is_float(c[0]->dtype)) return e;
    return run(c->op == Op::Lt ? c[1] <= c[0] : c[1] < c[0]);
  }

  Expr extremum(const Expr& e) {
    const bool is_min = e->op == Op::Min;
    if (same(e[0], e[1])) return e[0];
    if (!is_scalar_int64(e)) return e;
    if (at_most(e[0], e[1])) return e[is_min ? 0 : 1];
    if (at_most(e[1], e[0])) return e[is_min ? 1 : 0];
    // A constant goes last, where it meets the next one.
    const bool in_order = as_int(e[1]) || (!as_int(e[0]) && compare(e[0], e[1]) < 0);
    const Expr& a = e[in_order ? 0 : 1];
    const Expr& b = e[in_order ? 1 : 0];
    if (a->op == e->op && as_int(a[1]) && as_int(b)) return apply(e->op, {a[0], apply(e->op, {a[1], b})});
    return apply(e->op, {a, b});
  }

  Expr selection(const Expr& e) {
    const Expr& c = e[0];
    if (same(e[1], e[2])) return e[1];
    if (e->dtype == DType::Bool && is_int(e[1], 1) && is_int(e[2], 0)) return c;
    // If the two sides are equal whenever the condition holds, one of them is enough.
    if (c->op == Op::Eq && is_scalar_int64(e) && !e->may_wrap && is_scalar_int64(c[0])) {
      const Polynomial gap = Polynomial(e[1]) - Polynomial(e[2]);
      const Polynomial zero = Polynomial(c[0]) - Polynomial(c[1]);
      if (gap.divide(zero).rest.terms().empty()) return e[2];
    }
    return e;
  }

  Expr comparison(const Expr& e) {
    const bool is_equality = e->op == Op::Eq || e->op == Op::Ne;
    if (e->may_wrap) {
      const Interval a = facts_.range(e[0]);
      const Interval b = facts_.range(e[1]);
      if (a.high < b.low) return e->op != Op::Eq;
      if (b.high < a.low) return e->op == Op::Ne;
      if (e->op == Op::Le && a.high <= b.low) return true;
      return e->op == Op::Lt && b.high <= a.low ? false : e;
    }
    // The comparison as `gap >= 0`, or as `gap == 0`.
    Polynomial gap = Polynomial(e[1]) - Polynomial(e[0]) - (e->op == Op::Lt ? 1 : 0);
    if (facts_.proves_nonnegative(gap * -1 - 1)) return e->op == Op::Ne;
    const bool not_below = facts_.proves_nonnegative(gap);
    if (!is_equality && not_below) return true;
    if (is_equality && not_below) {
      if (facts_.proves_nonnegative(gap - 1)) return e->op == Op::Ne;
      if (facts_.proves_nonnegative(gap * -1)) return e->op == Op::Eq;
    }
    if (const Expr simpler = is_equality ? equality_with_extremum(e[0], e[1]) : Expr()) {
      return run(e->op == Op::Eq ? simpler : ~simpler);
    }

    int64_t common = 0;
    for (const Term& term : gap.terms()) common = term.atoms.empty() ? common : std::gcd(common, term.coefficient);
    if (common == 0 || gap.has_overflowed()) return e;
    const auto [reduced, remainder] = (gap - gap.constant_term()).divide(common);
    if (is_equality && gap.constant_term() % common != 0) return e->op == Op::Ne;
    gap = reduced + floor_divide(gap.constant_term(), common);
    if (is_equality && gap.terms()[0].coefficient > 0) gap = gap * -1;
    if (!is_equality) gap = gap + 1;
    Polynomial left;
    for (const Term& term : gap.terms()) {
      if (term.coefficient < 0 && !term.atoms.empty()) left = left - Polynomial(term);
    }
    if (left.terms().empty()) left = -gap.constant_term();
    return apply(is_equality ? e->op : Op::Lt, {left.expr(), (gap + left).expr()});
  }

  /// `a == b` without the minimum or maximum on one side, or nothing.
  Expr equality_with_extremum(const Expr& a, const Expr& b) const {
    for (const auto& [m, other] : {std::pair(a, b), std::pair(b, a)}) {
      if (m->op != Op::Min && m->op != Op::Max) continue;
      for (const auto& [x, y] : {std::pair(m[0], m[1]), std::pair(m[1], m[0])}) {
        if (same(x, other)) return m->op == Op::Min ? x <= y : y <= x;
        if (m->op == Op::Min ? at_most(other + 1, y) : at_most(y + 1, other)) return eq(x, other);
      }
    }
    return {};
  }

  bool is_remainder_of(const Polynomial& r, const Polynomial& divisor) const {
    return facts_.proves_nonnegative(r) && facts_.proves_nonnegative(divisor - 1 - r);
  }

  /// Floor division and its remainder.
  Expr divide(const Expr& e) {
    const bool is_div = e->op == Op::Div;
    if (!is_div && is_int(e[1], 1)) return 0;
    if (e->may_wrap || !at_most(1, e[1])) return e;
    const Polynomial a(e[0]);
    const Polynomial b(e[1]);
    if (is_remainder_of(a, b)) return is_div ? 0 : e[0];

    auto [q, r] = a.divide(b);
    if (const auto size = b.as_constant()) {
      // Whole multiples of the divisor in the constant, or in the range of what is left, move to the quotient.
      const Interval span = floor_divide(facts_.range(r), Interval::point(*size));
      const int64_t whole = span.low == span.high ? span.low : floor_divide(r.constant_term(), *size);
      q = q + whole;
      r = r - b * whole;
    } else if (is_remainder_of(r + b, b)) {
      q = q - 1;
      r = r + b;
    }
    if (is_remainder_of(r, b)) return (is_div ? q : r).expr();
    if (b.terms().size() > 1 || r.has_overflowed()) return e;

    if (const Expr reduced = divide_by_parts(e->op, r, b)) return is_div ? run(q.expr() + reduced) : reduced;
    const Expr rest = r.expr();
    if (rest->op == Op::Div && is_div && at_most(1, rest[1]) && !(Polynomial(rest[1]) * b).has_overflowed())
      return run(q.expr() + rest[0] / (rest[1] * e[1]));
    if (rest->op == Op::Mod && !is_div && Polynomial(rest[1]).divide(b).rest.terms().empty())
      return run(rest[0] % e[1]);
    return is_div ? (q + Polynomial(rest / e[1])).expr() : rest % e[1];
  }

  /// (g * x + s) / (g * m) = x / m, and the remainder is g * (x % m) + s, when 0 <= s < g.
  Expr divide_by_parts(Op op, const Polynomial& a, const Polynomial& b) {
    for (const Term& term : a.terms()) {
      const Polynomial g(common_factor(term, b.terms()[0]));
      if (term.atoms.empty() || g.as_constant() == 1) continue;
      const auto [x, s] = a.divide(g);
      if (!is_remainder_of(s, g)) continue;
      const Expr m = b.divide(g).factor.expr();
      if (is_int(m, 1)) continue;
      return run(op == Op::Div ? x.expr() / m : g.expr() * (x.expr() % m) + s.expr());
    }
    return {};
  }

  const Facts& facts_;
  /// Holds the key too, so that its address is not reused.
  std::unordered_map<const ExprNode*, std::pair<Expr, Expr>> done_;
};

}  // namespace

Expr Facts::simplify(const Expr& e) const { return Simplifier(*this).run(e); }

Exprs Facts::simplify(Exprs exprs) const {
  Simplifier simplifier(*this);
  for (Expr& e : exprs) e = simplifier.run(e);
  return exprs;
}

}  // namespace treadle
