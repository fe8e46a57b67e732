// Exporters write a group norm as a reshape to (images, groups, elements), a norm over the last axis, and a reshape
// back. That axis mixes channels with pixels, so no vector can follow an image whose channels lie last. Here the work
// on the merged form is done on the image instead, and each sum goes channel by channel first.

#include <algorithm>

#include "ir/visit.h"
#include "ops/common.h"
#include "passes/passes.h"

namespace treadle {
namespace {

bool is_index_of(const Expr& index, const Loop& loop) {
  return index.is(loop.var) || (is_int(loop.extent, 1) && is_int(index, 0));
}

class Unmerger {
 public:
  explicit Unmerger(const Facts& facts) : facts_(facts) {}

  std::vector<Node> run(std::vector<Node> nodes) {
    for (Node& node : nodes) {
      node.definition.rewrite_bodies(unmerge_channels);
      const Compute* compute = node.as<Compute>();
      if (compute && !compute->routine && compute->order.empty() && !node.has(Trait::AsWritten)) {
        node.has(Trait::Reshape) ? follow_reshape(node) : move_to_image(node);
      }
      nodes_.push_back(std::move(node));
    }
    return std::move(nodes_);
  }

 private:
  void follow_reshape(Node& node) {
    if (node.inputs.size() != 1) return;
    const Value input = node.inputs[0];
    const Exprs& shape = node.outputs[0].shape();
    if (images_.contains(input.buffer) && facts_.proves_equal(images_.at(input.buffer).shape(), shape)) {
      Compute& view = std::get<Compute>(node.definition);
      node.inputs = {images_.at(input.buffer)};
      view.value = node.inputs[0](vars_of(view.axes));
    } else if (shape.size() == 3 && input.rank() > 2 && facts_.proves_equal(input.shape()[0], shape[0])) {
      const int64_t groups = as_int(shape[1]).value_or(0);
      const int64_t channels = as_int(input.shape()[1]).value_or(0);
      if (groups > 0 && groups < channels && channels % groups == 0) images_[node.outputs[0].buffer] = input;
    }
  }

  /// Adds a copy of what `read` gives each group, for each of its channels. A vector of channels can load from that.
  Value for_each_channel(const Node& node, const Expr& read, const std::vector<Loop>& merged, const Exprs& image) {
    const std::vector<Loop> axes = make_loops("i", ops::part(image, 0, 2));
    const Substitution in_group({merged[0].var, merged[1].var},
                                {axes[0].var, axes[1].var / (image[1] / merged[1].extent)});
    Value result{make_buffer(read->buffer->name, read->dtype, extents_of(axes))};
    const Compute copy{.axes = axes, .value = in_group(read), .order = {0, 1}};
    nodes_.push_back({"copy",
                      {*std::ranges::find(node.inputs, read->buffer, &Value::buffer)},
                      {result},
                      copy,
                      node.origin,
                      node.attributes});
    return result;
  }

  /// Adds the node's work on the image, and leaves the node to reshape or to total that.
  void move_to_image(Node& node) {
    Compute& compute = std::get<Compute>(node.definition);
    const bool reduces = !compute.reduction.empty();
    if (compute.axes.size() < 2 || compute.axes.size() > 3 || compute.reduction.size() > 1 || compute.custom ||
        compute.init || (compute.axes.size() == 3 ? reduces && !is_int(compute.axes[2].extent, 1) : !reduces))
      return;
    const std::vector<Loop> merged = {compute.axes[0], compute.axes[1],
                                      reduces ? compute.reduction[0] : compute.axes[2]};
    const auto is_own_element = [&](const Expr& e) {
      return e->op == Op::Load && images_.contains(e->buffer) && std::ranges::equal(e->args, merged, is_index_of) &&
             facts_.proves_equal(e->buffer->shape, extents_of(merged));
    };
    const Exprs reads = loads_in(compute.value);
    const auto leader = std::ranges::find_if(reads, is_own_element);
    if (leader == reads.end()) return;

    const Exprs shape = images_.at((*leader)->buffer).shape();
    const Expr size = shape[1] / merged[1].extent;
    const std::vector<Loop> axes = make_loops("i", shape);
    const Exprs at = vars_of(axes);
    const Exprs group_shape = ops::joined({size}, ops::part(shape, 2));
    Substitution to_image(vars_of(merged),
                          {at[0], at[1] / size, linearize(ops::joined({at[1] % size}, ops::part(at, 2)), group_shape)});
    if (reduces && compute.axes.size() == 3) to_image.set(compute.axes[2].var, 0);
    bool has_condition = false;
    visit(compute.value, [&](const Expr& e) { has_condition |= e->op == Op::If; });
    Values known = node.inputs;
    Compute moved{.axes = axes, .reducer = compute.reducer};
    moved.value = to_image(rewrite(compute.value, [&](const Expr& e) {
      const bool is_of_group = e->op == Op::Load && uses(e, merged[1].var) && !uses(e, merged[2].var) && !e->has_check;
      if (is_of_group && !reduces && loads_in(e).size() == 1 && !has_condition)
        return known.emplace_back(for_each_channel(node, e, merged, shape))({at[0], at[1]});
      if (!is_own_element(e) || !facts_.proves_equal(images_.at(e->buffer).shape(), shape)) return e;
      return known.emplace_back(images_.at(e->buffer))(at);
    }));
    if (reduces) {
      for (const Loop& pixel : std::span(axes).subspan(2))
        moved.reduction.push_back({pixel.var, pixel.extent, LoopMark::Reduction});
      moved.axes.resize(2);
    }
    Values inputs;
    for (const Buffer& buffer : free_buffers(code_of(moved)))
      inputs.push_back(*std::ranges::find(known, buffer, &Value::buffer));
    const Value result{make_buffer(node.op.name(), moved.value->dtype, extents_of(moved.axes))};
    nodes_.push_back({node.op.name(), inputs, {result}, moved, node.origin, node.attributes});

    Exprs source = reduces ? Exprs{merged[2].var} : delinearize(merged[2].var, group_shape);
    source[0] = merged[1].var * size + source[0];
    compute.value = result(ops::joined({merged[0].var}, source));
    node.inputs = {result};
    node.op = node.op.name();
    if (reduces) compute.reduction[0].extent = size;
    if (!reduces) images_[node.outputs[0].buffer] = result;
  }

  const Facts& facts_;
  std::vector<Node> nodes_;
  std::unordered_map<Buffer, Value> images_;  ///< For each value in the merged form, the image with its elements.
};

}  // namespace

Graph unmerge_channels(Graph graph) {
  graph.nodes = Unmerger(graph.facts).run(std::move(graph.nodes));
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
