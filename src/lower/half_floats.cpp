#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {
namespace {

Expr to_float32(const Expr& e) {
  if (e->dtype != DType::BF16 || e->op == Op::Const) return cast(DType::F32, e);
  return bitcast(DType::F32, cast(DType::U32, bitcast(DType::U16, e)) << 16);
}

Expr from_float32(DType dtype, const Expr& e) {
  if (dtype != DType::BF16) return cast(dtype, e);
  const Expr bits = bitcast(DType::U32, e);
  const Expr nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return bitcast(DType::BF16, cast(DType::U16, select(ne(e, e), 0x7fc0, nearest_even)));
}

Expr widen(const Expr& e) {
  if (e->op == Op::Cast && (is_half(e->dtype) || is_half(e[0]->dtype))) return from_float32(e->dtype, to_float32(e[0]));
  const bool computes = (e->op >= Op::Neg && e->op <= Op::Fma) || e->op >= Op::ReduceAdd;
  if (!computes || !is_half(e[0]->dtype)) return e;
  Exprs args;
  for (const Expr& arg : e->args) args.push_back(to_float32(arg));
  const Expr result = apply(e->op, std::move(args));
  return is_comparison(e->op) ? result : from_float32(e->dtype, result);
}

}  // namespace

Kernel widen_half_floats(const Kernel& kernel) { return with_body(kernel, rewrite_exprs(kernel.body, widen)); }

}  // namespace treadle
