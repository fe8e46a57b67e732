#include "ir/visit.h"
#include "plan/passes.h"

namespace treadle {

Plan plan_weights(Plan plan) {
  const auto add_if_constant = [&](const Buffer& buffer) {
    if (plan.constants.contains(buffer)) plan.weight_offsets[buffer] = plan.weights.add(plan.constants.at(buffer));
  };
  for_each_step(plan.program, [&](const Step& step) {
    if (step.as<Bind>()) std::ranges::for_each(buffers_used(step), add_if_constant);
    if (!step.kernel()) return;

    const Implementation& implementation = step.kernel()->implementation;
    const Arguments& argument = step.kernel()->arguments;
    for (const auto& [buffer, table] : implementation.tables)
      plan.weight_offsets[buffer] = plan.weights.add(std::make_shared<const Tensor>(table));
    for (const Preparation& preparation : implementation.preparations) {
      std::vector<Weights::Operand> operands;
      for (const Buffer& buffer : preparation.kernel.buffers) {
        if (buffer == preparation.result) {
          operands.emplace_back(nullptr);
        } else if (plan.constants.contains(argument(buffer))) {
          operands.emplace_back(plan.constants.at(argument(buffer)));
        } else {
          operands.emplace_back(plan.weight_offsets.at(argument(buffer)));
        }
      }
      plan.weight_offsets[argument(preparation.result)] = plan.weights.add(preparation, operands);
    }
    for (const Buffer& buffer : implementation.kernel.buffers) add_if_constant(argument(buffer));
  });
  return plan;
}

}  // namespace treadle
