#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {

Kernel unroll_loops(const Kernel& kernel) {
  return with_body(kernel, rewrite(kernel.body, [](const Stmt& s) {
                     if (s->kind != StmtKind::For || s->loop_kind != LoopKind::Unrolled) return s;
                     Stmts copies;
                     for (int64_t i = 0; i < s->args[0]->value.i; ++i)
                       copies.push_back(Substitution(s->var, i)(s->body[0]));
                     return block(copies);
                   }));
}

}  // namespace treadle
