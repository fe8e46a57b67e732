// The ops that ONNX Runtime's optimizer makes of several others. Treadle takes them apart, and fuses by itself.

#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// The node's activation, if it has one. `parameter` gets a position among the activation's own, and its default.
Value activated(const Call& c, const Value& x, const std::function<double(size_t, double)>& parameter) {
  const std::string name = c.has("activation") ? c.text("activation") : "";
  if (name.empty()) return x;
  if (name == "Relu") return relu(c.g, x);
  if (name == "Sigmoid") return sigmoid(c.g, x);
  if (name == "Tanh") return primitive(c.g, "tanh", Op::Tanh, {x});
  if (name == "Softplus") return softplus(c.g, x);
  if (name == "Softsign") return softsign(c.g, x);
  if (name == "HardSwish") return hard_swish(c.g, x);
  if (name == "LeakyRelu") return leaky_relu(c.g, x, parameter(0, 0.01F));
  if (name == "ThresholdedRelu") return thresholded_relu(c.g, x, parameter(0, 1));
  if (name == "HardSigmoid") return hard_sigmoid(c.g, x, parameter(0, 0.2F), parameter(1, 0.5));
  if (name == "Elu") return elu(c.g, x, parameter(0, 1), 1, 1);
  if (name == "Selu") return elu(c.g, x, parameter(0, 1.6732632F), parameter(2, 1.050701F), 1);
  if (name == "Clip")
    return clip(c.g, x, c.g.scalar(x.dtype(), parameter(0, 0)), c.g.scalar(x.dtype(), parameter(1, 0)));
  if (name == "ScaledTanh")
    return float_function(c.g, "activation", x,
                          [&](const Expr& e) { return apply(Op::Tanh, {e * parameter(1, 1)}) * parameter(0, 1); });
  fail("the activation {} is not supported", quote(name));
}

Results import_fused_conv(const Call& c) {
  Value sums = c.as("Conv", {c[0], c[1], c.optional(2)})[0];
  if (c.optional(3)) sums = add(c.g, sums, c[3]);
  c.has("activation_params");
  return activated(c, sums, [&](size_t position, double) -> double {
    const auto& given = c.attribute("activation_params").reals;
    if (position >= given.size()) fail("activation_params has only {} entries", given.size());
    return given[position];
  });
}

Results import_fused_gemm(const Call& c) {
  constexpr const char* kNames[] = {"activation_alpha", "activation_beta", "activation_gamma"};
  for (const char* name : kNames) c.has(name);
  return activated(c, c.as("Gemm", {c[0], c[1], c.optional(2)})[0],
                   [&](size_t position, double usual) { return c.real(kNames[position], usual); });
}

Results import_channels_last_pool(const Call& c) {
  require_rank_at_least(c[0], 3);
  return move_axis(c.g, c.as("MaxPool", {move_axis(c.g, c[0], -1, 1)})[0], 1, -1);
}

constexpr Importer kImporters[] = {
    {"com.microsoft.FusedConv", import_fused_conv},
    {"com.microsoft.FusedGemm", import_fused_gemm},
    {"com.microsoft.NhwcMaxPool", import_channels_last_pool},
    {"com.microsoft.TransposeMatMul",
     [](const Call& c) -> Results { return c.as("com.microsoft.FusedMatMul", {c[0], c[1]}); }},
};

}  // namespace

std::span<const Importer> fused_importers() { return kImporters; }

}  // namespace treadle::onnx
