#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/elementwise.h"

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
    return c.has(attribute) ? c.g.scalar(c[0].dtype(), c.real(attribute, 0)) : c.optional(input);
  };
  return clip(c.g, c[0], bound("min", 1), bound("max", 2));
}

Results import_dropout(const Call& c) {
  if (c.optional(2)) {
    const Expr drops = c.optional(1) ? cast(DType::Bool, c.scalar(1)) : true;
    c.g.require(~(cast(DType::Bool, c.scalar(2)) & drops), "dropout in training mode is not supported");
  }
  return Values{c[0], full(c.g, c[0].shape(), number(c.opset >= 10 ? DType::Bool : c[0].dtype(), 1))};
}

Results import_mod(const Call& c) {
  if (c.flag("fmod") || !is_float(c[0].dtype()))
    return primitive(c.g, "mod", c.flag("fmod") ? Op::TruncMod : Op::Mod, {c[0], c[1]});
  return elementwise(c.g, "mod", {primitive(c.g, "fmod", Op::TruncMod, {c[0], c[1]}), c[1]}, [](const Exprs& e) {
    const Expr zero = number(e[0]->dtype, 0);
    return select(eq(e[0], 0), select(e[1] < 0, -zero, zero), select(ne(e[0] < 0, e[1] < 0), e[0] + e[1], e[0]));
  });
}

constexpr Importer kImporters[] = {
    {"Abs", unary<Op::Abs>},
    {"Add", binary<Op::Add>},
    {"And", binary<Op::And>},
    {"BitwiseAnd", binary<Op::And>},
    {"BitwiseNot", unary<Op::Not>},
    {"BitwiseOr", binary<Op::Or>},
    {"BitwiseXor", binary<Op::Xor>},
    {"Cast", [](const Call& c) -> Results { return astype(c.g, c[0], dtype_of(c.integer("to"))); }},
    {"CastLike", [](const Call& c) -> Results { return astype(c.g, c[0], c[1].dtype()); }},
    {"Ceil", unary<Op::Ceil>},
    {"Clip", import_clip},
    {"Cos", unary<Op::Cos>},
    {"Div", [](const Call& c) -> Results { return divide(c.g, c[0], c[1]); }},
    {"Dropout", import_dropout},
    {"Equal", binary<Op::Eq>},
    {"Erf", unary<Op::Erf>},
    {"Exp", unary<Op::Exp>},
    {"Floor", unary<Op::Floor>},
    {"Gelu", [](const Call& c) -> Results { return gelu(c.g, c[0], c.choice("approximate", {"none", "tanh"}) == 1); }},
    {"Greater", [](const Call& c) -> Results { return primitive(c.g, "less", Op::Lt, {c[1], c[0]}); }},
    {"GreaterOrEqual", [](const Call& c) -> Results { return primitive(c.g, "lessorequal", Op::Le, {c[1], c[0]}); }},
    {"HardSigmoid",
     [](const Call& c) -> Results { return hard_sigmoid(c.g, c[0], c.real("alpha", 0.2F), c.real("beta", 0.5)); }},
    {"HardSwish", [](const Call& c) -> Results { return hard_swish(c.g, c[0]); }},
    {"Identity", [](const Call& c) -> Results { return c[0]; }},
    {"IsInf",
     [](const Call& c) -> Results {
       return isinf(c.g, c[0], c.flag("detect_negative", true), c.flag("detect_positive", true));
     }},
    {"IsNaN", [](const Call& c) -> Results { return isnan(c.g, c[0]); }},
    {"LeakyRelu", [](const Call& c) -> Results { return leaky_relu(c.g, c[0], c.real("alpha", 0.01F)); }},
    {"Less", binary<Op::Lt>},
    {"LessOrEqual", binary<Op::Le>},
    {"Log", unary<Op::Log>},
    {"Max", variadic<Op::Max>},
    {"Mean",
     [](const Call& c) -> Results {
       return divide(c.g, variadic<Op::Add>(c).values[0],
                     c.g.scalar(c[0].dtype(), static_cast<double>(c.inputs.size())));
     }},
    {"Min", variadic<Op::Min>},
    {"Mod", import_mod},
    {"Mul", binary<Op::Mul>},
    {"Neg", unary<Op::Neg>},
    {"Not", unary<Op::Not>},
    {"Or", binary<Op::Or>},
    {"PRelu", [](const Call& c) -> Results { return prelu(c.g, c[0], c[1]); }},
    {"Pow", [](const Call& c) -> Results { return power(c.g, c[0], c[1]); }},
    {"Reciprocal", [](const Call& c) -> Results { return reciprocal(c.g, c[0]); }},
    {"Relu", [](const Call& c) -> Results { return relu(c.g, c[0]); }},
    {"Round", unary<Op::Round>},
    {"Sigmoid", [](const Call& c) -> Results { return sigmoid(c.g, c[0]); }},
    {"Sign", [](const Call& c) -> Results { return sign(c.g, c[0]); }},
    {"Sin", unary<Op::Sin>},
    {"Softplus", [](const Call& c) -> Results { return softplus(c.g, c[0]); }},
    {"Sqrt", unary<Op::Sqrt>},
    {"Sub", binary<Op::Sub>},
    {"Sum", variadic<Op::Add>},
    {"Tanh", unary<Op::Tanh>},
    {"Where", [](const Call& c) -> Results { return where(c.g, c[0], c[1], c[2]); }},
    {"Xor", binary<Op::Xor>},
};

}  // namespace

std::span<const Importer> elementwise_importers() { return kImporters; }

}  // namespace treadle::onnx
