#include <algorithm>

#include "graph/uses.h"
#include "ir/visit.h"
#include "ops/elementwise.h"
#include "ops/quantization.h"
#include "ops/reduction.h"
#include "passes/passes.h"

namespace treadle {
namespace {

/// A smaller matrix stays in cache, so narrowing it gains nothing.
constexpr int64_t kLeastWeights = 1 << 14;

/// The matrix by way of int8, with a scale for each column.
Value rounded_to_int8(GraphBuilder& g, const Value& matrix) {
  const Value largest = ops::reduce(g, Op::Max, ops::primitive(g, "abs", Op::Abs, {matrix}), {0}, false);
  const Value scale =
      ops::elementwise(g, "scale", {largest}, [](const Exprs& e) { return max(e[0] / 127.0, 0x1p-126); });
  return ops::dequantize(g, ops::quantize(g, matrix, {scale}, DType::I8), {scale});
}

}  // namespace

Graph quantize_weights(Graph graph) {
  std::vector<Node> nodes;
  std::unordered_map<Buffer, Value> rounded;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies(quantize_weights);
    const Value matrix = node.has(Trait::MatrixProduct) && node.inputs.size() == 2 ? node.inputs[1] : Value();
    if (matrix.constant && matrix.rank() == 2 && matrix.dtype() == DType::F32 &&
        matrix.constant->count() >= kLeastWeights) {
      if (!rounded.contains(matrix.buffer)) {
        GraphBuilder g;
        g.origin = node.origin;
        rounded[matrix.buffer] = rounded_to_int8(g, g.remember(matrix));
        std::ranges::move(g.finish_fragment().nodes, std::back_inserter(nodes));
      }
      node.inputs[1] = rounded.at(matrix.buffer);
      node.definition = rewrite_exprs(
          *node.as<Compute>(), [&](const Expr& e) { return e->buffer == matrix.buffer ? node.inputs[1](e->args) : e; });
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace treadle
