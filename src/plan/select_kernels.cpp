#include "kernels/cpu/cpu.h"
#include "kernels/gpu/gpu.h"
#include "kernels/user_schedule.h"
#include "plan/passes.h"

namespace treadle {
namespace {

void select_for_cpu(KernelStep& kernel, const ConstantOf& constant_of, const Selection& selection) {
  const auto generate = [&](Choices& choices) {
    kernel.implementation =
        kernel.bands ? implement_bands(*kernel.bands, constant_of, selection.target, selection.precision, choices)
                     : implement_for_cpu(kernel.staged, constant_of, selection.target, selection.precision, choices);
  };
  if (!selection.tune) return generate(kernel.choices);
  std::vector<const StagedKernel*> parts = {&kernel.staged};
  if (kernel.bands) parts.push_back(&kernel.bands->producer);
  kernel.choices = selection.tune(parts, generate, [&] { return kernel.implementation.kernel; });
}

void select(KernelStep& kernel, const ConstantOf& constant_of, const Selection& selection) {
  const Target& target = selection.target;
  if (kernel.schedule) {
    kernel.implementation = complete_schedule(*kernel.schedule, constant_of, target);
    kernel.choices = kernel.schedule->choices;
  } else if (auto for_gpu = target.has_gpu() ? implement_for_gpu(kernel.staged, constant_of, target) : std::nullopt) {
    kernel.implementation = std::move(*for_gpu);
    kernel.is_on_gpu = true;
  } else {
    select_for_cpu(kernel, constant_of, selection);
  }
  // A user's own loops may be bound to a GPU.
  kernel.is_on_gpu |= target.has_gpu() && has_loop(kernel.implementation.kernel.body, is_bound);
}

}  // namespace

Plan select_kernels(Plan plan, const Selection& selection) {
  for_each_step(plan.program, [&](Step& step) {
    if (!step.kernel()) return;
    if (selection.before_each) selection.before_each();
    select(*step.kernel(), plan.constant_of(), selection);
  });
  return plan;
}

Plan place_on_devices(Plan plan, const Target& target) {
  for_each_step(plan.program, [&](Step& step) {
    if (KernelStep* kernel = step.kernel(); kernel && kernel->is_on_gpu)
      kernel->is_on_gpu = fits_gpu(kernel->implementation.kernel, target);
  });
  return plan;
}

}  // namespace treadle
