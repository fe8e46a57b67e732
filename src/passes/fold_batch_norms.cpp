#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "graph/uses.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// A node that computes `value` at `axes`, like `model` in all else.
Node derived_node(const Node& model, const OpKind& op, Values inputs, const Value& output, Compute compute) {
  return {op, std::move(inputs), {output}, std::move(compute), model.origin, model.attributes};
}

/// Whether a node is `x + shift`, or with three inputs `x * scale + shift`, with a scale and a shift for each channel.
bool is_per_channel(const Node& node, size_t input_count, const Facts& facts) {
  if (!node.has(Trait::Elementwise) || node.inputs.size() != input_count) return false;
  const Compute& compute = *node.as<Compute>();
  const Value& x = node.inputs[0];
  const auto is_vector = [&](const Value& value) {
    return value.dtype() == x.dtype() && value.rank() == 1 && facts.proves_equal(value.shape()[0], x.shape()[1]);
  };
  if (x.rank() < 2 || !same(x.shape(), node.outputs[0].shape()) ||
      !std::all_of(node.inputs.begin() + 1, node.inputs.end(), is_vector))
    return false;
  const Exprs at = vars_of(compute.axes);
  return same(compute.value,
              (input_count == 3 ? x(at) * node.inputs[1]({at[1]}) : x(at)) + node.inputs.back()({at[1]}));
}

/// The axis of a convolution's weight that its output channel indexes.
std::optional<int> channel_axis(const Node& conv) {
  const Compute& compute = *conv.as<Compute>();
  const Exprs indices = loads_in(compute.value).back()->args;
  const auto found = std::ranges::find_if(indices, [&](const Expr& index) { return index.is(compute.axes[1].var); });
  return found == indices.end() ? std::nullopt : std::optional(static_cast<int>(found - indices.begin()));
}

double greatest_magnitude(const Tensor& tensor) {
  double greatest = 0;
  for (int64_t i = 0, count = tensor.count(); i < count; ++i) greatest = std::max(greatest, std::abs(tensor.get(i).f));
  return greatest;
}

/// Whether a scaled weight could be infinite, where the scaled sums need not be.
bool may_overflow(const Value& weight, const Value& scale) {
  if (!weight.constant || !scale.constant) return false;
  const double most = greatest_magnitude(*scale.constant);
  return most > 1 && !std::isfinite(normalize(weight.dtype(), {.f = most * greatest_magnitude(*weight.constant)}).f);
}

/// Nodes that replace `norm`, given the convolution and the bias (if any) before it.
std::vector<Node> folded(const Node& conv, const Node* bias, const Node& norm, int axis) {
  const Value& weight = conv.inputs[1];
  const Value& scale = norm.inputs[1];
  const Value& shift = norm.inputs[2];
  const auto like = [](const Value& value) { return Value{make_buffer(value.name(), value.dtype(), value.shape())}; };
  std::vector<Node> nodes;

  const Value scaled = like(weight);
  const std::vector<Loop> taps = make_loops("i", weight.shape());
  nodes.push_back(derived_node(norm, "multiply", {weight, scale}, scaled,
                               {.axes = taps, .value = weight(vars_of(taps)) * scale({taps[axis].var})}));

  const Value sums = like(conv.outputs[0]);
  Compute compute = *conv.as<Compute>();
  compute.value =
      rewrite(compute.value, [&](const Expr& e) { return e->buffer == weight.buffer ? scaled(e->args) : e; });
  nodes.push_back(derived_node(conv, conv.op, {conv.inputs[0], scaled}, sums, compute));

  const Value offset = bias ? like(shift) : shift;
  if (bias) {
    const std::vector<Loop> channel = make_loops("i", shift.shape());
    const Exprs c = vars_of(channel);
    nodes.push_back(derived_node(norm, "add", {bias->inputs[1], scale, shift}, offset,
                                 {.axes = channel, .value = bias->inputs[1](c) * scale(c) + shift(c)}));
  }
  OpKind last = "bias";
  for (const Trait trait : {Trait::Scheduled, Trait::AsWritten}) {
    if (norm.has(trait)) last.declare(trait);
  }
  const std::vector<Loop> axes = make_loops("i", sums.shape());
  nodes.push_back(derived_node(norm, last, {sums, offset}, norm.outputs[0],
                               {.axes = axes, .value = sums(vars_of(axes)) + offset({axes[1].var})}));
  return nodes;
}

}  // namespace

Graph fold_batch_norms(Graph graph) {
  const Uses uses(graph);
  std::unordered_set<Buffer> computed_from_constants;
  const auto is_fixed = [&](const Value& value) {
    return value.constant || computed_from_constants.contains(value.buffer);
  };
  // The node before, if it applies a constant, and nothing else needs its result.
  const auto sole_source = [&](const Node& node) -> const Node* {
    const Node* source = uses.producer(node.inputs[0]);
    const bool is_free = source && !source->has(Trait::Scheduled) && uses.sole_consumer(node.inputs[0]);
    return is_free && source->inputs.size() == 2 && is_fixed(source->inputs[1]) ? source : nullptr;
  };

  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    if (node.as<Compute>() && std::ranges::all_of(node.inputs, is_fixed))
      computed_from_constants.insert(node.outputs[0].buffer);
    // A user's own op keeps its stage, and its rounding.
    const bool is_norm = !node.has(Trait::UserDefined) && is_per_channel(node, 3, graph.facts) &&
                         is_fixed(node.inputs[1]) && is_fixed(node.inputs[2]);
    const Node* source = is_norm ? sole_source(node) : nullptr;
    const Node* bias = source && is_per_channel(*source, 2, graph.facts) ? source : nullptr;
    const Node* conv = bias ? sole_source(*bias) : source;
    // Weights of a narrower dtype than the scale are left alone: they would be rounded again.
    const bool can_scale = conv && conv->has(Trait::Convolution) && conv->inputs[1].dtype() == node.inputs[1].dtype() &&
                           !may_overflow(conv->inputs[1], node.inputs[1]);
    if (const auto axis = can_scale ? channel_axis(*conv) : std::nullopt) {
      std::ranges::move(folded(*conv, bias, node, *axis), std::back_inserter(nodes));
    } else {
      nodes.push_back(node);
    }
  }
  graph.nodes = std::move(nodes);
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
