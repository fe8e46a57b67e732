#include "kernels/match/strides.h"

#include <algorithm>

#include "arith/estimate.h"
#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {

constexpr int64_t kUnknownStride = 64;

Exprs offsets_in(const Stmt& code, std::span<const Loop> loops) {
  Exprs offsets;
  for (const auto& accesses : {reads_of(code), writes_of(code)}) {
    for (const Access& access : accesses) offsets.push_back(offset_in(access.buffer, access.indices));
  }
  return Facts().inside(loops).simplify(offsets);
}

int64_t estimate_stride(const Expr& offset, const Loop& loop) {
  const Expr step = Polynomial(Substitution(loop.var, 1)(offset) - Substitution(loop.var, 0)(offset)).expr();
  // Guesses at two loaded values would cancel, though the step between them can be anything.
  return step->has_load ? kUnknownStride : std::abs(estimate(step));
}

std::vector<Loop> sorted_by_stride(std::vector<Loop> loops, const Expr& offset) {
  std::ranges::stable_sort(loops, std::greater(), [&](const Loop& loop) { return estimate_stride(offset, loop); });
  return loops;
}

bool is_contiguous(const Loop& outer, const Loop& inner, const Exprs& offsets) {
  const Substitution merged({outer.var, inner.var}, {0, outer.var * inner.extent + inner.var});
  return std::ranges::all_of(offsets,
                             [&](const Expr& offset) { return Polynomial(offset - merged(offset)).terms().empty(); });
}

bool are_one_run(const Loop& outer, const Loop& inner, const Stmt& code, std::span<const Loop> loops) {
  const Stmt without_indices = rewrite_accesses(code, [](const Access& a) { return Access{a.buffer, {}}; });
  return !uses(without_indices, outer.var) && !uses(without_indices, inner.var) &&
         is_contiguous(outer, inner, offsets_in(code, loops));
}

Expr copied_load(const Stage& stage) {
  if (stage.body->kind != StmtKind::Store) return {};
  const Expr& value = stage.body->args[0];
  const Expr& read = value->op == Op::Cast ? value[0] : value;
  return read->op == Op::Load && loads_in(read).size() == 1 && !read->has_check && !read->has_call ? read : Expr();
}

}  // namespace treadle
