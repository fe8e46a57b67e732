#pragma once

// What a mask or a gate discards, as conditions that can be computed without the discarded work.

#include "passes/skipping/editor.h"

namespace treadle {

/// An attention over standard variables, so that the conditions of different layers can be compared.
struct StandardAttention : routines::Attention {
  StandardAttention(const routines::Attention& attention, const Editor& editor);

  /// The heads, the query and the key.
  std::vector<Loop> pairs;
  Facts facts;
};

/// What an attention's mask does to each pair of a query and a key. A key that is hidden gets no weight, as long as its
/// query has one that is visible. A key may be neither.
struct Mask {
  Exprs hidden;  ///< Any one of these hides the key.
  Expr visible;
};
/// A key counts as hidden if the mask adds `limit` or less to its logit.
Mask mask_of(const StandardAttention& attention, double limit, const Editor& editor);

/// A condition under which `e` is the same whatever finite value `read` has: a factor is zero, or a selection takes its
/// other side. The condition is made of the parts of `e` that `is_known` accepts.
Expr discarded_where(const Expr& e, const Expr& read, const std::function<bool(const Expr&)>& is_known);

/// Whether a condition is false both if all the floats that it reads or converts are 0, and if they are 1.
bool fails_for_flags(const Expr& condition);

Expr any_of(const Exprs& conditions);

}  // namespace treadle
