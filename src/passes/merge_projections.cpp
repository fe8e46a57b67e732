#include <algorithm>

#include "graph/uses.h"
#include "ir/visit.h"
#include "ops/movement.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// Attention copies its operands anyway, so what lies between them and a product costs nothing there.
bool goes_to_attention(const Node& product, const Uses& uses) {
  const Node* node = uses.sole_consumer(product.outputs[0]);
  while (node && node->has(Trait::Elementwise)) node = uses.sole_consumer(node->outputs[0]);
  return node && is_attention(*node);
}

bool is_projection(const Node& node, const Uses& uses) {
  return node.has(Trait::MatrixProduct) && !node.has(Trait::AsWritten) && node.inputs.size() == 2 &&
         node.inputs[1].constant && node.inputs[1].rank() == 2 && is_float(node.inputs[0].dtype()) &&
         node.inputs[1].dtype() == node.inputs[0].dtype() && node.outputs[0].dtype() == DType::F32 &&
         node.attributes.empty() && goes_to_attention(node, uses);
}

std::vector<Node> merged(const std::vector<const Node*>& products) {
  const Node& first = *products[0];
  GraphBuilder g;
  g.origin = first.origin;
  Values matrices;
  for (const Node* product : products) matrices.push_back(g.remember(product->inputs[1]));
  const Value matrix = ops::concatenate(g, matrices, 1);
  std::vector<Node> nodes = g.finish_fragment().nodes;

  Compute wide = rewrite_exprs(*first.as<Compute>(),
                               [&](const Expr& e) { return e->buffer == matrices[0].buffer ? matrix(e->args) : e; });
  wide.axes.back().extent = matrix.shape()[1];
  const Value all{make_buffer("projections", DType::F32, extents_of(wide.axes))};
  nodes.push_back({first.op, {first.inputs[0], matrix}, {all}, wide, first.origin});
  Expr start = 0;
  for (const Node* product : products) {
    const std::vector<Loop> axes = make_loops("i", product->outputs[0].shape());
    Exprs at = vars_of(axes);
    at.back() = at.back() + start;
    nodes.push_back({"slice", {all}, product->outputs, Compute{.axes = axes, .value = all(at)}, product->origin});
    start = start + product->inputs[1].shape()[1];
  }
  return nodes;
}

}  // namespace

Graph merge_projections(Graph graph) {
  const Uses uses(graph);
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    std::vector<const Node*> siblings =
        is_projection(node, uses) ? uses.consumers(node.inputs[0]) : std::vector<const Node*>();
    std::erase_if(siblings, [&](const Node* other) { return !is_projection(*other, uses); });
    if (siblings.size() < 2) {
      nodes.emplace_back(node).definition.rewrite_bodies(merge_projections);
    } else if (siblings[0] == &node) {
      std::ranges::move(merged(siblings), std::back_inserter(nodes));
    }
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace treadle
