#include "passes/final_stores.h"

#include <algorithm>

#include "passes/hooks.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

void for_each_node(const Graph& graph, const std::function<void(const Node&)>& visitor) {
  for (const Node& node : graph.nodes) {
    visitor(node);
    for (const auto& body : node.definition.bodies()) for_each_node(*body, visitor);
  }
}

bool has_named(const Values& values, const std::string& name) {
  return std::ranges::count(values, name, &Value::name) > 0;
}

void require_changeable(const Graph& graph, const std::string& name) {
  std::set<std::string> names;
  std::vector<std::pair<const Node*, Value>> found;
  bool is_given = has_named(graph.inputs, name);
  for_each_node(graph, [&](const Node& node) {
    is_given |= has_named(node.inputs, name);
    for (const Value& output : node.outputs) {
      names.insert(output.name());
      if (output.name() == name) found.emplace_back(&node, output);
    }
  });
  if (found.empty() && is_given) fail("it is an input or a constant, so nothing stores it; use a hook");
  if (found.empty())
    fail("the model computes no such tensor; the closest names are {}", join(closest_names(name, names), quote));
  if (found.size() > 1) fail("{} tensors have that name; give one its own with named()", found.size());

  const Node& producer = *found[0].first;
  const Value& value = found[0].second;
  if (value.elements || unchangeable_tensors(graph).contains(name))
    fail("other ops have its values compiled in, or use them as indices without a check, so it cannot be changed");
  for_each_node(graph, [&](const Node& node) {
    if (is_integer(value.dtype()) && node.origin.serial == producer.origin.serial && !node.has(Trait::Hook) &&
        has_named(node.inputs, name))
      fail("its own op reads it again, maybe as indices without a check; use a hook, which runs after the op");
  });
}

/// Has `node` write `result` to a new buffer, and returns the node that stores it from there.
Node split_off(Node& node, Value& result, const FinalStores& stores) {
  const Value stored = result;
  result = {make_buffer(stored.name(), stored.dtype(), stored.shape())};
  if (auto* loops = std::get_if<Loops>(&node.definition)) {
    for (Stage& stage : loops->stages) {
      stage = rewrite_accesses(
          stage, [&](const Access& a) { return a.buffer == stored.buffer ? Access{result.buffer, a.indices} : a; });
    }
  }
  const Stage stage = final_stage(stores, result.buffer, stored.buffer);
  return {{"final_stores", {Trait::Hook}}, {result}, {stored}, Loops{{stage}, {}}, node.origin};
}

Graph edited(Graph graph, std::span<const FinalStores> apart, std::span<const FinalStores> scheduled) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies([&](const Graph& body) { return edited(body, apart, scheduled); });
    std::vector<Node> added;
    for (Value& result : node.outputs) {
      if (const auto stores = std::ranges::find(apart, result.name(), &FinalStores::tensor); stores != apart.end())
        added.push_back(at_place(stores->place(), [&] { return split_off(node, result, *stores); }));
      if (std::ranges::count(scheduled, result.name(), &FinalStores::tensor) > 0) {
        node.op.declare(Trait::Scheduled);
        node.op.declare(Trait::AsWritten);
      }
    }
    nodes.push_back(std::move(node));
    nodes.insert(nodes.end(), added.begin(), added.end());
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace

Graph with_final_stores(Graph graph, std::span<const FinalStores> apart, std::span<const FinalStores> scheduled) {
  if (apart.empty() && scheduled.empty()) return graph;
  for (const auto& list : {apart, scheduled}) {
    for (const FinalStores& stores : list) at_place(stores.place(), [&] { require_changeable(graph, stores.tensor); });
  }
  return edited(std::move(graph), apart, scheduled);
}

}  // namespace treadle
