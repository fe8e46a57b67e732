#include "arith/polynomial.h"

#include <algorithm>
#include <numeric>

#include "ir/visit.h"
#include "support/limits.h"

namespace treadle {
namespace {

constexpr size_t kMostTerms = 64;
constexpr size_t kHighestDegree = 2 * kMaxRank;
constexpr int64_t kLowest = std::numeric_limits<int64_t>::min();

bool atom_before(const Expr& a, const Expr& b) { return compare(a, b) < 0; }

/// By the newest atom first, with constants last.
int compare_atoms(const Exprs& a, const Exprs& b) {
  if (a.empty() || b.empty()) return static_cast<int>(a.empty()) - static_cast<int>(b.empty());
  for (size_t i = 1; i <= std::min(a.size(), b.size()); ++i) {
    if (const int order = compare(a[a.size() - i], b[b.size() - i])) return order;
  }
  return static_cast<int>(a.size()) - static_cast<int>(b.size());
}

std::optional<Term> exact_quotient(const Term& term, const Term& divisor) {
  if (term.coefficient == kLowest || term.coefficient % divisor.coefficient != 0) return std::nullopt;
  if (!std::ranges::includes(term.atoms, divisor.atoms, atom_before)) return std::nullopt;
  Term quotient{term.coefficient / divisor.coefficient, {}};
  std::ranges::set_difference(term.atoms, divisor.atoms, std::back_inserter(quotient.atoms), atom_before);
  return quotient;
}

}  // namespace

Polynomial::Polynomial(int64_t constant) { add({constant, {}}); }

Polynomial::Polynomial(Term term) { add(std::move(term)); }

Polynomial::Polynomial(const Expr& e) { add(e, false); }

void Polynomial::add(const Expr& e, bool is_negated) {
  const auto add_scaled = [&](int64_t coefficient, Exprs atoms) {
    has_overflowed_ |= __builtin_mul_overflow(coefficient, is_negated ? -1 : 1, &coefficient);
    add({coefficient, std::move(atoms)});
  };
  switch (e->op) {
    case Op::Const: add_scaled(e->value.i, {}); break;
    case Op::Neg: add(e[0], !is_negated); break;
    case Op::Add:
    case Op::Sub:
      add(e[0], is_negated);
      add(e[1], is_negated != (e->op == Op::Sub));
      break;
    case Op::Mul: {
      Polynomial whole = Polynomial(e[0]) * Polynomial(e[1]);
      has_overflowed_ |= whole.has_overflowed_;
      for (Term& term : whole.terms_) add_scaled(term.coefficient, std::move(term.atoms));
      break;
    }
    default: add_scaled(1, {e});
  }
}

Polynomial Polynomial::scaled(int64_t factor) && {
  for (Term& term : terms_) has_overflowed_ |= __builtin_mul_overflow(term.coefficient, factor, &term.coefficient);
  std::erase_if(terms_, [](const Term& term) { return term.coefficient == 0; });
  return std::move(*this);
}

void Polynomial::add(Term term) {
  if (term.coefficient == 0) return;
  const auto place =
      std::ranges::partition_point(terms_, [&](const Term& t) { return compare_atoms(t.atoms, term.atoms) < 0; });
  if (place == terms_.end() || compare_atoms(place->atoms, term.atoms) != 0) {
    terms_.insert(place, std::move(term));
    return;
  }
  has_overflowed_ |= __builtin_add_overflow(place->coefficient, term.coefficient, &place->coefficient);
  if (place->coefficient == 0) terms_.erase(place);
}

std::optional<int64_t> Polynomial::as_constant() const {
  if (terms_.empty() || terms_[0].atoms.empty()) return constant_term();
  return std::nullopt;
}

int64_t Polynomial::constant_term() const {
  return !terms_.empty() && terms_.back().atoms.empty() ? terms_.back().coefficient : 0;
}

Expr Polynomial::expr() const {
  const auto subtracts = [](const Term& term) { return term.coefficient < 0 && term.coefficient != kLowest; };
  const auto scaled = [](const Term& term, int64_t coefficient) {
    return term.atoms.empty() ? coefficient
           : coefficient == 1 ? product(term.atoms)
                              : product(term.atoms) * coefficient;
  };
  // Start with a term that is added, so that "n - i" does not come out as "i * -1 + n".
  const auto first = std::ranges::find_if_not(terms_, subtracts);
  Expr sum = first == terms_.end() ? Expr(0) : scaled(*first, first->coefficient);
  for (auto term = terms_.begin(); term != terms_.end(); ++term) {
    if (term == first) continue;
    sum = subtracts(*term) ? sum - scaled(*term, -term->coefficient) : sum + scaled(*term, term->coefficient);
  }
  return sum;
}

Polynomial operator+(Polynomial a, Polynomial b) {
  if (a.terms_.size() < b.terms_.size()) std::swap(a, b);
  a.has_overflowed_ |= b.has_overflowed_;
  for (Term& term : b.terms_) a.add(std::move(term));
  return a;
}

Polynomial operator*(Polynomial a, Polynomial b) {
  a.has_overflowed_ = b.has_overflowed_ = a.has_overflowed_ || b.has_overflowed_;
  if (const auto factor = b.as_constant()) return std::move(a).scaled(*factor);
  if (const auto factor = a.as_constant()) return std::move(b).scaled(*factor);
  Polynomial zero;
  zero.has_overflowed_ = a.has_overflowed_;
  const auto as_atom = [&] { return zero + Polynomial::atom(a.expr() * b.expr()); };
  if (std::min(a.terms_.size(), b.terms_.size()) > 1 && a.terms_.size() * b.terms_.size() > kMostTerms)
    return as_atom();
  Polynomial result = zero;
  for (const Term& x : a.terms_) {
    for (const Term& y : b.terms_) {
      if (!x.atoms.empty() && !y.atoms.empty() && x.atoms.size() + y.atoms.size() > kHighestDegree) return as_atom();
      Term term;
      result.has_overflowed_ |= __builtin_mul_overflow(x.coefficient, y.coefficient, &term.coefficient);
      term.atoms.reserve(x.atoms.size() + y.atoms.size());
      std::ranges::merge(x.atoms, y.atoms, std::back_inserter(term.atoms), atom_before);
      result.add(std::move(term));
    }
  }
  return result;
}

Polynomial::Split Polynomial::split(const Expr& atom) const {
  Split result;
  result.factor.has_overflowed_ = result.rest.has_overflowed_ = has_overflowed_;
  for (Term term : terms_) {
    const auto found = std::ranges::find_if(term.atoms, [&](const Expr& each) { return same(each, atom); });
    const bool has_atom = found != term.atoms.end() && term.coefficient != kLowest;
    if (has_atom) term.atoms.erase(found);
    (has_atom ? result.factor : result.rest).add(std::move(term));
  }
  return result;
}

Polynomial::Split Polynomial::divide(const Polynomial& divisor) const {
  if (divisor.terms_.empty()) return {0, *this};
  // Long division by the leading term. Any choice of terms keeps the identity; the last non-constant one is the newest.
  const Term& lead =
      divisor.terms_[divisor.terms_.size() - (divisor.constant_term() && !divisor.as_constant() ? 2 : 1)];
  Split result{0, *this};
  for (size_t step = 0; step < kMostTerms; ++step) {
    Polynomial quotient;
    for (const Term& term : result.rest.terms_) {
      if (auto part = exact_quotient(term, lead)) quotient.add(std::move(*part));
    }
    if (quotient.terms_.empty()) break;
    for (const Term& term : divisor.terms_) result.rest = std::move(result.rest) - quotient * Polynomial(term);
    result.factor = std::move(result.factor) + std::move(quotient);
  }
  result.factor.has_overflowed_ |= result.rest.has_overflowed_;
  return result;
}

Term common_factor(const Term& a, const Term& b) {
  Term common{a.coefficient == kLowest || b.coefficient == kLowest ? 1 : std::gcd(a.coefficient, b.coefficient), {}};
  std::ranges::set_intersection(a.atoms, b.atoms, std::back_inserter(common.atoms), atom_before);
  return common;
}

std::optional<Expr> linear_coefficient(const Expr& e, const Expr& var) {
  const auto [factor, rest] = Polynomial(e).split(var);
  Expr coefficient = factor.expr();
  if (uses(coefficient, var) || uses(rest.expr(), var)) return std::nullopt;
  return coefficient;
}

}  // namespace treadle
