#include "arith/estimate.h"

#include <algorithm>
#include <numeric>

#include "ir/visit.h"

namespace treadle {
namespace {

/// The one guess at a size that is known only at run time.
constexpr int64_t kTypicalSize = 64;

/// Forking and joining costs about a microsecond, in which vector code does about this many scalar operations.
constexpr int64_t kWorkPerThread = 1 << 15;

int64_t operations_in(const Expr& e) {
  if (e->buffer) return 1;
  int64_t count = e->op >= Op::Exp && e->op <= Op::Cos ? 12 : !e->args.empty();
  for (const Expr& arg : e->args) count += operations_in(arg);
  return count;
}

/// Takes loaded values and the variables in `unknown` out of a size.
Expr guess(const Expr& size, const Substitution& unknown) {
  return rewrite(unknown(size), [](const Expr& e) {
    return e->has_load || e->has_call || e->has_check ? number(e->dtype, kTypicalSize) : e;
  });
}

Expr work_with(const Stmt& s, Substitution& inner) {
  if (s->var) inner.set(s->var, s->kind == StmtKind::Let ? guess(s->args[0], inner) : Expr(0));
  Expr work = s->body.empty() && !s->args.empty() ? 1 + operations_in(s->args[0]) : 0;
  for (const Stmt& child : s->body) work = work + work_with(child, inner);
  return s->kind == StmtKind::For ? work * guess(s->args[0], inner) : work;
}

}  // namespace

int64_t estimate(const Expr& size) {
  const auto typical = [](const Expr& e) {
    return e->op == Op::Var || e->has_load || e->has_call ? number(e->dtype, kTypicalSize) : e;
  };
  return as_int(rewrite(size, typical)).value_or(kTypicalSize);
}

int64_t likely_extent(const Expr& extent) { return as_int(extent).value_or(kTypicalSize); }

std::vector<int> storage_order(const Buffer& buffer) {
  std::vector<int> order(buffer->shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return estimate(buffer->strides[axis]); });
  return order;
}

Expr work_in(const Stmt& s) {
  Substitution inner;
  return work_with(s, inner);
}

Expr grain_for(const Expr& work) { return kWorkPerThread / max(work, 1) + 1; }

}  // namespace treadle
