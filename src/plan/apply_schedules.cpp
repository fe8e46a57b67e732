#include <algorithm>
#include <ranges>

#include "plan/passes.h"
#include "support/text.h"

namespace treadle {
namespace {

bool contains(const std::vector<Buffer>& buffers, const Buffer& buffer) {
  return std::ranges::count(buffers, buffer) > 0;
}

/// For each step, the kernel that it may become a part of: its own, or that of the only reader of a helper.
std::vector<size_t> find_hosts(const Program& program) {
  std::unordered_map<Buffer, std::vector<size_t>> users;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    for (const Buffer& buffer : buffers_used(program.steps[i])) users[buffer].push_back(i);
  }

  std::vector<size_t> hosts(program.steps.size());
  size_t end_of_kernels = hosts.size();
  for (size_t i = hosts.size(); i-- > 0;) {
    hosts[i] = i;
    const KernelStep* helper = program.steps[i].kernel();
    if (!helper) end_of_kernels = i;
    if (!helper || !helper->is_helper) continue;
    std::set<size_t> readers;
    for (const Buffer& result : program.steps[i].results) {
      // An output, or a part of a concatenation, has to reach its memory.
      if (contains(program.outputs, result) || program.aliases.contains(result)) readers.insert(hosts.size());
      for (size_t user : users[result]) {
        if (user != i) readers.insert(hosts[user]);
      }
    }
    if (readers.size() != 1 || *readers.begin() >= end_of_kernels) continue;
    const KernelStep& host = *program.steps[*readers.begin()].kernel();
    if (!host.is_hook && (helper->plain.attributes.empty() || helper->plain.attributes == host.plain.attributes))
      hosts[i] = *readers.begin();
  }
  return hosts;
}

/// `host`, with these helpers' stages before its own, and their results as temporaries.
KernelStep merge(KernelStep host, const std::vector<const Step*>& helpers) {
  StagedKernel& kernel = host.plain;
  for (const Step* step : helpers | std::views::reverse) {
    const KernelStep& helper = *step->kernel();
    const StagedKernel& own = helper.plain;
    kernel.stages.insert(kernel.stages.begin(), own.stages.begin(), own.stages.end());
    kernel.temporaries.insert(kernel.temporaries.end(), own.temporaries.begin(), own.temporaries.end());
    kernel.temporaries.insert(kernel.temporaries.end(), step->results.begin(), step->results.end());
    std::ranges::copy_if(own.buffers, std::back_inserter(kernel.buffers),
                         [&](const Buffer& b) { return !contains(kernel.buffers, b); });
    host.sources.insert(host.sources.begin(), helper.sources.begin(), helper.sources.end());
  }
  std::erase_if(kernel.buffers, [&](const Buffer& buffer) { return contains(kernel.temporaries, buffer); });

  std::set<std::string> names;
  for (Stage& stage : kernel.stages | std::views::reverse)
    stage.name = unique_name(stage.name, [&](const std::string& name) { return names.insert(name).second; });
  kernel.name = kernel.stages.back().name;
  host.staged = kernel;
  return host;
}

Program with_schedules(Program program, const std::function<void(Schedule&)>& schedule) {
  const std::vector<size_t> hosts = find_hosts(program);
  std::vector<Step>& steps = program.steps;
  std::vector<std::vector<const Step*>> helpers(steps.size());
  for (size_t i = 0; i < steps.size(); ++i) {
    steps[i].definition.rewrite_bodies([&](const Program& body) { return with_schedules(body, schedule); });
    if (hosts[i] != i) helpers[hosts[i]].push_back(&steps[i]);
    if (!steps[i].kernel() || hosts[i] != i || steps[i].kernel()->is_hook) continue;

    KernelStep merged = merge(*steps[i].kernel(), helpers[i]);
    schedule(merged.schedule.emplace(merged.plain));
    if (merged.schedule->is_changed()) steps[i].definition = std::move(merged);
  }

  std::vector<Step> kept;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (hosts[i] == i || !steps[hosts[i]].kernel()->schedule) kept.push_back(steps[i]);
  }
  steps = std::move(kept);
  return program;
}

}  // namespace

Plan apply_schedules(Plan plan, const std::function<void(Schedule&)>& schedule) {
  plan.program = with_schedules(std::move(plan.program), schedule);
  return plan;
}

}  // namespace treadle
