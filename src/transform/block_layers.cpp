#include <algorithm>

#include "transform/program.h"

namespace treadle {

Program block_layers(Program program, const Target& target) {
  std::unordered_map<Buffer, int> uses;
  for (const Step& step : program.steps) for_each_use(step, [&](const Buffer& buffer) { ++uses[buffer]; });
  for (const Buffer& output : program.outputs) ++uses[output];
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    auto* second = std::get_if<Group>(&step);
    const Group* first = steps.empty() ? nullptr : std::get_if<Group>(&steps.back());
    if (first && second && !first->bands && first->results.size() == 1 && uses.at(first->results[0]) == 2 &&
        !program.placements.contains(first->results[0]) && first->kernel.attributes == second->kernel.attributes) {
      second->bands = plan_bands(first->kernel, first->results[0], second->kernel, target);
    }
    if (second && second->bands) {
      std::vector<Buffer>& buffers = second->kernel.buffers;
      buffers.insert(buffers.end(), first->kernel.buffers.begin(), first->kernel.buffers.end());
      std::erase(buffers, first->results[0]);
      second->sources.insert(second->sources.begin(), first->sources.begin(), first->sources.end());
      steps.pop_back();
    }
    steps.push_back(std::move(step));
  }
  program.steps = std::move(steps);
  return program;
}

}  // namespace treadle
