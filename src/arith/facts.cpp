#include "arith/facts.h"

#include <algorithm>

#include "ir/visit.h"
#include "support/bytes.h"

namespace treadle {
namespace {

/// Beyond this size, an expression is not worth looking into.
constexpr uint32_t kTooLarge = 2000;

/// What the known facts are sorted by.
constexpr auto kHashOfAtom = [](const auto& known) { return known.atom->hash; };

/// The atom to reason about first: the one with the newest variable.
Expr newest_atom(const Polynomial& p) {
  Expr newest;
  for (const Term& term : p.terms()) {
    if (!term.atoms.empty() && (!newest || compare(newest, term.atoms.back()) < 0)) newest = term.atoms.back();
  }
  return newest;
}

Interval range_of_type(DType t) {
  if (size_of(t) == 8 || is_float(t)) return {};
  return {lowest(t).i, highest(t).i};
}

Interval range_of_remainder(Interval a, Interval b) {
  if (b.low < 0) return {};
  const Interval usual = {0, b.high == Interval::kTop ? b.high : std::max<int64_t>(b.high - 1, 0)};
  if (b.low == 0) return usual.unite(a);
  return a.low >= 0 ? usual.intersect({0, a.high}) : usual;
}

}  // namespace

const Facts::Known* Facts::find(const Expr& atom) const {
  const auto alike = std::ranges::equal_range(known_, atom->hash, {}, kHashOfAtom);
  const auto found = std::ranges::find_if(alike, [&](const Known& known) { return same(known.atom, atom); });
  return found == alike.end() ? nullptr : &*found;
}

Facts::Known& Facts::entry(const Expr& atom) {
  if (const Known* known = find(atom)) return known_[known - known_.data()];
  return *known_.insert(std::ranges::upper_bound(known_, atom->hash, {}, kHashOfAtom), Known{.atom = atom});
}

Expr Facts::replacement(const Expr& e) const {
  const Known* known = find(e);
  return known ? known->equals : Expr();
}

void Facts::bound(const Expr& var, const Expr& low, const Expr& high) {
  const Expr least = simplify(low);
  const Expr most = high.is(low) ? least : simplify(high);
  Known known{.atom = var, .range = {range(least).low, range(most).high}};
  if (!least->may_wrap && !as_int(least)) known.lows = {least};
  if (!most->may_wrap && !as_int(most)) known.highs = {most};
  entry(var) = std::move(known);
}

void Facts::enter(const Loop& loop) {
  if (const int64_t count = as_int(loop.extent).value_or(0); count > 0) {
    entry(loop.var) = {.atom = loop.var, .range = {0, count - 1}};
    return;
  }
  // A positive product of sizes has positive factors.
  const Polynomial extent(simplify(loop.extent));
  const Exprs factors = extent.terms().size() == 1 ? extent.terms()[0].atoms : Exprs{loop.extent};
  if (factors.size() == 1) {
    assume(loop.extent > 0);
  } else if (std::ranges::all_of(factors, [&](const Expr& factor) { return range(factor).low >= 0; })) {
    for (const Expr& factor : factors) assume(factor > 0);
  }
  bound(loop.var, 0, loop.extent - 1);
}

Facts Facts::inside(std::span<const Loop> loops) const {
  Facts facts = *this;
  for (const Loop& loop : loops) facts.enter(loop);
  return facts;
}

void Facts::define(const Expr& var, const Expr& value) {
  if (var->dtype == DType::I64 && var->lanes == 1) bound(var, value, value);
}

void Facts::assume(const Expr& condition) {
  if (condition->has_load || condition->has_call || condition->lanes != 1 || condition->size > kTooLarge) return;
  if (condition->op == Op::And) {
    assume(condition[0]);
    assume(condition[1]);
    return;
  }
  const Expr c = simplify(condition);
  if (c->op == Op::Const) return;
  if (c->op == Op::And) {
    assume(c);
    return;
  }
  if (is_comparison(c->op) && c[0]->dtype == DType::I64 && !c->may_wrap) {
    const Polynomial gap = Polynomial(c[1]) - Polynomial(c[0]);
    if (c->op == Op::Eq) {
      learn_zero(gap);
    } else if (c->op != Op::Ne) {
      learn_nonnegative(gap - (c->op == Op::Lt ? 1 : 0));
    } else if (proves_nonnegative(gap)) {
      learn_nonnegative(gap - 1);
    } else if (proves_nonnegative(gap * -1)) {
      learn_nonnegative(gap * -1 - 1);
    }
  }
  if (c->op == Op::Not) {
    entry(c[0]).equals = false;
  } else {
    entry(c).equals = true;
  }
}

void Facts::learn_nonnegative(const Polynomial& p) {
  const Expr atom = newest_atom(p);
  if (!atom || p.has_overflowed()) return;
  const auto [factor, rest] = p.split(atom);
  const auto scale = factor.as_constant();
  if (!scale) return;
  const bool from_below = *scale > 0;
  const int64_t size = from_below ? *scale : -*scale;
  const Expr limit = simplify(from_below ? ceil_div((rest * -1).expr(), size) : rest.expr() / size);
  if (limit->may_wrap || limit->newest >= atom->newest) return;
  const Interval limits = range(limit);
  const Interval before = range(atom);
  Known& known = entry(atom);
  known.range =
      before.intersect(from_below ? Interval{limits.low, Interval::kTop} : Interval{Interval::kBottom, limits.high});
  if (!as_int(limit)) (from_below ? known.lows : known.highs).push_back(limit);

  // Pass the bound on to the operands.
  if (atom->op == (from_below ? Op::Min : Op::Max)) {
    for (const Expr& arg : atom->args) {
      if (arg->newest == atom->newest) learn_nonnegative(factor * Polynomial(arg) + rest);
    }
  } else if (atom->op == Op::Div && atom[0]->newest > atom[1]->newest && range(atom[1]).low > 0) {
    const Polynomial gap = Polynomial(atom[0]) - Polynomial(limit) * Polynomial(atom[1]);
    learn_nonnegative(from_below ? gap : Polynomial(atom[1]) - 1 - gap);
  }
}

void Facts::learn_zero(const Polynomial& p) {
  const Expr atom = newest_atom(p);
  if (!atom || p.has_overflowed()) return;
  const auto [factor, rest] = p.split(atom);
  const Expr value = (rest * factor * -1).expr();
  learn_nonnegative(p);
  learn_nonnegative(p * -1);
  if ((factor * factor).as_constant() == 1 && value->newest < atom->newest) entry(atom).equals = value;
}

bool Facts::proves_equal(const Exprs& a, const Exprs& b) const {
  return std::ranges::equal(a, b, [&](const Expr& x, const Expr& y) { return proves_equal(x, y); });
}

Interval Facts::structural_range(const Expr& e) const {
  // Saturation is only a bound if the true value cannot wrap around.
  const auto arithmetic = [&](Interval result) { return e->may_wrap && !result.is_finite() ? Interval{} : result; };
  switch (e->op) {
    case Op::Var: return e->sort == Sort::Size ? Interval{0, kMaxSize} : Interval{};
    case Op::Neg: return arithmetic(range(e[0]) * Interval::point(-1));
    case Op::Add: return arithmetic(range(e[0]) + range(e[1]));
    case Op::Sub: return arithmetic(range(e[0]) + range(e[1]) * Interval::point(-1));
    case Op::Mul: return arithmetic(range(e[0]) * range(e[1]));
    case Op::Div: return floor_divide(range(e[0]), range(e[1]));
    case Op::Mod: return range_of_remainder(range(e[0]), range(e[1]));
    case Op::Min:
    case Op::Max: {
      const Interval a = range(e[0]);
      const Interval b = range(e[1]);
      if (e->op == Op::Min) return {std::min(a.low, b.low), std::min(a.high, b.high)};
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    }
    case Op::Select:
    case Op::If: return range(e[1]).unite(range(e[2]));
    case Op::Check: return range(e[1]);
    case Op::Cast: return range_of_type(e[0]->dtype);
    case Op::Call:
      if (!e->callee && e->text == Service::kCountBlocks) return {0, kMaxSize};
      return !e->callee && e->text == Service::kThreads ? Interval{1, 1 << 16} : Interval{};
    default: return {};
  }
}

Interval Facts::range(const Expr& e) const {
  if (e->op == Op::Const && !is_float(e->dtype) && e->dtype != DType::U64) return Interval::point(e->value.i);
  if (e->dtype != DType::I64 || e->lanes != 1) return range_of_type(e->dtype);
  const Interval result = e->size > kTooLarge ? Interval{} : structural_range(e);
  const Known* known = find(e);
  return known ? result.intersect(known->range) : result;
}

Interval Facts::range(const Polynomial& p) const {
  if (p.has_overflowed()) return {};
  Interval sum = Interval::point(0);
  for (const Term& term : p.terms()) {
    Interval part = Interval::point(term.coefficient);
    for (const Expr& atom : term.atoms) part = part * range(atom);
    sum = sum + part;
  }
  return sum;
}

bool Facts::proves_nonnegative(const Polynomial& p) const {
  int budget = 48;
  return prove(p, budget);
}

bool Facts::prove(const Polynomial& p, int& budget) const {
  const Interval bounds = range(p);
  if (bounds.low >= 0) return true;
  if (bounds.high < 0 || p.has_overflowed() || --budget < 0 || p.terms().size() == 1) return false;
  const Expr atom = newest_atom(p);
  const auto [factor, rest] = p.split(atom);
  return prove_by_bounding(atom, factor, rest, budget);
}

/// Proves `factor * atom + rest >= 0` by putting the atom's worst case in its place.
bool Facts::prove_by_bounding(const Expr& atom, const Polynomial& factor, const Polynomial& rest, int& budget) const {
  const Interval scale = range(factor);
  if (scale.low < 0 && scale.high > 0) return false;
  const bool needs_low = scale.low >= 0;
  const auto holds_at = [&](const Expr& value) {
    return !value->may_wrap && prove(factor * Polynomial(value) + rest, budget);
  };

  if (const Known* known = find(atom); known && std::ranges::any_of(needs_low ? known->lows : known->highs, holds_at))
    return true;
  switch (atom->op) {
    case Op::Min:
    case Op::Max:
      if (needs_low == (atom->op == Op::Min) ? std::ranges::all_of(atom->args, holds_at)
                                             : std::ranges::any_of(atom->args, holds_at)) {
        return true;
      }
      break;
    case Op::Select:
    case Op::If:
      if (holds_at(atom[1]) && holds_at(atom[2])) return true;
      break;
    case Op::Mod:
      if (!needs_low && range(atom[1]).low > 0 && holds_at(atom[1] - 1)) return true;
      break;
    case Op::Div: {
      // With b > 0: a - (b - 1) <= b * (a / b) <= a. And since the sum is an integer, it is enough that it exceeds -1.
      const Polynomial a(atom[0]);
      const Polynomial b(atom[1]);
      if (range(atom[1]).low > 0 && prove(factor * (needs_low ? a - b + 1 : a) + rest * b + b - 1, budget)) return true;
      break;
    }
    default: break;
  }
  const Interval bounds = range(atom);
  const int64_t worst = needs_low ? bounds.low : bounds.high;
  return worst < kMaxSize && worst > -kMaxSize && holds_at(worst);
}

}  // namespace treadle
