#include <algorithm>
#include <unordered_set>

#include "graph/uses.h"
#include "passes/passes.h"
#include "passes/weight_values.h"

namespace treadle {
namespace {

using Nodes = std::unordered_set<const Node*>;

/// Raw pixels and samples are much like their neighbours, so a filter's terms mostly cancel, and their errors do not.
Nodes first_convolutions(const Graph& graph) {
  Nodes found;
  std::unordered_set<Buffer> filtered;
  for (const Node& node : graph.nodes) {
    const bool follows =
        std::ranges::any_of(node.inputs, [&](const Value& input) { return filtered.contains(input.buffer); });
    if (!follows && node.has(Trait::Convolution)) found.insert(&node);
    if (!follows && !node.has(Trait::Contraction)) continue;
    for (const Value& output : node.outputs) filtered.insert(output.buffer);
  }
  return found;
}

/// The products on either side of the first of several attentions. Every later attention magnifies their errors.
Nodes around_first_attention(const Graph& graph) {
  if (std::ranges::count_if(graph.nodes, is_attention) < 2) return {};
  const Uses uses(graph);
  const Node* first = &*std::ranges::find_if(graph.nodes, is_attention);
  Nodes found;
  for (std::vector<const Node*> open = {first}; !open.empty();) {
    const Node* node = open.back();
    open.pop_back();
    if (!node || !found.insert(node).second || node->has(Trait::Contraction)) continue;
    for (const Value& input : node->inputs) open.push_back(uses.producer(input));
  }
  const Node* after = uses.sole_consumer(first->outputs[0]);
  while (after && after->has(Trait::Elementwise)) after = uses.sole_consumer(after->outputs[0]);
  found.insert(after);
  return found;
}

}  // namespace

Graph assign_precision(Graph graph, Precision precision) {
  if (precision == Precision::Float32) return graph;
  // A code cannot stand for an infinity or a NaN, and kernels keep no other copy of their weights.
  const auto can_round = [&](const Value& input) {
    return !is_integer(precision) || !input.constant || is_finite(*input.constant);
  };
  // Measured: these cause most of what int8 loses in DINOv2 and in Whisper's encoder.
  Nodes sensitive;
  if (precision == Precision::Int8) {
    sensitive = first_convolutions(graph);
    sensitive.merge(around_first_attention(graph));
  }
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies([&](Graph inner) { return assign_precision(std::move(inner), precision); });
    if (is_attention(node) || (node.has(Trait::Contraction) && std::ranges::all_of(node.inputs, can_round)))
      node.op.allow(std::max(sensitive.contains(&node) ? Precision::Int16 : precision, node.op.precision()));
  }
  return graph;
}

}  // namespace treadle
