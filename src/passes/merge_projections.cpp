#include <algorithm>

#include "graph/uses.h"
#include "ir/visit.h"
#include "ops/movement.h"
#include "passes/passes.h"
#include "passes/skipping/editor.h"

namespace treadle {
namespace {

/// Attention copies its operands anyway, as does a cache, so what lies between them and a product costs little there.
/// That may be a rotary embedding, or a norm of each head.
bool goes_to_attention(const Node& product, const Uses& uses) {
  constexpr size_t kMostNodes = 48;
  std::vector<const Node*> found = {&product};
  for (size_t i = 0; i < found.size() && i < kMostNodes; ++i) {
    const Value& result = found[i]->outputs[0];
    if (uses.is_output(result)) return false;
    for (const Node* node : uses.consumers(result)) {
      if (is_attention(*node) || node->has(Trait::Append)) continue;
      if (!node->has(Trait::Elementwise) && !node->has(Trait::RowWise)) return false;
      if (node->has(Trait::Contraction) && node->inputs.size() > 1) return false;
      if (std::ranges::count(found, node) == 0) found.push_back(node);
    }
  }
  return found.size() <= kMostNodes;
}

bool is_projection(const Node& node, const Uses& uses) {
  return node.has(Trait::MatrixProduct) && !node.has(Trait::AsWritten) && node.inputs.size() == 2 &&
         node.inputs[1].constant && node.inputs[1].rank() == 2 && is_float(node.inputs[0].dtype()) &&
         node.inputs[1].dtype() == node.inputs[0].dtype() && node.outputs[0].dtype() == DType::F32 &&
         node.attributes.empty() && goes_to_attention(node, uses);
}

/// Whether two projections of one tensor do the same but for their matrices. One may compute only some of the rows.
bool are_alike(const Node& a, const Node& b) {
  const Compute& first = *a.as<Compute>();
  const Compute& second = *b.as<Compute>();
  const auto rows_of = [](const Compute& product) { return ops::part(extents_of(product.axes), 0, -1); };
  if (a.inputs[0].buffer != b.inputs[0].buffer || !same(rows_of(first), rows_of(second))) return false;
  const Substitution to_first(vars_of(loops_in(second)), vars_of(loops_in(first)));
  return same(first.value, rewrite(to_first(second.value), [&](const Expr& e) {
                return e->buffer == b.inputs[1].buffer ? a.inputs[1](e->args) : e;
              }));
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
    std::erase_if(siblings,
                  [&](const Node* other) { return !is_projection(*other, uses) || !are_alike(node, *other); });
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
