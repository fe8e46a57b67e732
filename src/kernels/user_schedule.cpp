#include "kernels/user_schedule.h"

#include <algorithm>

#include "ir/visit.h"
#include "kernels/cpu/default_schedule.h"
#include "kernels/gpu/gpu.h"

namespace treadle {

Implementation complete_schedule(Schedule schedule, const ConstantOf& constant_of, const Target& target) {
  std::vector<Preparation> preparations;
  Choices usual;
  const bool is_for_gpu = target.has_gpu() && has_loop(schedule.build().body, is_bound);
  for (size_t i = 0; i < schedule.kernel().stages.size(); ++i) {
    if (!schedule.is_untouched(i)) continue;
    const StagedKernel& whole = schedule.kernel();
    const Stmt code = code_of(whole.stages[i]);
    const Kernel alone = default_schedule({whole.name, free_buffers(code), {}, {whole.stages[i]}}, target);
    const std::vector<Access> writes = writes_of(whole.stages[i].body);
    const auto writes_result = [&](const Stage& stage) {
      return std::ranges::count(writes_of(stage.body), writes[0].buffer, &Access::buffer) > 0;
    };
    const bool is_fixed =
        writes.size() == 1 && std::ranges::count(whole.temporaries, writes[0].buffer) > 0 && alone.scalars.empty() &&
        !has_effects(code) && std::ranges::count_if(whole.stages, writes_result) == 1 &&
        std::ranges::all_of(alone.buffers, [&](const Buffer& b) { return b == writes[0].buffer || constant_of(b); });
    if (is_fixed) schedule.expose(preparations.emplace_back(Preparation{alone, writes[0].buffer}).result);
    schedule.replace_stage(i, is_fixed     ? Stmt()
                              : is_for_gpu ? gpu_default_schedule({.stages = {whole.stages[i]}}, target, usual)
                                           : alone.body);
  }
  Kernel kernel = schedule.build();
  const std::vector<Buffer> used = free_buffers(kernel.body);
  std::erase_if(kernel.buffers,
                [&](const Buffer& buffer) { return constant_of(buffer) && std::ranges::count(used, buffer) == 0; });
  return {std::move(kernel), std::move(preparations)};
}

}  // namespace treadle
