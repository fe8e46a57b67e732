#include <algorithm>

#include "kernels/cpu/chain.h"
#include "plan/passes.h"

namespace treadle {
namespace {

/// Whether two kernels may become one, which nothing outside them could tell.
bool may_join(const Step& first, const Step& second, const std::unordered_map<Buffer, int>& users) {
  const auto is_free = [](const KernelStep* kernel) {
    return kernel && !kernel->schedule && !kernel->updates_in_place;
  };
  if (!is_free(first.kernel()) || !is_free(second.kernel()) || first.results.size() != 1) return false;
  const Buffer& image = first.results[0];
  return users.at(image) == 2 && std::ranges::count(second.kernel()->staged.buffers, image) > 0 &&
         first.kernel()->staged.attributes == second.kernel()->staged.attributes;
}

}  // namespace

Plan fuse_tiles(Plan plan, const Target& target) {
  Program& program = plan.program;
  std::unordered_map<Buffer, int> users;
  for (const Step& step : program.steps) {
    for (const Buffer& buffer : buffers_used(step)) ++users[buffer];
  }
  for (const Buffer& output : program.outputs) ++users[output];
  for (const auto& [buffer, alias] : program.aliases) {
    ++users[buffer];
    ++users[alias.host];
  }

  std::vector<Step> steps;
  for (Step& step : program.steps) {
    if (!steps.empty() && may_join(steps.back(), step, users)) {
      const KernelStep& producer = *steps.back().kernel();
      KernelStep& consumer = *step.kernel();
      std::vector<StagedKernel> chain = producer.layers();
      chain.push_back(consumer.staged);
      if (gains_as_chain(chain, target)) {
        consumer.chain = std::move(chain);
        std::ranges::copy(producer.staged.buffers, std::back_inserter(consumer.staged.buffers));
        std::erase(consumer.staged.buffers, steps.back().results[0]);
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
