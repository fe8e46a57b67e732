#pragma once

#include <span>

#include "arith/interval.h"
#include "arith/polynomial.h"
#include "ir/stmt.h"

namespace treadle {

/// What is known in some scope: ranges, equalities and divisibility. Copy it to enter an inner scope.
///
/// A condition only ever teaches something about its newest variable. So facts about a variable never leak to code
/// that runs before that variable has a value.
class Facts {
 public:
  /// Inside the loop: its variable is in range, and so its extent is positive.
  void enter(const Loop& loop);
  Facts inside(std::span<const Loop> loops) const;
  /// `var` has this value, but stays a variable.
  void define(const Expr& var, const Expr& value);
  /// `var` is in [low, high].
  void bound(const Expr& var, const Expr& low, const Expr& high);
  /// Conditions on memory are ignored, since memory can change.
  void assume(const Expr& condition);

  /// An equal expression in a canonical form. It rounds floats exactly as `e` does. It may drop a check whose value
  /// is not needed.
  Expr simplify(const Expr& e) const;
  Exprs simplify(Exprs exprs) const;
  bool proves(const Expr& condition) const { return is_int(simplify(condition), 1); }
  bool proves_equal(const Expr& a, const Expr& b) const { return same(a, b) || proves(eq(a, b)); }
  bool proves_equal(const Exprs& a, const Exprs& b) const;

  /// Constant bounds of an integer expression.
  Interval range(const Expr& e) const;
  Interval range(const Polynomial& p) const;
  /// For a simplified polynomial that cannot wrap. False means only that no proof was found.
  bool proves_nonnegative(const Polynomial& p) const;

  /// What an atom or a condition is known to equal, if anything.
  Expr replacement(const Expr& e) const;

 private:
  struct Known {
    Expr atom;
    Interval range;
    Exprs lows;  ///< Inclusive bounds in older variables.
    Exprs highs;
    Expr equals;
  };

  const Known* find(const Expr& atom) const;
  Known& entry(const Expr& atom);
  void learn_nonnegative(const Polynomial& p);
  void learn_zero(const Polynomial& p);
  Interval structural_range(const Expr& e) const;
  bool prove(const Polynomial& p, int& budget) const;
  bool prove_by_bounding(const Expr& atom, const Polynomial& factor, const Polynomial& rest, int& budget) const;

  std::vector<Known> known_;
};

/// Simplifies every expression with what its enclosing loops and conditions tell, and removes loops that run at most
/// once, decided branches and trivial or unused names.
Stmt simplify(const Stmt& s, const Facts& facts = {});

}  // namespace treadle
