#include <algorithm>

#include "support/text.h"
#include "transform/program.h"

namespace treadle {
namespace {

bool contains(const std::vector<Buffer>& buffers, const Buffer& buffer) {
  return std::ranges::count(buffers, buffer) > 0;
}

/// For each step, the group that it may become a part of: its own, or that of the only reader of a helper.
std::vector<size_t> find_hosts(const Program& program) {
  std::unordered_map<Buffer, std::vector<size_t>> users;
  for (size_t i = 0; i < program.steps.size(); ++i)
    for_each_use(program.steps[i], [&](const Buffer& buffer) { users[buffer].push_back(i); });
  std::vector<size_t> hosts(program.steps.size());
  size_t end_of_groups = hosts.size();
  for (size_t i = hosts.size(); i-- > 0;) {
    hosts[i] = i;
    const auto* group = std::get_if<Group>(&program.steps[i]);
    if (!group) end_of_groups = i;
    if (!group || !group->is_helper) continue;
    std::set<size_t> readers;
    for (const Buffer& result : group->results) {
      if (contains(program.outputs, result)) readers.insert(hosts.size());
      for (size_t user : users[result]) {
        if (user != i) readers.insert(hosts[user]);
      }
    }
    if (readers.size() != 1 || *readers.begin() >= end_of_groups) continue;
    const auto& host = std::get<Group>(program.steps[*readers.begin()]);
    if (!host.is_hook && (group->plain.attributes.empty() || group->plain.attributes == host.plain.attributes))
      hosts[i] = *readers.begin();
  }
  return hosts;
}

/// `host`, with these helpers' stages before its own, and their results as temporaries.
Group merge(Group host, const std::vector<const Group*>& helpers) {
  StagedKernel& kernel = host.plain;
  for (auto helper = helpers.rbegin(); helper != helpers.rend(); ++helper) {
    const StagedKernel& own = (*helper)->plain;
    kernel.stages.insert(kernel.stages.begin(), own.stages.begin(), own.stages.end());
    kernel.temporaries.insert(kernel.temporaries.end(), own.temporaries.begin(), own.temporaries.end());
    kernel.temporaries.insert(kernel.temporaries.end(), (*helper)->results.begin(), (*helper)->results.end());
    std::ranges::copy_if(own.buffers, std::back_inserter(kernel.buffers),
                         [&](const Buffer& b) { return !contains(kernel.buffers, b); });
    host.sources.insert(host.sources.begin(), (*helper)->sources.begin(), (*helper)->sources.end());
  }
  std::erase_if(kernel.buffers, [&](const Buffer& buffer) { return contains(kernel.temporaries, buffer); });
  std::set<std::string> names;
  for (auto stage = kernel.stages.rbegin(); stage != kernel.stages.rend(); ++stage)
    stage->name = unique_name(stage->name, [&](const std::string& name) { return names.insert(name).second; });
  kernel.name = kernel.stages.back().name;
  host.kernel = kernel;
  return host;
}

}  // namespace

Program apply_schedules(Program program, const std::function<void(Schedule&)>& schedule) {
  const std::vector<size_t> hosts = find_hosts(program);
  std::vector<Step>& steps = program.steps;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (auto* choice = std::get_if<Choice>(&steps[i])) {
      for (auto& arm : choice->arms) arm = std::make_shared<const Program>(apply_schedules(*arm, schedule));
    }
    if (auto* cycle = std::get_if<Cycle>(&steps[i]))
      cycle->body = std::make_shared<const Program>(apply_schedules(*cycle->body, schedule));
    if (!std::holds_alternative<Group>(steps[i]) || hosts[i] != i || std::get<Group>(steps[i]).is_hook) continue;
    std::vector<const Group*> helpers;
    for (size_t j = 0; j < i; ++j) {
      if (hosts[j] == i) helpers.push_back(&std::get<Group>(steps[j]));
    }
    Group merged = merge(std::get<Group>(steps[i]), helpers);
    schedule(merged.schedule.emplace(merged.plain));
    if (merged.schedule->is_changed()) steps[i] = std::move(merged);
  }
  std::vector<Step> kept;
  for (size_t i = 0; i < steps.size(); ++i) {
    if (hosts[i] == i || !std::get<Group>(steps[hosts[i]]).schedule) kept.push_back(steps[i]);
  }
  steps = std::move(kept);
  return program;
}

}  // namespace treadle
