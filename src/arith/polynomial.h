#pragma once

#include <optional>

#include "ir/expr.h"

namespace treadle {

/// A coefficient times a product of atoms. An atom is any int64 expression that is not a sum or a product.
struct Term {
  int64_t coefficient = 0;
  Exprs atoms;  ///< Sorted.
};

/// An int64 expression as a sum of terms, in a canonical order. Its arithmetic wraps as the IR's does, so it is exact
/// even for data.
class Polynomial {
 public:
  Polynomial() = default;
  Polynomial(int64_t constant);
  explicit Polynomial(Term term);
  /// Multiplies out the sums and products in `e`.
  explicit Polynomial(const Expr& e);
  static Polynomial atom(const Expr& e) { return Polynomial(Term{1, {e}}); }

  /// Terms in older variables come first, which lets outer loops' parts of an index be hoisted. A constant is last.
  const std::vector<Term>& terms() const { return terms_; }
  std::optional<int64_t> as_constant() const;
  int64_t constant_term() const;
  Expr expr() const;
  /// Whether a coefficient overflowed on the way here. It is then right modulo 2^64 only, so its sign says nothing.
  bool has_overflowed() const { return has_overflowed_; }

  friend Polynomial operator+(Polynomial a, Polynomial b);
  friend Polynomial operator-(Polynomial a, Polynomial b) { return std::move(a) + std::move(b).scaled(-1); }
  /// A product too large to multiply out keeps its factors as atoms.
  friend Polynomial operator*(Polynomial a, Polynomial b);

  /// Writes this as `factor * atom + rest`, where no term of `rest` has `atom` as a factor.
  struct Split;
  Split split(const Expr& atom) const;

  /// Writes this as `divisor * factor + rest`, with `factor` taking the terms that divide exactly.
  Split divide(const Polynomial& divisor) const;

 private:
  void add(Term term);
  void add(const Expr& e, bool is_negated);
  Polynomial scaled(int64_t factor) &&;

  std::vector<Term> terms_;
  bool has_overflowed_ = false;
};

struct Polynomial::Split {
  Polynomial factor;
  Polynomial rest;
};

/// The largest term that divides both.
Term common_factor(const Term& a, const Term& b);

/// How much `e` grows when `var` grows by one, if `e` is linear in it.
std::optional<Expr> linear_coefficient(const Expr& e, const Expr& var);

}  // namespace treadle
