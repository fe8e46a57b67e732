#include "ir/dot.h"
#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {

Kernel spell_out_dots(const Kernel& kernel, const Target& target) {
  // A test's target may have wider vectors than its CPU does.
  const int cpu_lanes = find_target(target.name).lanes();
  return with_body(kernel, rewrite_exprs(kernel.body, [&](const Expr& e) {
                     if (e->op != Op::Dot) return e;
                     return e->lanes == cpu_lanes && target.feature_for(instruction_of(e)) ? e : spelled_out(e);
                   }));
}

}  // namespace treadle
