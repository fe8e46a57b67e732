#include "kernels/strides.h"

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

}  // namespace treadle
