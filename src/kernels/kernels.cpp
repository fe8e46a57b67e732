#include "kernels/kernels.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/visit.h"
#include "kernels/arithmetic.h"
#include "kernels/gpu.h"
#include "kernels/routines.h"
#include "kernels/vectors.h"
#include "ops/attention.h"
#include "support/bytes.h"

namespace treadle {

namespace {

Kernel generate_routine(const StagedKernel& group, const Target& target, Choices& choices) {
  Builder b;
  const Routine& given = *group.stages[0].routine;
  const Routine routine = given.kind == Routine::Kind::Attention ? given : flattened(b, given);
  switch (routine.kind) {
    case Routine::Kind::Attention:
      generate_attention(b, routine, default_schedule(group, target).body, target, choices);
      break;
    case Routine::Kind::PackMask: generate_pack_mask(b, routine, target); break;
    case Routine::Kind::Compact: generate_compaction(b, routine, target); break;
    case Routine::Kind::Scan: generate_scan(b, routine, target); break;
    case Routine::Kind::Rank: generate_rank(b, routine, target); break;
    default: generate_suppression(b, routine, target); break;
  }
  return make_kernel(group.name, group.buffers, simplify(b.finish()), group.attributes);
}

}  // namespace

Kernel kernel_for(const StagedKernel& group, const Stmt& body) {
  const Stmt simple = simplify(body);
  return make_kernel(group.name, free_buffers(simple), simple, group.attributes);
}

Implementation implement(const StagedKernel& group, const ConstantOf& constant_of, const Target& target,
                         Precision precision, Choices& choices) {
  if (const auto& routine = group.stages[0].routine; routine && routine->kind != Routine::Kind::SparseProduct)
    return {generate_routine(group, target, choices)};
  if (auto sparse = generate_sparse_product(group, constant_of, target, choices)) return std::move(*sparse);
  if (auto winograd = generate_winograd(group, constant_of, target, choices)) return std::move(*winograd);
  if (const auto contraction = match_contraction(group, constant_of)) {
    const Method method = choose_method(*contraction, constant_of, target, precision);
    const Tiling tiling = choose_tiling(*contraction, method, target, choices);
    return generate_contraction(group, *contraction, arithmetic_of(*contraction, method, tiling, constant_of), tiling);
  }
  if (auto window = generate_window(group, target, choices)) return {std::move(*window), {}};
  if (auto transpose = generate_transpose(group, target)) return {std::move(*transpose), {}};
  return {default_schedule(group, target), {}};
}

Implementation implement(Schedule schedule, const ConstantOf& constant_of, const Target& target) {
  std::vector<Preparation> preparations;
  const bool is_for_gpu = target.has_gpu() && has_loop(schedule.build().body, is_bound);
  for (size_t i = 0; i < schedule.kernel().stages.size(); ++i) {
    if (!schedule.is_untouched(i)) continue;
    const StagedKernel& whole = schedule.kernel();
    const Stmt code = code_of(whole.stages[i]);
    const Kernel alone = default_schedule({whole.name, free_buffers(code), {}, {whole.stages[i]}}, target);
    const std::vector<Access> writes = writes_of(whole.stages[i].body);
    const bool is_fixed =
        writes.size() == 1 && std::ranges::count(whole.temporaries, writes[0].buffer) > 0 && alone.scalars.empty() &&
        !has_effects(code) &&
        std::ranges::all_of(alone.buffers, [&](const Buffer& b) { return b == writes[0].buffer || constant_of(b); });
    if (is_fixed) schedule.expose(preparations.emplace_back(Preparation{alone, writes[0].buffer}).result);
    schedule.replace_stage(i, is_fixed     ? Stmt()
                              : is_for_gpu ? gpu_default_schedule({.stages = {whole.stages[i]}})
                                           : alone.body);
  }
  Kernel kernel = schedule.build();
  const std::vector<Buffer> used = free_buffers(kernel.body);
  std::erase_if(kernel.buffers,
                [&](const Buffer& buffer) { return constant_of(buffer) && std::ranges::count(used, buffer) == 0; });
  return {std::move(kernel), std::move(preparations)};
}

Work work_of(const StagedKernel& group) {
  Work work{0, 0};
  Expr most_steps = 0;
  for (const Stage& stage : group.stages) {
    Expr steps = 1;
    for (const Loop& loop : stage.loops)
      steps = steps * (loop.extent->has_load || uses_any(loop.extent, vars_of(stage.loops)) ? 1 : loop.extent);
    most_steps = max(most_steps, has_loop(stage.body) ? kMaxSize : steps);
    if (summed_product(stage)) work.flops = work.flops + steps * 2;
    if (stage.routine && stage.routine->kind == Routine::Kind::Attention) {
      const ops::Attention a(*stage.routine);
      work.flops = work.flops + steps * a.key.extent * (a.depth.extent + a.width.extent) * 2;
    }
  }
  for (const Buffer& buffer : group.buffers) {
    // A gather touches no more of its table than it has steps.
    work.bytes = work.bytes + min(product(buffer->shape), most_steps) * size_of(buffer->dtype);
  }
  return {Facts().simplify(work.flops), Facts().simplify(work.bytes)};
}

}  // namespace treadle
