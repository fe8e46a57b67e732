#include "kernels/cpu/chain.h"
#include "kernels/cpu/cpu.h"
#include "kernels/gpu/gpu.h"
#include "kernels/user_schedule.h"
#include "plan/generic.h"
#include "plan/passes.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Steps that get the same code.
struct Family {
  std::vector<const GenericWork*> members;
  Implementation implementation;
  Choices choices;
};

void implement_on_cpu(const std::vector<StagedKernel>& layers, const ConstantOf& constant_of,
                      const Selection& selection, Implementation& code, Choices& made) {
  const auto generate = [&](Choices& choices) {
    code = layers.size() > 1 ? implement_chain(layers, constant_of, selection.target, choices)
                             : implement_for_cpu(layers[0], constant_of, selection.target, choices);
  };
  if (!selection.tune) return generate(made);
  made = selection.tune(layers, generate, [&] { return code.kernel; });
}

/// False if the kernel is for the CPU.
bool implement_on_gpu(KernelStep& kernel, const ConstantOf& constant_of, const Selection& selection) {
  std::optional<Implementation> code;
  const auto generate = [&](Choices& choices) {
    code = implement_for_gpu(kernel.staged, constant_of, selection.target, choices);
    if (!code && !choices.wanted.empty()) fail("with these picks, the kernel does not fit the GPU");
    if (!code) choices.knobs.clear();
  };
  if (selection.tune) {
    kernel.choices = selection.tune({&kernel.staged, 1}, generate, [&] { return code->kernel; });
  } else {
    generate(kernel.choices);
  }
  if (code) kernel.implementation = std::move(*code);
  return code.has_value();
}

/// For a user's schedule, and for every kernel of a model that has a GPU.
void select_alone(KernelStep& kernel, const ConstantOf& constant_of, const Selection& selection) {
  const Target& target = selection.target;
  if (kernel.schedule) {
    kernel.implementation = complete_schedule(*kernel.schedule, constant_of, target);
    kernel.choices = kernel.schedule->choices;
  } else if (implement_on_gpu(kernel, constant_of, selection)) {
    kernel.is_on_gpu = true;
  } else {
    implement_on_cpu({kernel.staged}, constant_of, selection, kernel.implementation, kernel.choices);
  }
  kernel.implementation.work = work_of(kernel.staged, kernel.implementation.work);
  // A user's own loops may be bound to a GPU.
  kernel.is_on_gpu |= target.has_gpu() && has_loop(kernel.implementation.kernel.body, is_bound);
}

}  // namespace

Plan select_kernels(Plan plan, const Selection& selection) {
  const ConstantOf constant_of = plan.constant_of();
  const auto is_generic = [&](const KernelStep& kernel) { return !kernel.schedule && !selection.target.has_gpu(); };
  std::vector<KernelStep> kernels;
  for_each_step(plan.program, [&](const Step& step) {
    if (step.kernel()) kernels.push_back(*step.kernel());
  });
  std::vector<std::optional<GenericWork>> works(kernels.size());
  selection.for_each(kernels.size(), [&](size_t i) {
    if (is_generic(kernels[i])) {
      works[i].emplace(kernels[i], constant_of);
    } else {
      select_alone(kernels[i], constant_of, selection);
    }
  });

  std::vector<Family> families;
  std::vector<size_t> family_of(kernels.size());
  std::unordered_map<std::string, size_t> by_key;
  for (size_t i = 0; i < kernels.size(); ++i) {
    if (!works[i]) continue;
    const bool may_share = selection.shares_code && !works[i]->key().empty();
    family_of[i] = may_share ? by_key.try_emplace(works[i]->key(), families.size()).first->second : families.size();
    if (family_of[i] == families.size()) families.emplace_back();
    families[family_of[i]].members.push_back(&*works[i]);
  }
  selection.for_each(families.size(), [&](size_t i) {
    auto& [members, implementation, choices] = families[i];
    const std::vector<StagedKernel> layers = members[0]->layers_for(members);
    implement_on_cpu(layers, constant_of, selection, implementation, choices);
    implementation.work = work_of(layers.back(), implementation.work);
  });

  size_t next = 0;
  for_each_step(plan.program, [&](Step& step) {
    if (!step.kernel()) return;
    const size_t i = next++;
    KernelStep& kernel = *step.kernel() = std::move(kernels[i]);
    if (!works[i]) return;
    const Family& family = families[family_of[i]];
    kernel.implementation = family.implementation;
    kernel.choices = family.choices;
    kernel.arguments = works[i]->arguments_for(*family.members[0], family.implementation);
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
