// A tile's vectors run across output channels, so a convolution to a few of them leaves most lanes idle. But the taps
// along an axis all read the same pixels, only shifted:
//
//   y[x, o] = sum over tap and c of image[x + tap, c] * weight[tap, c, o]
//           = sum over tap of wide[x + tap, (tap, o)],  where  wide[x, (tap, o)] = sum over c of the same products
//
// So the taps become more output channels, and a small second sum shifts them into place.

#include "arith/facts.h"
#include "ir/visit.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// With fewer terms left in each sum, the second pass costs more than the lanes save.
constexpr int64_t kShortestSum = 16;

/// How far one tap moves the read along a spatial axis, if a step of the result moves it by 1.
std::optional<int64_t> dilation_of(const Compute& conv, const Expr& read, size_t axis) {
  const Expr& index = read[axis];
  const Expr& tap = conv.reduction[axis - 1].var;
  const auto dilation = as_int(linear_coefficient(index, tap).value_or(Expr()));
  const bool is_shift = dilation > 0 && Facts().proves_equal(index, conv.axes[axis].var + tap * *dilation);
  return is_shift ? dilation : std::nullopt;
}

/// The two nodes that replace a convolution, or none.
std::vector<Node> widened(const Node& node, int lanes) {
  const Compute& conv = *node.as<Compute>();
  const Loop& output = conv.axes[1];
  const Exprs reads = loads_in(conv.value[0]);
  const int64_t outputs = as_int(output.extent).value_or(lanes);
  if (outputs == 0 || outputs * 2 > lanes || reads.size() != 1 || uses(reads[0], output.var) ||
      !as_ints(extents_of(conv.reduction)) || conv.reduction.size() + 1 != conv.axes.size())
    return {};

  Compute wide = conv;
  Compute shifted{.axes = make_loops("i", extents_of(conv.axes)), .order = conv.order};
  Exprs at = vars_of(shifted.axes);
  Substitution in_image;
  Substitution in_weight(output.var, output.var % outputs);
  int64_t columns = outputs;
  for (size_t axis = conv.axes.size() - 1; axis >= 2 && columns < lanes; --axis) {
    const Loop tap = wide.reduction.back();
    const int64_t taps = *as_int(tap.extent);
    const auto dilation = dilation_of(conv, reads[0], axis);
    if (!dilation || *as_int(count_of(wide.reduction)) < kShortestSum * taps) break;
    wide.reduction.pop_back();
    wide.axes[axis].extent = conv.axes[axis].extent + (taps - 1) * *dilation;
    in_image.set(tap.var, 0);
    in_weight.set(tap.var, output.var / columns % taps);
    const Expr own = shifted.reduction.emplace_back(Loop{variable("tap"), taps, LoopMark::Reduction}).var;
    at[1] = at[1] + own * columns;
    at[axis] = at[axis] + own * *dilation;
    columns *= taps;
  }
  if (columns == outputs) return {};

  wide.axes[1].extent = columns;
  wide.value = in_image(conv.value[0]) * in_weight(conv.value[1]);
  const Value sums{make_buffer("taps", conv.value->dtype, extents_of(wide.axes))};
  shifted.value = sums(at);
  return {{node.op, node.inputs, {sums}, wide, node.origin, node.attributes},
          {"add_taps", {sums}, node.outputs, shifted, node.origin, node.attributes}};
}

}  // namespace

Graph widen_convolutions(Graph graph, int lanes) {
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies([&](const Graph& body) { return widen_convolutions(body, lanes); });
    const bool is_candidate = node.has(Trait::Convolution) && node.has(Trait::Contraction) &&
                              !node.has(Trait::AsWritten) && node.outputs[0].dtype() == DType::F32 &&
                              node.inputs.size() == 2;
    std::vector<Node> parts = is_candidate ? widened(node, lanes) : std::vector<Node>();
    if (parts.empty()) parts.push_back(std::move(node));
    std::ranges::move(parts, std::back_inserter(nodes));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace treadle
