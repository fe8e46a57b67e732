#include <algorithm>

#include "ir/picks.h"
#include "passes/skipping/editor.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

/// Tries the factor with this number as the gathered matrix.
bool pick_in_place(Editor& editor, const Node& node, size_t factor) {
  const Compute& product = *node.as<Compute>();
  const Expr gathered = editor.expand(product.value[factor], [&](const Expr& read, const Expr& definition) {
    const bool is_of_indices = is_integer(read->dtype);
    const bool is_in_stack = std::ranges::any_of(read->args, [](const Expr& index) { return index->has_load; });
    return !is_of_indices && !is_in_stack && (definition->op == Op::Cast ? definition[0] : definition)->op == Op::Load;
  });
  const Expr weight = editor.facts().inside(loops_in(product)).simplify(gathered);
  Expr read = weight;
  while (read->op == Op::Cast) read = Expr(read[0]);
  if (read->op != Op::Load || read->args.size() < 3 || !read[0]->has_load ||
      loads_in(read[0]).size() + 1 != loads_in(read).size() || uses_any(read[0], vars_of(product.reduction)) ||
      match_picked_matrix(read))
    return false;
  const Expr count = editor.facts().simplify(read->buffer->shape[0]);

  // The columns go last.
  std::vector<Loop> axes;
  std::vector<Loop> columns;
  for (const Loop& axis : product.axes) {
    if (!is_int(axis.extent, 1)) (uses(read, axis.var) && !uses(read[0], axis.var) ? columns : axes).push_back(axis);
  }
  if (columns.size() != 1 || !(as_int(count) > 1)) return false;
  axes.push_back(columns[0]);

  Exprs indices = read->args;
  indices[0] = as_pick(editor.tabulate(node, "picks", read[0], product.axes), count);
  Compute picked = product;
  picked.axes = axes;
  picked.value = editor.facts().inside(product.axes).simplify(product.value[1 - factor]) *
                 rewrite(weight, [&](const Expr& e) { return same(e, read) ? load(read->buffer, indices) : e; });
  const Value result = editor.add(node, node.op, picked, node.outputs[0].name());
  editor.redefine(node, "reshape", Compute{.axes = product.axes, .value = result(vars_of(axes))});
  return true;
}

}  // namespace

Graph pick_matrices(Graph graph) {
  for (Node& node : graph.nodes) node.definition.rewrite_bodies(pick_matrices);
  const auto has_stacks = [](const Node& node) {
    return node.has(Trait::MatrixProduct) && node.has(Trait::Contraction) && is_plain(node) &&
           std::ranges::all_of(node.inputs, [](const Value& input) { return input.rank() > 2; });
  };
  if (std::ranges::none_of(graph.nodes, has_stacks)) return graph;
  Editor editor(std::move(graph));
  for (const Node& node : editor.graph().nodes) {
    if (has_stacks(node) && !pick_in_place(editor, node, 1)) pick_in_place(editor, node, 0);
  }
  return editor.finish();
}

}  // namespace treadle
