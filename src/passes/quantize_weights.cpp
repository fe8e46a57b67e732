#include <algorithm>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/quantization.h"
#include "ops/reduction.h"
#include "passes/passes.h"
#include "passes/weight_values.h"

namespace treadle {
namespace {

using ops::Indices;

constexpr int64_t kGroup = 32;

/// The matrix by way of int8, with a scale for each position on `axis`.
Value rounded_to_int8(GraphBuilder& g, const Value& matrix, int axis) {
  const Value largest =
      g.reduce("largest", {matrix.shape()[axis]}, Op::Max, {matrix.shape()[1 - axis]}, [&](Indices i, Indices k) {
        return apply(Op::Abs, {cast(DType::F32, matrix(ops::replaced({k[0], k[0]}, axis, i[0])))});
      });
  const Value scale =
      ops::elementwise(g, "scale", {largest}, [](const Exprs& e) { return max(e[0] / 127.0, 0x1p-126); });
  const ops::Quantization q{.scale = scale, .axis = axis};
  return ops::dequantize(g, ops::quantize(g, matrix, q, DType::I8), q);
}

/// The same with a bfloat16 scale for each group of a column, if some length of group suits it. Integer kernels sum in
/// groups anyway. Measured on SmolLM2: this halves the divergence.
Value rounded_to_int8_in_groups(GraphBuilder& g, const Value& matrix) {
  const int64_t depth = matrix.constant->shape[0];
  int64_t length = 160;
  while (length >= 64 && depth % length != 0) length -= 16;
  if (length < 64 || length == depth) return rounded_to_int8(g, matrix, 1);
  const Value scale =
      g.reduce("scale", {depth / length, matrix.shape()[1]}, Op::Max, {length}, [&](Indices i, Indices k) {
        // It may round down by a 256th, which must not take a code past 127.
        return cast(DType::BF16,
                    max(apply(Op::Abs, {cast(DType::F32, matrix({i[0] * length + k[0], i[1]}))}) / 126.9, 0x1p-126));
      });
  const ops::Quantization q{.scale = ops::astype(g, scale, DType::F32), .axis = 0, .block = length};
  return ops::dequantize(g, ops::quantize(g, matrix, q, DType::I8), q);
}

/// The matrix by way of int4, with a bfloat16 scale for each group of a column. The scale's sign puts the group's
/// extreme on the negative side, which has one more code. Of several sizes, it has the one with the least error, in
/// which large weights count for more: clipping them harms a language model most.
Value rounded_to_int4(GraphBuilder& g, const Value& matrix) {
  constexpr int kSizes = 8;
  const Exprs groups = {ceil_div(matrix.shape()[0], kGroup), matrix.shape()[1]};
  const auto member = [&](Indices group, Indices k) {
    return cast(DType::F32, matrix({min(group[0] * kGroup + k[0], matrix.shape()[0] - 1), group[1]}));
  };
  const Value low = g.reduce("low", groups, Op::Min, {kGroup}, member);
  const Value high = g.reduce("high", groups, Op::Max, {kGroup}, member);
  const auto candidate = [&](const Expr& size, Indices group) {
    const Expr extreme = select(high(group) > -low(group), high(group), low(group));
    const Expr scale = extreme / (cast(DType::F32, size) * -0.3 - 7.1);
    return cast(DType::F32, cast(DType::BF16, select(apply(Op::Abs, {scale}) < 0x1p-120, 0x1p-120, scale)));
  };
  const Value spread = g.reduce("spread", groups, Op::Add, {kGroup}, [&](Indices group, Indices k) {
    const Expr code = member(group, k) / candidate(0, group);
    return code * code / static_cast<double>(kGroup);
  });
  const Value errors = g.reduce("errors", ops::joined({kSizes}, groups), Op::Add, {kGroup}, [&](Indices i, Indices k) {
    const Exprs group = ops::part(i, 1);
    const Expr scale = candidate(i[0], group);
    const Expr code = member(group, k) / scale;
    // In units of the first candidate, so that the squares neither overflow nor underflow.
    const Expr error = (code - clamp(apply(Op::Round, {code}), -8.0, 7.0)) * (scale / candidate(0, group));
    const Expr size = member(group, k) / candidate(0, group);
    return error * error * (size * size + spread(group));
  });
  const Value least = ops::reduce(g, Op::Min, errors, {0}, false);
  const Value scale = ops::table(g, "scale", groups, [&](Indices group) {
    Expr best = number(DType::I32, 0);
    for (int size = 1; size < kSizes; ++size)
      best = select(eq(errors(ops::joined({size}, group)), least(group)), size, best);
    return cast(DType::BF16, candidate(best, group));
  });
  const ops::Quantization q{.scale = scale, .axis = 0, .block = kGroup};
  return ops::dequantize(g, ops::quantize(g, matrix, q, DType::I4), q);
}

/// The same for each of a stack of matrices.
Value rounded_stack(GraphBuilder& g, const Value& stack, int bits) {
  const Exprs& shape = stack.shape();
  if (bits == 4 && is_int(shape[1] % kGroup, 0))
    return ops::reshape(g, rounded_to_int4(g, ops::reshape(g, stack, {shape[0] * shape[1], shape[2]})), shape);
  const Value side_by_side = ops::reshape(g, ops::transpose(g, stack, {1, 0, 2}), {shape[1], shape[0] * shape[2]});
  return ops::transpose(g, ops::reshape(g, rounded_to_int8(g, side_by_side, 1), {shape[1], shape[0], shape[2]}),
                        {1, 0, 2});
}

/// A product with a column for each word of a vocabulary loses far more in 4 bits than any other.
bool is_vocabulary(const Tensor& matrix) {
  return matrix.shape.size() == 2 && matrix.shape[1] >= std::max<int64_t>(16 * matrix.shape[0], 8192);
}

/// A language model's embeddings: a table that a node gathers from, if a product has the same vocabulary. Its words are
/// along this axis.
Value embeddings_of(const Node& node, const std::set<std::vector<int64_t>>& vocabularies, int axis) {
  const Value table = gathered_matrix_of(node, axis);
  return table && vocabularies.contains({table.constant->shape[1 - axis], table.constant->shape[axis]}) ? table
                                                                                                        : Value();
}

}  // namespace

Graph quantize_weights(Graph graph, int bits, bool groups_bytes) {
  std::set<std::vector<int64_t>> vocabularies;
  for (const Node& node : graph.nodes) {
    const Value matrix = large_matrix_of(node);
    if (matrix && is_vocabulary(*matrix.constant)) vocabularies.insert(matrix.constant->shape);
  }
  std::vector<Node> nodes;
  std::unordered_map<Buffer, Value> rounded;
  for (Node& node : graph.nodes) {
    node.definition.rewrite_bodies([&](Graph inner) { return quantize_weights(std::move(inner), bits, groups_bytes); });
    const Value tied = embeddings_of(node, vocabularies, 1);
    const Value table = tied ? tied : embeddings_of(node, vocabularies, 0);
    const Value matrix = table ? table : large_matrix_of(node);
    if (matrix && accumulator_type(matrix.dtype()) == DType::F32 && is_finite(*matrix.constant)) {
      Value& weight = rounded[matrix.buffer];
      if (!weight) {
        GraphBuilder g;
        g.origin = node.origin;
        const Value own = g.remember(matrix);
        const bool takes_four =
            bits == 4 && !table && matrix.constant->shape[0] >= kGroup && !is_vocabulary(*matrix.constant);
        weight = own.rank() == 3  ? rounded_stack(g, own, bits)
                 : takes_four     ? rounded_to_int4(g, own)
                 : table && !tied ? rounded_to_int8(g, own, 0)
                 : groups_bytes   ? rounded_to_int8_in_groups(g, own)
                                  : rounded_to_int8(g, own, 1);
        std::ranges::move(g.finish_fragment().nodes, std::back_inserter(nodes));
      }
      // A product widens its factors anyway.
      replace_input(node, matrix, weight,
                    [&](Indices at) { return cast(table ? table.dtype() : DType::F32, weight(at)); });
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace treadle
