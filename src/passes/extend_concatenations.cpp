#include <algorithm>
#include <ranges>
#include <utility>

#include "ir/visit.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// Whether the parts of `later` are those of `earlier`, and then others. A part can have only one place.
bool extends(const Node& later, const Node& earlier) {
  return later.inputs.size() > earlier.inputs.size() &&
         std::ranges::count(later.inputs, earlier.outputs[0].buffer, &Value::buffer) == 0 &&
         joined_axis(later) == joined_axis(earlier) &&
         std::ranges::equal(earlier.inputs, std::span(later.inputs).first(earlier.inputs.size()), {}, &Value::buffer,
                            &Value::buffer);
}

Node extended(Node node, const Node& earlier) {
  const int axis = joined_axis(node);
  node.inputs.erase(node.inputs.begin(), node.inputs.begin() + std::ssize(earlier.inputs));
  node.inputs.insert(node.inputs.begin(), earlier.outputs[0]);
  Compute& compute = std::get<Compute>(node.definition);
  Exprs at = vars_of(compute.axes);
  Expr start = compute.axes[axis].extent;
  compute.value = {};
  for (const Value& part : node.inputs | std::views::reverse) {
    const Expr end = std::exchange(start, start - part.shape()[axis]);
    at[axis] = compute.axes[axis].var - start;
    compute.value = compute.value ? if_else(compute.axes[axis].var < end, part(at), compute.value) : part(at);
  }
  return node;
}

}  // namespace

Graph extend_concatenations(Graph graph) {
  // For each first part, the latest concatenation that starts with it, as it was written.
  std::unordered_map<Buffer, Node> latest;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies(extend_concatenations);
    if (!node.has(Trait::Concatenation) || node.has(Trait::AsWritten) || joined_axis(node) < 0) continue;
    const Node written = node;
    const auto earlier = latest.find(node.inputs[0].buffer);
    Expr length = 0;
    for (const Value& part : node.inputs) length = length + part.shape()[joined_axis(node)];
    // Parts of a few known elements are written into the definition, and are no inputs.
    if (!as_int(length) || !same(length, node.outputs[0].shape()[joined_axis(node)])) continue;
    if (earlier != latest.end() && extends(node, earlier->second)) node = extended(node, earlier->second);
    latest.insert_or_assign(written.inputs[0].buffer, written);
  }
  return graph;
}

}  // namespace treadle
