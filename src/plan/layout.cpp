#include "plan/layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_set>

#include "arith/estimate.h"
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

/// The values that a convolution reads, directly or through elementwise ops that keep their channels on axis 1.
std::unordered_set<Buffer> find_images(const Graph& graph) {
  std::unordered_set<Buffer> images;
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (node.has(Trait::Convolution)) images.insert(node.inputs[0].buffer);
    if (!node.has(Trait::Elementwise) || !images.contains(node.outputs[0].buffer)) continue;
    const Compute& compute = *node.as<Compute>();
    for (const Expr& read : loads_in(compute.value)) {
      if (read->args.size() > 2 && uses(read[1], compute.axes[1].var)) images.insert(read->buffer);
    }
  }
  return images;
}

/// The values that cost least if they are computed row-major, as the outputs are. Changing the order costs about the
/// same for each element wherever it is done, so it moves back from an output past every op that enlarges its operand.
std::unordered_set<Buffer> find_row_major(const Graph& graph, const Uses& uses) {
  std::unordered_set<Buffer> wanted;
  std::unordered_set<Buffer> found;
  for (const Output& output : graph.outputs) wanted.insert(output.value.buffer);
  const auto count = [&](const Value& value) { return estimate(product(graph.facts.simplify(value.shape()))); };
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (!node.as<Compute>() || !wanted.contains(node.outputs[0].buffer) || node.inputs.empty()) continue;
    const Value& largest = *std::ranges::max_element(node.inputs, {}, count);
    if (!node.as<Compute>()->order.empty() || count(largest) * 2 > count(node.outputs[0])) continue;
    found.insert(node.outputs[0].buffer);
    if (uses.sole_consumer(largest)) wanted.insert(largest.buffer);
  }
  return found;
}

int64_t count_moving_axes(const Compute& compute, const Expr& read) {
  return std::ranges::count_if(compute.axes,
                               [&](const Loop& axis) { return !is_int(axis.extent, 1) && uses(read, axis.var); });
}

std::vector<int> loop_order(const Node& node, const Layouts& layouts, bool is_image) {
  const Compute& compute = *node.as<Compute>();
  std::vector<int> order = row_major(compute.axes.size());
  if (!compute.order.empty()) return compute.order;
  if (node.has(Trait::MatrixProduct) || compute.routine) return order;

  // An operand that is broadcast, such as a scale for each channel, costs little in any order. The largest decides.
  const Exprs reads = loads_in(compute.value);
  Expr leader;
  for (const Expr& read : reads) {
    const auto source = layouts.find(read->buffer);
    if (source == layouts.end() || std::ranges::is_sorted(source->second.loops)) continue;
    if (!leader || count_moving_axes(compute, read) > count_moving_axes(compute, leader)) leader = read;
  }
  if (leader) return order_following(compute.axes, leader, layouts.at(leader->buffer).loops);

  // Tokens that are viewed as an image have their channels last already, which is how the convolution wants them.
  const bool has_channels_last = is_image && node.has(Trait::View) && compute.value->args.size() > 2 &&
                                 compute.value->args.back().is(compute.axes[1].var);
  return has_channels_last ? order_following(compute.axes, compute.value, row_major(compute.value->args.size()))
                           : order;
}

/// A scatter follows its operands, and attention computes row by row.
std::vector<int> scatter_order(const Node& node, const Layouts& layouts, const Uses& uses) {
  const size_t rank = node.outputs[0].shape().size();
  // From an input to an output, it may run in place.
  if (node.has(Trait::Scatter) && uses.is_output(node.outputs[0]) && !uses.producer(node.inputs[0]))
    return row_major(rank);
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
  const std::unordered_set<Buffer> images = find_images(graph);
  const std::unordered_set<Buffer> stays_row_major = find_row_major(graph, uses);
  Layouts layouts;
  for (const Node& node : graph.nodes) {
    if (!node.as<Compute>() && !node.has(Trait::RowWise) && !node.has(Trait::Scatter)) continue;
    const std::vector<int> loops = stays_row_major.contains(node.outputs[0].buffer) ? row_major(node.outputs[0].rank())
                                   : node.as<Compute>()
                                       ? loop_order(node, layouts, images.contains(node.outputs[0].buffer))
                                       : scatter_order(node, layouts, uses);
    layouts[node.outputs[0].buffer] = {loops, choose_storage(node.outputs[0], loops, uses)};
  }
  return layouts;
}

}  // namespace treadle
