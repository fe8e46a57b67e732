#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {
namespace {

Stmt fuse_in_store(const Stmt& s) {
  if (s->kind != StmtKind::Store) return s;
  const Expr& sum = s->args[0];
  if (sum->op != Op::Add || sum[1]->op != Op::Mul || sum[0]->buffer != s->buffer || !is_float(sum->dtype) ||
      is_half(sum->dtype))
    return s;
  return store(s->buffer, indices_of(s), fma(sum[1][0], sum[1][1], sum[0]));
}

}  // namespace

Kernel fuse_multiply_adds(const Kernel& kernel) {
  return with_body(kernel, rewrite(kernel.body, [](const Stmt& s) {
                     return s->kind == StmtKind::For && s->mark == LoopMark::Reduction ? rewrite(s, fuse_in_store) : s;
                   }));
}

}  // namespace treadle
