#include "ir/picks.h"

#include "ir/visit.h"

namespace treadle {

Expr as_pick(const Expr& index, const Expr& count) { return clamp(index, 0, count - 1); }

std::optional<PickedMatrix> match_picked_matrix(const Expr& factor) {
  Expr pick;
  visit(factor, [&](const Expr& e) {
    if (e->op == Op::Min && e->dtype == DType::I64 && as_int(e[1]) > 0 && e[0]->op == Op::Max && is_int(e[0][1], 0) &&
        e[0][0]->op == Op::Load)
      pick = e;
  });
  if (!pick) return std::nullopt;
  const Loop matrix{variable("matrix"), pick[1] + 1};
  return PickedMatrix{pick, matrix, rewrite(factor, [&](const Expr& e) { return same(e, pick) ? matrix.var : e; })};
}

}  // namespace treadle
