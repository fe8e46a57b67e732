#include "driver/users_loops.h"

#include <algorithm>

#include "lower/loop_report.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// The front ends build some of their ops from the same two functions. Those nodes have the source op for an origin.
void collect_users_nodes(const Graph& graph, std::set<std::string>& names) {
  for (const Node& node : graph.nodes) {
    if (node.origin.op == "compute" || node.origin.op == "loops") names.insert(node.origin.name);
    for (const auto& body : node.definition.bodies()) collect_users_nodes(*body, names);
  }
}

/// Steps that are alike share their code, which has the names of one step's buffers.
Kernel with_own_names(const KernelStep& step) {
  std::unordered_map<Buffer, Buffer> renamed;
  for (const auto& [parameter, argument] : step.arguments.buffers)
    renamed[parameter] = make_strided_buffer(argument->name, parameter->dtype, parameter->shape, parameter->strides);
  const Kernel& shared = step.implementation.kernel;
  return with_body(shared, step.arguments.scalars(rewrite_accesses(shared.body, [&](const Access& access) {
    return renamed.contains(access.buffer) ? Access{renamed.at(access.buffer), access.indices} : access;
  })));
}

}  // namespace

std::vector<std::string> remarks_on_loops(Plan plan, const Graph& graph, const Target& target) {
  std::set<std::string> users;
  collect_users_nodes(graph, users);
  std::vector<std::string> remarks;
  for_each_step(plan.program, [&](const Step& step) {
    const KernelStep* kernel = step.kernel();
    if (!kernel || kernel->is_on_gpu || step.results.empty()) return;
    const auto is_users = [&](const std::string& source) { return users.contains(source); };
    if (!kernel->schedule && std::ranges::none_of(kernel->sources, is_users)) return;
    const std::string title = "Kernel " + quote(step.results.back()->name);
    const std::string_view generator = kernel->implementation.generator;
    remarks.push_back(generator.empty() ? report_on_loops(title, with_own_names(*kernel), target.lanes())
                                        : fmt::format("{} comes from the generator for {}", title, generator));
  });
  return remarks;
}

void note_refused_vectors(const Schedule& schedule, const CompileOptions& options) {
  if (!options.note || options.watcher || !schedule.is_changed()) return;
  const Kernel kernel = schedule.build();
  if (has_loop(kernel.body, is_bound)) return;
  for (const std::string& sentence : refused_vectors(kernel, find_target(options.target).lanes()))
    options.note(fmt::format("kernel {}: {}", quote(kernel.name), sentence));
}

}  // namespace treadle
