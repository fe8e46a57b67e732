#include <unordered_set>

#include "graph/uses.h"
#include "passes/passes.h"

namespace treadle {
namespace {

using Nodes = std::unordered_set<const Node*>;

bool is_named_compute(const Node& node) {
  return node.has(Trait::UserDefined) && node.outputs[0].name() != node.op.name();
}

/// Whether a node's result may be computed inside the kernel that reads it.
bool can_join_reader(const Node& node) { return node.has(Trait::Elementwise) || node.has(Trait::UserDefined); }

/// Adds the nodes that `node` is the epilogue of: the elementwise ones before it, and the reduction that they follow.
void add_kernel_of(const Node& node, const Uses& uses, Nodes& found) {
  for (std::vector<const Node*> waiting = {&node}; !waiting.empty();) {
    const Node* next = waiting.back();
    waiting.pop_back();
    if (!found.insert(next).second || !next->has(Trait::Elementwise)) continue;
    for (const Value& input : next->inputs) {
      if (uses.producer(input) && uses.sole_consumer(input)) waiting.push_back(uses.producer(input));
    }
  }
}

/// These nodes, and all that could be stages of their kernels.
Nodes with_neighbours(Nodes found, const Uses& uses) {
  for (std::vector waiting(found.begin(), found.end()); !waiting.empty();) {
    const Node* next = waiting.back();
    waiting.pop_back();
    const auto reach = [&](const Node* other) {
      if (other && can_join_reader(*other) && found.insert(other).second) waiting.push_back(other);
    };
    for (const Value& input : next->inputs) reach(uses.producer(input));
    for (const Value& output : next->outputs) std::ranges::for_each(uses.consumers(output), reach);
  }
  return found;
}

}  // namespace

Graph keep_for_schedules(Graph graph, const std::set<std::string>& named) {
  const Uses uses(graph);
  const auto is_named = [&](const Node& node) {
    return std::ranges::any_of(node.outputs, [&](const Value& output) { return named.contains(output.name()); });
  };
  Nodes as_written;
  for (const Node& node : graph.nodes) {
    if (is_named(node)) add_kernel_of(node, uses, as_written);
  }

  // A schedule may move any `td.compute` with a name that is near its own kernel, so none of those is inlined.
  const Nodes near = with_neighbours(as_written, uses);
  for (Node& node : graph.nodes) {
    const bool is_scheduled = is_named(node) || (is_named_compute(node) && (named.empty() || near.contains(&node)));
    if (is_scheduled) node.op.declare(Trait::Scheduled);
    // A schedule for all kernels may ask any of them for its padding, so that stays a stage.
    const bool is_offered = named.empty() && node.has(Trait::Padding);
    if (is_scheduled || is_offered || as_written.contains(&node)) node.op.declare(Trait::AsWritten);
    node.definition.rewrite_bodies([&](const Graph& body) { return keep_for_schedules(body, named); });
  }
  return graph;
}

}  // namespace treadle
