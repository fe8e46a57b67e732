// ONNX's quantized ops, and those that ONNX Runtime's quantizer writes.

#include "onnx/call.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/quantization.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Quantization by_attributes(const Call& c) {
  return {c[1], c.optional(2), c.integer("axis", 1), c.integer("block_size", 0), c.flag("saturate", true)};
}

Results import_quantize(const Call& c) {
  const DType dtype = c.dtype("output_dtype", c.optional(2) ? c[2].dtype() : DType::U8);
  return quantize(c.g, c[0], by_attributes(c), dtype,
                  c.dtype("precision", is_float(c[1].dtype()) ? c[1].dtype() : DType::F32));
}

Results import_dequantize(const Call& c) {
  return dequantize(c.g, c[0], by_attributes(c),
                    c.dtype("output_dtype", is_tiny(c[1].dtype()) ? DType::F32 : c[1].dtype()));
}

/// A vector with an entry for each position on an axis, so that it broadcasts along the `after` axes that follow.
Value along(const Call& c, const Value& p, int after) {
  if (!p || p.rank() != 1) return p;
  const Exprs shape = is_int(p.shape()[0], 1) ? Exprs() : joined(p.shape(), Exprs(after, 1));
  // Zero points that stay constants can be seen to be all alike.
  return p.constant ? c.g.constant({p.dtype(), *as_ints(shape), p.constant->bytes}, p.name()) : reshape(c.g, p, shape);
}

/// In a product, a vector belongs to the rows of the first operand, and to the columns of the second.
Value integer_product(const Call& c, const Value& a, const Value& a_zero, const Value& b, const Value& b_zero) {
  const Value left = centred(c.g, a, along(c, a_zero, 1));
  return matmul(c.g, left, centred(c.g, b, along(c, b_zero, 0)));
}

/// The scales of a product's columns. A vector times a matrix has no rows, and nor may they.
Value column_scales(const Call& c, const Value& a, const Value& scales) {
  return a.rank() == 1 && scales.rank() > 1 ? squeeze(c.g, scales, Ints{-2}) : along(c, scales, 0);
}

Value joint_scale(const Call& c, const Value& a, const Value& b) {
  return multiply(c.g, astype(c.g, a, DType::F32), astype(c.g, b, DType::F32));
}

Value requantized(const Call& c, const Value& sums, const Value& scale, size_t first) {
  return requantize(c.g, sums, divide(c.g, scale, astype(c.g, reshape(c.g, c[first], {}), DType::F32)), c[first + 1]);
}

Value scaled_product(const Call& c, const Value& sums, const Value& scale, const Value& bias) {
  const Value result = multiply(c.g, astype(c.g, sums, DType::F32), scale);
  return bias ? add(c.g, result, astype(c.g, bias, DType::F32)) : result;
}

Value integer_conv(const Call& c, const Value& x_zero, const Value& weight, const Value& weight_zero,
                   const Value& bias) {
  const Value x = centred(c.g, c[0], x_zero ? reshape(c.g, x_zero, {}) : x_zero);
  return c.as("Conv", {x, centred(c.g, weight, along(c, weight_zero, std::max(weight.rank() - 1, 0))), bias})[0];
}

Results import_qlinear_conv(const Call& c) {
  const Value sums = integer_conv(c, c[2], c[3], c[5], c.optional(8));
  return requantized(c, sums, joint_scale(c, reshape(c.g, c[1], {}), along(c, c[4], sums.rank() - 2)), 6);
}

Results import_qlinear_matmul(const Call& c) {
  const Value sums = integer_product(c, c[0], c[2], c[3], c[5]);
  return requantized(c, sums, joint_scale(c, along(c, c[1], 1), column_scales(c, c[0], c[4])), 6);
}

Results import_qgemm(const Call& c) {
  const auto operand = [&](size_t input, const char* flag) {
    return c.flag(flag) ? transpose(c.g, c[input], {1, 0}) : c[input];
  };
  const Value a = operand(0, "transA");
  Value sums = integer_product(c, a, c[2], operand(3, "transB"), c[5]);
  if (c.optional(6)) sums = add(c.g, sums, c[6]);
  const Value scale = multiply(c.g, joint_scale(c, c[1], c[4]), c.g.scalar(DType::F32, c.real("alpha", 1)));
  return c.optional(7) || c.optional(8) ? requantized(c, sums, scale, 7) : scaled_product(c, sums, scale, {});
}

Results import_product_to_float(const Call& c) {
  const Value sums = integer_product(c, c[0], c.optional(4), c[1], c.optional(5));
  // Unlike in ONNX's own products, a vector of the first operand's scales lies along the result's columns.
  const Value scale = joint_scale(c, column_scales(c, c[0], c[2]), column_scales(c, c[0], c[3]));
  return astype(c.g, scaled_product(c, sums, scale, c.optional(6)), c[2].dtype());
}

Results import_dynamic_product(const Call& c) {
  const Values a = quantize_dynamically(c.g, c[0]);
  const Value sums = integer_product(c, a[0], a[2], c[1], c.optional(3));
  return scaled_product(c, sums, joint_scale(c, a[1], column_scales(c, c[0], c[2])), c.optional(4));
}

/// The input at `first` as floats; its scale and zero point follow it.
Value real(const Call& c, size_t first) { return dequantize(c.g, c[first], {c[first + 1], c.optional(first + 2)}); }

/// The float op whose name follows "QLinear", between conversions. The result's scale and zero point are at `last`.
Value by_way_of_floats(const Call& c, const Values& operands, size_t last, DType dtype) {
  Values inputs = operands;
  const bool is_transposed = c.flag("channels_last");
  if (is_transposed) {
    require_rank_at_least(inputs[0], 3);
    inputs[0] = move_axis(c.g, inputs[0], -1, 1);
  }
  constexpr std::string_view kPrefix = "QLinear";
  Value result = c.as(c.node.op.substr(c.node.op.rfind(kPrefix) + kPrefix.size()), inputs, 13)[0];
  if (is_transposed) result = move_axis(c.g, result, 1, -1);
  return quantize(c.g, result, {c[last], c.optional(last + 1)}, dtype);
}

Results unary(const Call& c) { return by_way_of_floats(c, {real(c, 0)}, 3, c[0].dtype()); }
Results binary(const Call& c) { return by_way_of_floats(c, {real(c, 0), real(c, 3)}, 6, c[0].dtype()); }

/// The axis is the last by default, whatever the opset, and the reciprocal of the result's scale is rounded down.
Results import_qlinear_softmax(const Call& c) {
  const int axis = normalize_axis(c.integer("axis", -1), c[0].rank());
  const Value shares =
      softmax(c.g, real(c, 0), axis_range(axis, c.integer("opset", 13) >= 13 ? axis + 1 : c[0].rank()));
  const Value steps = primitive(c.g, "floor", Op::Floor, {reciprocal(c.g, reshape(c.g, c[3], {}))});
  return requantize(c.g, shares, steps, c.optional(4) ? c[4] : c.g.scalar(c[0].dtype(), 0));
}

Results import_qlinear_concat(const Call& c) {
  Values parts = {real(c, 2)};
  for (size_t first = 5; first < c.inputs.size(); first += 3) parts.push_back(real(c, first));
  return by_way_of_floats(c, parts, 0, c[1].dtype());
}

/// It is ONNX's, but may have its channels last.
Results import_runtime_qlinear_conv(const Call& c) {
  Values inputs;
  for (size_t i = 0; i < 9; ++i) inputs.push_back(c.optional(i));
  if (!c.flag("channels_last")) return c.as("QLinearConv", inputs);
  require_rank_at_least(c[0], 3);
  inputs[0] = move_axis(c.g, c[0], -1, 1);
  return move_axis(c.g, c.as("QLinearConv", inputs)[0], 1, -1);
}

/// Each table and each parameter of the norm has a scale, six inputs on, and a zero point, five after that.
Results import_quantized_embed_norm(const Call& c) {
  Values inputs = {c[0], c.optional(1)};
  for (size_t i = 2; i < 7; ++i)
    inputs.push_back(c.optional(i) ? dequantize(c.g, c[i], {c[i + 6], c.optional(i + 11)}) : Value());
  inputs.push_back(c.optional(7));
  c.optional(17);
  const Values results = c.as("com.microsoft.EmbedLayerNormalization", inputs);
  return Values{results[0], results[1]};
}

constexpr Importer kImporters[] = {
    {"ConvInteger", [](const Call& c) -> Results { return integer_conv(c, c.optional(2), c[1], c.optional(3), {}); }},
    {"DequantizeLinear", import_dequantize},
    {"DynamicQuantizeLinear", [](const Call& c) -> Results { return quantize_dynamically(c.g, c[0]); }},
    {"MatMulInteger",
     [](const Call& c) -> Results { return integer_product(c, c[0], c.optional(2), c[1], c.optional(3)); }},
    {"QLinearConv", import_qlinear_conv},
    {"QLinearMatMul", import_qlinear_matmul},
    {"QuantizeLinear", import_quantize},
    {"com.microsoft.DequantizeLinear", import_dequantize},
    {"com.microsoft.DynamicQuantizeMatMul", import_dynamic_product},
    {"com.microsoft.MatMulIntegerToFloat", import_product_to_float},
    {"com.microsoft.QEmbedLayerNormalization", import_quantized_embed_norm},
    {"com.microsoft.QGemm", import_qgemm},
    {"com.microsoft.QLinearAdd", binary},
    {"com.microsoft.QLinearAveragePool", unary},
    {"com.microsoft.QLinearConcat", import_qlinear_concat},
    {"com.microsoft.QLinearConv", import_runtime_qlinear_conv},
    {"com.microsoft.QLinearGlobalAveragePool", unary},
    {"com.microsoft.QLinearLeakyRelu", unary},
    {"com.microsoft.QLinearMul", binary},
    {"com.microsoft.QLinearSigmoid", unary},
    {"com.microsoft.QLinearSoftmax", import_qlinear_softmax},
    {"com.microsoft.QLinearWhere",
     [](const Call& c) -> Results { return by_way_of_floats(c, {c[0], real(c, 1), real(c, 4)}, 7, c[1].dtype()); }},
    {"com.microsoft.QuantizeLinear", import_quantize},
};

}  // namespace

std::span<const Importer> quantized_importers() { return kImporters; }

}  // namespace treadle::onnx
