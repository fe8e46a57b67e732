#include "graph/picture.h"

#include <algorithm>

#include "plan/plan.h"
#include "support/text.h"

namespace treadle {

std::string picture_of(const Program& program) {
  // The parts of a concatenation or of a padded image are written in their places, so to read it is to read them.
  std::unordered_map<Buffer, std::vector<Buffer>> parts;
  for (const auto& [buffer, alias] : program.aliases) {
    if (alias.kind == Alias::Kind::Part) parts[alias.host].push_back(buffer);
  }
  const auto with_parts = [&](std::vector<Buffer> buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (parts.contains(buffers[i])) std::ranges::copy(parts.at(buffers[i]), std::back_inserter(buffers));
    }
    return buffers;
  };

  Dataflow flow;
  for (const Buffer& input : program.inputs) flow.add_input(input);
  for (const Step& step : program.steps) {
    if (step.results.empty()) continue;
    Box box{Box::Kind::Heavy, step.as<BranchOf<Program>>() ? "if" : "loop"};
    if (const KernelStep* kernel = step.kernel()) {
      const bool folds = std::ranges::any_of(kernel->staged.stages, [](const Stage& s) { return s.init || s.routine; });
      box = {folds ? Box::Kind::Heavy : Box::Kind::Light, kernel->staged.name, {}, join(kernel->sources)};
      if (!kernel->sources.empty()) box.lines.push_back(kernel->sources.back());
    }
    flow.add(std::move(box), with_parts(buffers_used(step)), step.results);
  }
  for (const Buffer& output : program.outputs) flow.add({Box::Kind::Port, output->name}, with_parts({output}), {});
  return flow.svg();
}

}  // namespace treadle
