#include "plan/passes.h"

namespace treadle {
namespace {

/// Whether two kernels may become one, which nothing outside them could tell.
bool may_join(const Step& first, const Step& second, const Program& program,
              const std::unordered_map<Buffer, int>& users) {
  const KernelStep* producer = first.kernel();
  const KernelStep* consumer = second.kernel();
  if (!producer || !consumer || producer->bands || producer->schedule || consumer->schedule) return false;
  return first.results.size() == 1 && users.at(first.results[0]) == 2 && !program.aliases.contains(first.results[0]) &&
         producer->staged.attributes == consumer->staged.attributes;
}

}  // namespace

Plan fuse_tiles(Plan plan, const Target& target) {
  Program& program = plan.program;
  std::unordered_map<Buffer, int> users;
  for (const Step& step : program.steps) {
    for (const Buffer& buffer : buffers_used(step)) ++users[buffer];
  }
  for (const Buffer& output : program.outputs) ++users[output];

  std::vector<Step> steps;
  for (Step& step : program.steps) {
    if (!steps.empty() && may_join(steps.back(), step, program, users)) {
      const KernelStep& producer = *steps.back().kernel();
      const Buffer& image = steps.back().results[0];
      KernelStep& consumer = *step.kernel();
      consumer.bands = plan_bands(producer.staged, image, consumer.staged, target);
      if (consumer.bands) {
        std::ranges::copy(producer.staged.buffers, std::back_inserter(consumer.staged.buffers));
        std::erase(consumer.staged.buffers, image);
        consumer.sources.insert(consumer.sources.begin(), producer.sources.begin(), producer.sources.end());
        steps.pop_back();
      }
    }
    steps.push_back(std::move(step));
  }
  program.steps = std::move(steps);
  return plan;
}

}  // namespace treadle
