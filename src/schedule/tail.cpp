#include "schedule/tail.h"

#include <algorithm>

#include "arith/polynomial.h"
#include "ir/visit.h"

namespace treadle {

Expr holds_throughout(const Expr& guard, std::span<const Loop> tile) {
  const Exprs vars = vars_of(tile);
  if (!uses_any(guard, vars)) return guard;
  if (guard->op == Op::And) {
    const Expr left = holds_throughout(guard[0], tile);
    const Expr right = holds_throughout(guard[1], tile);
    return left && right ? left & right : Expr();
  }
  if ((guard->op != Op::Lt && guard->op != Op::Le) || guard[0]->dtype != DType::I64) return {};

  // A linear guard comes closest to failing at one corner of the tile.
  Substitution worst;
  Substitution best;
  for (const Loop& loop : tile) {
    const auto step = as_int(linear_coefficient(guard[0] - guard[1], loop.var).value_or(Expr()));
    if (!step || uses_any(loop.extent, vars)) return {};
    worst.set(loop.var, *step > 0 ? loop.extent - 1 : 0);
    best.set(loop.var, *step > 0 ? 0 : loop.extent - 1);
  }
  // An index that holds data may overflow on the way to that corner, so the opposite one is tested too.
  const bool may_wrap =
      std::ranges::any_of(guard->args, [&](const Expr& side) { return side->may_wrap && uses_any(side, vars); });
  return may_wrap ? worst(guard) & best(guard) : worst(guard);
}

}  // namespace treadle
