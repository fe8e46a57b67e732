#include "ops/scalar.h"

#include <algorithm>

#include "support/error.h"

namespace treadle::ops::scalar {
namespace {

Expr exp(const Expr& x) { return apply(Op::Exp, {x}); }

Expr integer_power(const Expr& base, const Expr& exponent) {
  const Expr one = number(base->dtype, 1);
  const Expr zero = number(base->dtype, 0);
  // By squaring. Any higher power of all but 0, 1 and -1 has overflowed anyway.
  Expr result = select((exponent >= 64) & eq(base & 1, 0), zero, one);
  Expr square = base;
  for (int bit = 0; bit < 6; ++bit, square = square * square)
    result = result * select(eq((exponent >> bit) & 1, 1), square, one);
  if (!is_signed(exponent->dtype)) return result;
  return select((exponent < 0) & ne(base, 1) & (is_signed(base->dtype) ? ne(base, -1) : true), zero, result);
}

struct Function {
  std::string_view name;
  size_t arity;
  Expr (*call)(const Exprs&);
};

constexpr Function kFunctions[] = {
    {"elu", 4, [](const Exprs& x) { return elu(x[0], x[1], x[2], x[3]); }},
    {"float_remainder", 2, [](const Exprs& x) { return float_remainder(x[0], x[1]); }},
    {"leaky_relu", 2, [](const Exprs& x) { return leaky_relu(x[0], x[1]); }},
    {"power", 2, [](const Exprs& x) { return power(x[0], x[1]); }},
    {"sigmoid", 1, [](const Exprs& x) { return sigmoid(x[0]); }},
    {"sign", 1, [](const Exprs& x) { return sign(x[0]); }},
    {"silu", 1, [](const Exprs& x) { return swish(x[0], 1.0); }},
};

}  // namespace

Expr log1p(const Expr& x) {
  const Expr sum = x + 1.0;
  return apply(Op::Log, {sum}) + (x - (sum - 1.0)) / sum;
}

Expr sigmoid(const Expr& x) { return 1.0 / (exp(-x) + 1.0); }

Expr swish(const Expr& x, const Expr& slope) { return x / (exp(x * -slope) + 1.0); }

Expr elu(const Expr& x, const Expr& alpha, const Expr& scale, const Expr& slope) {
  return select(x > 0.0, x, apply(Op::Expm1, {x * slope}) * alpha) * scale;
}

Expr softplus(const Expr& x) { return max(x, 0.0) + log1p(exp(-apply(Op::Abs, {x}))); }

Expr leaky_relu(const Expr& x, const Expr& slope) { return select(x < 0, x * slope, x); }

Expr sign(const Expr& x) {
  const bool has_sign = is_float(x->dtype) || is_signed(x->dtype);
  return select(x > 0, 1, has_sign ? select(x < 0, -1, x) : x);
}

Expr float_remainder(const Expr& a, const Expr& b) {
  const Expr rest = apply(Op::TruncMod, {a, b});
  const Expr zero = number(a->dtype, 0);
  return select(eq(rest, 0), select(b < 0, -zero, zero), select(ne(rest < 0, b < 0), rest + b, rest));
}

Expr power(const Expr& base, const Expr& exponent) {
  constexpr int kHighestMultipliedOut = 4;
  const DType dtype = base->dtype;
  const Expr x = cast(accumulator_type(dtype), base);
  Expr multiplied = x;
  for (int n = 1; n <= kHighestMultipliedOut; ++n, multiplied = multiplied * x) {
    if (exponent->op == Op::Const && cast(DType::F64, exponent)->value.f == n) return cast(dtype, multiplied);
  }
  if (is_integer(dtype) && is_integer(exponent->dtype)) return integer_power(base, exponent);
  const bool is_single = x->dtype == DType::F32 && accumulator_type(exponent->dtype) == DType::F32;
  const DType working = is_single ? DType::F32 : DType::F64;
  return cast(dtype, apply(Op::Pow, {cast(working, x), cast(working, exponent)}));
}

Expr call(std::string_view name, const Exprs& args) {
  const auto* function = std::ranges::find(kFunctions, name, &Function::name);
  if (function == std::end(kFunctions) || function->arity != args.size())
    bug("no function of {} elements is named {}", args.size(), name);
  return function->call(args);
}

}  // namespace treadle::ops::scalar
