#include "plan/plan.h"

#include "ir/visit.h"

namespace treadle {

ConstantOf Plan::constant_of() const {
  return [this](const Buffer& buffer) { return constants.contains(buffer) ? constants.at(buffer).get() : nullptr; };
}

std::vector<Buffer> buffers_used(const Step& step) {
  if (const KernelStep* kernel = step.kernel()) return kernel->staged.buffers;
  std::vector<Buffer> used;
  if (const auto* bind = step.as<Bind>()) {
    for (const Expr& read : loads_in(bind->value)) used.push_back(read->buffer);
  }
  if (const auto* repeat = step.as<RepeatOf<Program>>()) {
    for (const Value& initial : repeat->initial) used.push_back(initial.buffer);
  }
  for (const auto& body : step.definition.bodies()) {
    for (const Step& inner : body->steps) std::ranges::copy(buffers_used(inner), std::back_inserter(used));
  }
  return used;
}

void for_each_step(Program& program, const std::function<void(Step&)>& visitor) {
  for (Step& step : program.steps) {
    visitor(step);
    step.definition.rewrite_bodies([&](Program body) {
      for_each_step(body, visitor);
      return body;
    });
  }
}

}  // namespace treadle
