#include "kernels/kernels.h"

#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/contraction.h"
#include "support/bytes.h"

namespace treadle {

Implementation implement(const StagedKernel& group, const IsConstant& is_constant, const Target& target) {
  if (const auto contraction = match_contraction(group, is_constant)) {
    return generate_contraction(group, *contraction, choose_tiling(*contraction, target));
  }
  return {default_schedule(group, target), {}};
}

Work work_of(const StagedKernel& group) {
  Work work{0, 0};
  Expr most_steps = 0;
  for (const Stage& stage : group.stages) {
    const Expr steps = product(extents_of(stage.loops));
    bool has_own_loops = false;
    visit(stage.body, [&](const Stmt& s) { has_own_loops |= s->kind == StmtKind::For; });
    most_steps = max(most_steps, has_own_loops ? kMaxSize : steps);
    if (summed_product(stage)) work.flops = work.flops + steps * 2;
  }
  for (const Buffer& buffer : group.buffers) {
    // A gather touches no more of its table than it has steps.
    work.bytes = work.bytes + min(product(buffer->shape), most_steps) * size_of(buffer->dtype);
  }
  return {Facts().simplify(work.flops), Facts().simplify(work.bytes)};
}

}  // namespace treadle
