#include "kernels/implementation.h"

#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/match/reduction.h"
#include "support/limits.h"

namespace treadle {

Kernel kernel_for(const StagedKernel& staged, const Stmt& body) {
  const Stmt simple = simplify(body);
  return make_kernel(staged.name, free_buffers(simple), simple, staged.attributes);
}

Preparation preparation_for(const StagedKernel& staged, const Buffer& result, const Stmt& code) {
  return {kernel_for({.name = staged.name + "." + result->name}, code), result};
}

Work work_of(const StagedKernel& staged, const Work& known) {
  Work work{0, 0};
  Expr most_steps = 0;
  for (const Stage& stage : staged.stages) {
    Expr steps = 1;
    for (const Loop& loop : stage.loops)
      steps = steps * (loop.extent->has_load || uses_any(loop.extent, vars_of(stage.loops)) ? 1 : loop.extent);
    most_steps = max(most_steps, has_loop(stage.body) ? kMaxSize : steps);
    if (summed_product(stage)) work.flops = work.flops + steps * 2;
    // With bounds, the work depends on the data.
    if (const auto* a = stage.as<routines::Attention>(); a && !a->end_key && !a->query_count)
      work.flops = work.flops + steps * a->key.extent * (a->head_dim.extent + a->value_dim.extent) * 2;
  }
  for (const Buffer& buffer : staged.buffers) {
    // A gather touches no more of its table than it has steps.
    work.bytes = work.bytes + min(product(buffer->shape), most_steps) * size_of(buffer->dtype);
  }
  return {known.flops ? known.flops : Facts().simplify(work.flops),
          known.bytes ? known.bytes : Facts().simplify(work.bytes)};
}

}  // namespace treadle
