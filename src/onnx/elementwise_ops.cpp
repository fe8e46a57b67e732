#include "ir/tiny_types.h"
#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "ops/scalar.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

std::string name_of(const Call& c) {
  std::string name;
  for (char letter : c.node.op) name += static_cast<char>(std::tolower(letter));
  return name;
}

template <Op Operation>
Results unary(const Call& c) {
  return primitive(c.g, name_of(c), Operation, {c[0]});
}

template <Op Operation>
Results binary(const Call& c) {
  return primitive(c.g, name_of(c), Operation, {c[0], c[1]});
}

template <Op Operation>
Results variadic(const Call& c) {
  Value result = c[0];
  for (size_t i = 1; i < c.inputs.size(); ++i) result = primitive(c.g, name_of(c), Operation, {result, c[i]});
  return result;
}

Results import_clip(const Call& c) {
  const auto bound = [&](const char* attribute, size_t input) {
    if (c.has(attribute)) return c.g.scalar(c[0].dtype(), c.real(attribute, 0));
    // A vector of one number does not give a scalar an axis.
    const Value given = c.optional(input);
    return given && given.rank() > c[0].rank() && is_int(product(given.shape()), 1) ? reshape(c.g, given, {}) : given;
  };
  return clip(c.g, c[0], bound("min", 1), bound("max", 2));
}

Results import_dropout(const Call& c) {
  const Expr ratio = c.optional(1) ? cast(DType::F32, c.scalar(1)) : number(DType::F32, 0.5);
  const Expr share = c.g.facts().simplify(select(c.optional(2) ? cast(DType::Bool, c.scalar(2)) : false, ratio, 0.0));
  if (c.g.facts().proves(eq(share, 0.0)))
    return Values{c[0], full(c.g, c[0].shape(), number(c.opset >= 10 ? DType::Bool : c[0].dtype(), 1))};
  c.g.require((share >= 0.0) & (share < 1.0), "the ratio must be at least 0, and less than 1");
  const Value draws =
      uniform(c.g, c[0].shape(), DType::F32, c.has("seed") ? std::optional<double>(c.integer("seed")) : std::nullopt);
  const Value kept = elementwise(c.g, "mask", {draws}, [&](const Exprs& e) { return e[0] >= share; });
  return Values{elementwise(c.g, "dropout", {widened(c.g, c[0]), kept},
                            [&](const Exprs& e) {
                              return cast(c[0].dtype(),
                                          e[0] * cast(e[0]->dtype, e[1]) / cast(e[0]->dtype, 1.0 - share));
                            }),
                kept};
}

Value cast_to(const Call& c, DType dtype) {
  const TinyRounding rounding{c.flag("saturate", true),
                              static_cast<TinyRounding::Mode>(c.choice("round_mode", {"up", "down", "nearest"}))};
  if (!is_tiny(dtype) || dtype == c[0].dtype()) return astype(c.g, c[0], dtype);
  return elementwise(c.g, "astype", {c[0]}, [&](const Exprs& e) { return to_tiny(dtype, e[0], rounding); });
}

Results import_bit_shift(const Call& c) {
  c.attribute("direction");
  return shift(c.g, c[0], c[1], c.choice("direction", {"RIGHT", "LEFT"}) == 1);
}

/// ONNX Runtime also lets the slope enlarge the input.
Results import_prelu(const Call& c) { return prelu(c.g, expand(c.g, c[0], c[1].shape()), c[1]); }

Results import_shrink(const Call& c) {
  require_numeric(c[0]);
  const double bias = c.real("bias", 0);
  const double limit = c.real("lambd", 0.5);
  return elementwise(c.g, "shrink", {c[0]}, [&](const Exprs& e) {
    const Expr x = cast(is_float(e[0]->dtype) ? accumulator_type(e[0]->dtype) : DType::F64, e[0]);
    return cast(e[0]->dtype, select(x < -limit, x + bias, select(x > limit, x - bias, 0.0)));
  });
}

Value gated(const Call& c, const std::function<Value(const Value&)>& gate) {
  require_same_dtype({c[0], c[1]});
  require_shape(c.g, c[1], c[0].shape());
  return astype(c.g, multiply(c.g, gate(widened(c.g, c[0])), widened(c.g, c[1])), c[0].dtype());
}

Value gelu_of(const Call& c, const Value& x) { return gelu(c.g, x, c.choice("approximate", {"none", "tanh"}) == 1); }

Value biased(const Call& c) { return c.optional(1) ? add(c.g, c[0], c[1]) : c[0]; }

Results import_mod(const Call& c) {
  if (c.flag("fmod") || !is_float(c[0].dtype()))
    return primitive(c.g, "mod", c.flag("fmod") ? Op::TruncMod : Op::Mod, {c[0], c[1]});
  require_same_dtype({c[0], c[1]});
  return elementwise(c.g, "mod", {c[0], c[1]}, [](const Exprs& e) { return scalar::float_remainder(e[0], e[1]); });
}

constexpr Importer kImporters[] = {
    {"Abs", unary<Op::Abs>},
    {"Acos", unary<Op::Acos>},
    {"Acosh", unary<Op::Acosh>},
    {"Add", binary<Op::Add>},
    {"And", binary<Op::And>},
    {"Asin", unary<Op::Asin>},
    {"Asinh", unary<Op::Asinh>},
    {"Atan", unary<Op::Atan>},
    {"Atanh", unary<Op::Atanh>},
    {"BitCast", [](const Call& c) -> Results { return reinterpret(c.g, c[0], dtype_of(c.integer("to"))); }},
    {"BitShift", import_bit_shift},
    {"BitwiseAnd", binary<Op::And>},
    {"BitwiseNot", unary<Op::Not>},
    {"BitwiseOr", binary<Op::Or>},
    {"BitwiseXor", binary<Op::Xor>},
    {"Cast", [](const Call& c) -> Results { return cast_to(c, dtype_of(c.integer("to"))); }},
    {"CastLike", [](const Call& c) -> Results { return cast_to(c, c[1].dtype()); }},
    {"Ceil", unary<Op::Ceil>},
    {"Celu", [](const Call& c) -> Results { return elu(c.g, c[0], c.real("alpha", 1), 1, 1 / c.real("alpha", 1)); }},
    {"Clip", import_clip},
    {"Cos", unary<Op::Cos>},
    {"Cosh", unary<Op::Cosh>},
    {"Div", [](const Call& c) -> Results { return divide(c.g, c[0], c[1]); }},
    {"Dropout", import_dropout},
    {"Elu", [](const Call& c) -> Results { return elu(c.g, c[0], c.real("alpha", 1), 1, 1); }},
    {"Equal", binary<Op::Eq>},
    {"Erf", unary<Op::Erf>},
    {"Exp", unary<Op::Exp>},
    {"Expm1", unary<Op::Expm1>},
    {"Floor", unary<Op::Floor>},
    {"GeGLU", [](const Call& c) -> Results { return gated(c, [&](const Value& x) { return gelu_of(c, x); }); }},
    {"Gelu", [](const Call& c) -> Results { return gelu_of(c, c[0]); }},
    {"Greater", [](const Call& c) -> Results { return primitive(c.g, "less", Op::Lt, {c[1], c[0]}); }},
    {"GreaterOrEqual", [](const Call& c) -> Results { return primitive(c.g, "lessorequal", Op::Le, {c[1], c[0]}); }},
    {"HardSigmoid",
     [](const Call& c) -> Results { return hard_sigmoid(c.g, c[0], c.real("alpha", 0.2F), c.real("beta", 0.5)); }},
    {"HardSwish", [](const Call& c) -> Results { return hard_swish(c.g, c[0]); }},
    {"Identity", [](const Call& c) -> Results { return c[0]; }, true},
    {"IsInf",
     [](const Call& c) -> Results {
       return isinf(c.g, c[0], c.flag("detect_negative", true), c.flag("detect_positive", true));
     }},
    {"IsNaN", [](const Call& c) -> Results { return isnan(c.g, c[0]); }},
    {"LeakyRelu", [](const Call& c) -> Results { return leaky_relu(c.g, c[0], c.real("alpha", 0.01F)); }},
    {"Less", binary<Op::Lt>},
    {"LessOrEqual", binary<Op::Le>},
    {"Log", unary<Op::Log>},
    {"Log1p", unary<Op::Log1p>},
    {"Max", variadic<Op::Max>},
    {"Mean",
     [](const Call& c) -> Results {
       return divide(c.g, variadic<Op::Add>(c).values[0],
                     c.g.scalar(c[0].dtype(), static_cast<double>(c.inputs.size())));
     }},
    {"Min", variadic<Op::Min>},
    {"Mish", [](const Call& c) -> Results { return mish(c.g, c[0]); }},
    {"Mod", import_mod},
    {"Mul", binary<Op::Mul>},
    {"Neg", unary<Op::Neg>},
    {"Not", unary<Op::Not>},
    {"Or", binary<Op::Or>},
    {"PRelu", import_prelu},
    {"Pow", [](const Call& c) -> Results { return power(c.g, c[0], c[1]); }},
    {"Reciprocal", [](const Call& c) -> Results { return reciprocal(c.g, c[0]); }},
    {"Relu", [](const Call& c) -> Results { return relu(c.g, c[0]); }},
    {"Round", unary<Op::Round>},
    {"Selu",
     [](const Call& c) -> Results {
       return elu(c.g, c[0], c.real("alpha", 1.67326319F), c.real("gamma", 1.05070102F), 1);
     }},
    {"Shrink", import_shrink},
    {"Sigmoid", [](const Call& c) -> Results { return sigmoid(c.g, c[0]); }},
    {"Sign", [](const Call& c) -> Results { return sign(c.g, c[0]); }},
    {"Sin", unary<Op::Sin>},
    {"Sinh", unary<Op::Sinh>},
    {"Softplus", [](const Call& c) -> Results { return softplus(c.g, c[0]); }},
    {"Softsign", [](const Call& c) -> Results { return softsign(c.g, c[0]); }},
    {"Sqrt", unary<Op::Sqrt>},
    {"Sub", binary<Op::Sub>},
    {"Sum", variadic<Op::Add>},
    {"SwiGLU",
     [](const Call& c) -> Results {
       return gated(c, [&](const Value& x) { return swish(c.g, x, c.real("alpha", 1)); });
     }},
    {"Swish", [](const Call& c) -> Results { return swish(c.g, c[0], c.real("alpha", 1)); }},
    {"Tan", unary<Op::Tan>},
    {"Tanh", unary<Op::Tanh>},
    {"ThresholdedRelu", [](const Call& c) -> Results { return thresholded_relu(c.g, c[0], c.real("alpha", 1)); }},
    {"Where", [](const Call& c) -> Results { return where(c.g, c[0], c[1], c[2]); }},
    {"Xor", binary<Op::Xor>},
    {"com.microsoft.BiasGelu", [](const Call& c) -> Results { return gelu(c.g, biased(c), false); }},
    {"com.microsoft.FastGelu", [](const Call& c) -> Results { return gelu(c.g, biased(c), true); }},
    {"com.microsoft.Gelu", [](const Call& c) -> Results { return gelu(c.g, c[0], false); }},
    {"com.microsoft.QuickGelu", [](const Call& c) -> Results { return swish(c.g, c[0], c.real("alpha", 1.702F)); }},
};

}  // namespace

std::span<const Importer> elementwise_importers() { return kImporters; }

}  // namespace treadle::onnx
