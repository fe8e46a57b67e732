// ONNX Runtime's mixtures of experts, with weights as floats or as packed codes.

#include <limits>

#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/packing.h"
#include "ops/reduction.h"
#include "ops/segments.h"
#include "ops/sort.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// A layer of all the experts. The bias may be absent.
struct Layer {
  Value weights;  ///< (experts, K, N)
  Value bias;
};

/// The experts that each token goes to, and how much each counts. Both are (tokens, k).
struct Routes {
  Value experts;
  Value shares;
};

Value swiglu(const Call& c, const Value& gates, const Value& ups) {
  const double limit = c.real("swiglu_limit", std::numeric_limits<double>::infinity());
  const Value gate = elementwise(c.g, "clip", {gates}, [&](const Exprs& e) { return min(e[0], limit); });
  const double shift = c.real("activation_beta", 0);
  return elementwise(c.g, "swiglu", {swish(c.g, gate, c.real("activation_alpha", 1)), ups},
                     [&](const Exprs& e) { return e[0] * (clamp(e[1], -limit, limit) + shift); });
}

/// `third` is the result of the layer beside the first, and may be absent.
Value activate(const Call& c, const Value& first, const Value& third) {
  GraphBuilder& g = c.g;
  const size_t kind = c.choice("activation_type", {"relu", "gelu", "silu", "identity", "swiglu"});
  const int64_t fusion = c.integer("swiglu_fusion", 0);
  if (kind == 4) {
    if (third && fusion == 0) return swiglu(c, first, third);
    if (third || fusion < 1 || fusion > 2)
      fail("swiglu needs either fc3_experts_weights, or a swiglu_fusion of 1 or 2");
    const Expr width = first.shape()[1] / 2;
    g.require(eq(width * 2, first.shape()[1]), "cannot cut {} into gates and values", {first.shape()});
    const auto half = [&](int which) {
      return g.compute("half", {first.shape()[0], width},
                       [&](Indices i) { return first({i[0], fusion == 1 ? i[1] * 2 + which : i[1] + width * which}); });
    };
    return swiglu(c, half(0), half(1));
  }
  // These count only for swiglu.
  for (const char* name : {"swiglu_limit", "activation_alpha", "activation_beta"}) c.has(name);
  const Value x = kind == 0   ? relu(g, first)
                  : kind == 1 ? gelu(g, first, true)
                  : kind == 2 ? swish(g, first, 1)
                              : first;
  return third ? multiply(g, x, third) : x;
}

Value mix_experts(const Call& c, const Routes& routes, const std::array<Layer, 3>& layers, Precision precision) {
  GraphBuilder& g = c.g;
  c.require_default("use_sparse_mixer");
  c.require_default("swiglu_limit_after_activation");
  require_rank_at_least(c[0], 2);
  const Exprs& pairs = routes.experts.shape();
  const Expr& width = c[0].shape().back();
  const Value tokens = reshape(g, widened(g, c[0]), {pairs[0], width});
  const Value picks = ravel(g, routes.experts);
  const auto apply_layer = [&](const Value& x, const Layer& layer) {
    if (!layer.weights) return Value();
    require_rank(layer.weights, 3);
    g.require(eq(layer.weights.shape()[0], c[1].shape()[1]), "there are {} experts, but scores for {}",
              {layer.weights.shape()[0], c[1].shape()[1]});
    const Value y = picked_matmul(g, x, widened(g, layer.weights), picks, precision);
    if (layer.bias) require_shape(g, layer.bias, {layer.weights.shape()[0], y.shape()[1]});
    return layer.bias ? add(g, y, widened(g, take(g, layer.bias, picks, 0))) : y;
  };
  const Value rows =
      g.compute("repeat", {picks.shape()[0], width}, [&](Indices i) { return tokens({i[0] / pairs[1], i[1]}); });
  const Value results = apply_layer(activate(c, apply_layer(rows, layers[0]), apply_layer(rows, layers[2])), layers[1]);
  require_shape(g, results, rows.shape());
  const Value mixed = g.reduce("mix", tokens.shape(), Op::Add, {pairs[1]}, [&](Indices i, Indices k) {
    return cast(results.dtype(), routes.shares({i[0], k[0]})) * results({i[0] * pairs[1] + k[0], i[1]});
  });
  return reshape(g, astype(g, mixed, c[0].dtype()), c[0].shape());
}

Values best_scores(const Call& c, const Value& scores) {
  require_rank(scores, 2);
  if (c.integer("k", 1) < 1) fail("k must be positive, not {}", c.integer("k"));
  return topk(c.g, scores, c.g.to_index(c.integer("k", 1)), 1, true);
}

Value normalized(const Call& c, const Value& shares) {
  if (!c.flag("normalize_routing_weights")) return shares;
  return elementwise(c.g, "normalize", {shares, reduce(c.g, Op::Add, shares, {1}, true)},
                     [](const Exprs& e) { return select(eq(e[1], 0.0), 0.0, e[0] / e[1]); });
}

Results import_experts(const Call& c) {
  const auto layer = [&](const Value& weights, size_t bias) {
    return weights ? Layer{transpose(c.g, weights, {0, 2, 1}), c.optional(bias)} : Layer();
  };
  const Values best = best_scores(c, softmax(c.g, widened(c.g, c[1]), {-1}));
  return mix_experts(c, {best[1], normalized(c, best[0])}, {layer(c[2], 3), layer(c[4], 5), layer(c.optional(6), 7)},
                     Precision::Float32);
}

/// The inputs of layer `number` are its codes, scales and bias, and further on its zero points.
Layer unpack_layer(const Call& c, size_t number) {
  const size_t first = 2 + (3 * number);
  const std::string own_bits = "fc" + std::to_string(number + 1) + "_expert_weight_bits";
  const int64_t bits = c.integer(own_bits, c.integer("expert_weight_bits", 4));
  if (number == 2 && !c.optional(first)) return {};
  if (bits != 2 && bits != 4 && bits != 8) fail("weights must have 2, 4 or 8 bits, not {}", bits);
  const Value& codes = c[first];
  const Value& scales = c[first + 1];
  const Value zeros = c.optional(11 + number);
  require_rank(codes, 3);
  require_float(scales);
  if (codes.dtype() != DType::U8 || (zeros && zeros.dtype() != DType::U8)) fail("packed codes must be uint8");
  const Exprs shape = {codes.shape()[0], codes.shape()[2] * (8 / bits), codes.shape()[1]};
  const int64_t block = c.integer("block_size", 0);
  const bool has_blocks = scales.rank() == 3;
  if (has_blocks && (block < 1 || block > kMaxSize)) fail("scales of 3 dimensions need a block_size");
  require_shape(c.g, scales,
                has_blocks ? Exprs{shape[0], shape[2], ceil_div(shape[1], block)} : Exprs{shape[0], shape[2]});
  if (zeros)
    require_shape(c.g, zeros, replaced(scales.shape(), scales.rank() - 1, ceil_div(scales.shape().back() * bits, 8)));
  const Value weights = c.g.compute("unpack_weights", shape, [&](Indices i) {
    const Exprs group = has_blocks ? Exprs{i[0], i[2], i[1] / block} : Exprs{i[0], i[2]};
    const Expr zero = zeros ? code_at(zeros, bits, group) : Expr(1 << (bits - 1));
    return (cast(DType::F32, code_at(codes, bits, {i[0], i[2], i[1]})) - cast(DType::F32, zero)) *
           cast(DType::F32, scales(group));
  });
  return {weights, c.optional(first + 2)};
}

Results import_quantized_experts(const Call& c) {
  GraphBuilder& g = c.g;
  c.choice("quant_type", {"int"});
  if (c.integer("weights_prepacked", -1) == 1) fail("weights that are packed for a GPU are not supported");
  c.require_absent(15, {"fc1_global_scale", "fc2_global_scale", "fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale",
                        "fc2_act_block_scale"});
  const Values best = best_scores(c, widened(g, c[1]));
  // The softmax is over the chosen experts, so it is normalized anyway.
  c.has("normalize_routing_weights");
  const Value shares =
      c.optional(14) ? normalized(c, gather_elements(g, widened(g, c[14]), best[1], 1)) : softmax(g, best[0], {1});
  return mix_experts(c, {best[1], shares}, {unpack_layer(c, 0), unpack_layer(c, 1), unpack_layer(c, 2)},
                     c.integer("accuracy_level", 0) == 4 ? Precision::Int8 : Precision::Float32);
}

constexpr Importer kImporters[] = {
    {"com.microsoft.MoE", import_experts},
    {"com.microsoft.QMoE", import_quantized_experts},
};

}  // namespace

std::span<const Importer> expert_importers() { return kImporters; }

}  // namespace treadle::onnx
