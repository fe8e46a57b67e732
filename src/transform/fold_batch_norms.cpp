#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "transform/passes.h"
#include "transform/uses.h"

namespace treadle {
namespace {

/// A node that computes `value` at `axes`, like `model` in all else.
Node derived_node(const Node& model, const char* op, Values inputs, const Value& output, Compute compute) {
  return {op, std::move(inputs), {output}, std::move(compute), model.origin, model.attributes};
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
  nodes.push_back(derived_node(conv, "conv", {conv.inputs[0], scaled}, sums, compute));

  const Value offset = bias ? like(shift) : shift;
  if (bias) {
    const std::vector<Loop> channel = make_loops("i", shift.shape());
    const Exprs c = vars_of(channel);
    nodes.push_back(derived_node(norm, "add", {bias->inputs[1], scale, shift}, offset,
                                 {.axes = channel, .value = bias->inputs[1](c) * scale(c) + shift(c)}));
  }
  const std::vector<Loop> axes = make_loops("i", sums.shape());
  nodes.push_back(derived_node(norm, "bias", {sums, offset}, norm.outputs[0],
                               {.axes = axes, .value = sums(vars_of(axes)) + offset({axes[1].var})}));
  return nodes;
}

}  // namespace

Graph fold_batch_norms(Graph graph, const std::set<std::string>& kept) {
  const Uses uses(graph);
  std::unordered_set<Buffer> computed_from_constants;
  const auto is_fixed = [&](const Value& value) {
    return value.constant || computed_from_constants.contains(value.buffer);
  };
  const auto sole_source = [&](const Node& node, const char* op) -> const Node* {
    const Node* source = uses.producer(node.inputs[0]);
    return source && source->op == op && !kept.contains(node.inputs[0].name()) && source->inputs.size() == 2 &&
                   uses.sole_consumer(node.inputs[0]) && is_fixed(source->inputs[1])
               ? source
               : nullptr;
  };

  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    if (node.as<Compute>() && std::ranges::all_of(node.inputs, is_fixed))
      computed_from_constants.insert(node.outputs[0].buffer);
    // Weights of a narrower dtype than the scale are left alone: they would be rounded again.
    const bool is_norm =
        node.op == "batch_norm" && node.inputs.size() == 3 && is_fixed(node.inputs[1]) && is_fixed(node.inputs[2]);
    const Node* bias = is_norm ? sole_source(node, "bias") : nullptr;
    const Node* conv = is_norm ? sole_source(bias ? *bias : node, "conv") : nullptr;
    const bool can_scale =
        conv && conv->inputs[1].dtype() == node.inputs[1].dtype() && !may_overflow(conv->inputs[1], node.inputs[1]);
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
