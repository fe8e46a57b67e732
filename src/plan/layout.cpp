#include "plan/layout.h"

#include <algorithm>
#include <numeric>

#include "graph/uses.h"

namespace treadle {
namespace {

std::vector<int> row_major(size_t rank) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// The order of `axes` in which `read` walks through an operand that is laid out in `order`.
std::vector<int> order_following(const std::vector<Loop>& axes, const Expr& read, const std::vector<int>& order) {
  std::vector<int> moving;
  for (int position : order) {
    for (int axis = 0; axis < std::ssize(axes); ++axis) {
      if (uses(read[position], axes[axis].var) && std::ranges::count(moving, axis) == 0) moving.push_back(axis);
    }
  }
  // The axes that do not move the read keep their places.
  std::vector<int> result = row_major(axes.size());
  auto next = moving.begin();
  for (int& axis : result) {
    if (std::ranges::count(moving, axis) > 0) axis = *next++;
  }
  return result;
}

std::vector<int> loop_order(const Node& node, const Layouts& layouts) {
  const Compute& compute = *node.as<Compute>();
  std::vector<int> order = row_major(compute.axes.size());
  if (!compute.order.empty()) return compute.order;
  if (node.has(Trait::MatrixProduct) || compute.routine) return order;
  for (const Expr& read : loads_in(compute.value)) {
    const auto source = layouts.find(read->buffer);
    if (source != layouts.end() && !std::ranges::is_sorted(source->second.loops))
      return order_following(compute.axes, read, source->second.loops);
  }
  return order;
}

/// A scatter follows its operands, and attention computes row by row.
std::vector<int> scatter_order(const Node& node, const Layouts& layouts) {
  const size_t rank = node.outputs[0].shape().size();
  for (const Value& input : node.has(Trait::Scatter) ? node.inputs : Values()) {
    const auto found = layouts.find(input.buffer);
    if (found != layouts.end() && found->second.loops.size() == rank && !std::ranges::is_sorted(found->second.loops))
      return found->second.loops;
  }
  return row_major(rank);
}

/// For a view that only moves axes, the axis of its input that each of its own is. Empty for any other node.
std::vector<int> permutation_of(const Node& node) {
  if (!node.has(Trait::View)) return {};
  const Compute& view = *node.as<Compute>();
  const Exprs& indices = view.value->args;
  std::vector<int> order;
  for (const Loop& axis : view.axes) {
    const auto index = std::ranges::find(indices, axis.var.get(), &Expr::get);
    if (index == indices.end() || indices.size() != view.axes.size()) return {};
    order.push_back(static_cast<int>(index - indices.begin()));
  }
  return std::ranges::is_sorted(order) ? std::vector<int>() : order;
}

/// A value that is only ever read transposed is stored transposed, as long as its rows stay whole.
std::vector<int> choose_storage(const Value& value, const std::vector<int>& loops, const Uses& uses) {
  // A user's function may be given a pointer into it.
  const auto takes_pointers = [](const Node* consumer) {
    return !consumer->has(Trait::Hook) && has_effects(*consumer);
  };
  if (uses.is_output(value) || std::ranges::any_of(uses.consumers(value), takes_pointers))
    return row_major(loops.size());
  const Node* consumer = uses.sole_consumer(value);
  const std::vector<int> order = consumer ? permutation_of(*consumer) : std::vector<int>();
  return !order.empty() && order.back() == loops.back() ? order : loops;
}

}  // namespace

bool is_row_major(std::vector<int> order, const Exprs& shape) {
  std::erase_if(order, [&](int axis) { return is_int(shape[axis], 1); });
  return std::ranges::is_sorted(order);
}

Layouts choose_layouts(const Graph& graph) {
  const Uses uses(graph);
  Layouts layouts;
  for (const Node& node : graph.nodes) {
    if (!node.as<Compute>() && !node.has(Trait::RowWise) && !node.has(Trait::Scatter)) continue;
    const std::vector<int> loops = node.as<Compute>() ? loop_order(node, layouts) : scatter_order(node, layouts);
    layouts[node.outputs[0].buffer] = {loops, choose_storage(node.outputs[0], loops, uses)};
  }
  return layouts;
}

}  // namespace treadle
