// The coefficients are minimax fits of the relative error on the stated ranges, by Lawson's reweighted least squares.

#include <limits>
#include <numbers>

#include "ir/visit.h"
#include "lower/lower.h"

namespace treadle {
namespace {

constexpr double kRounder = 0x1.8p23;  ///< Adding it leaves the nearest integer in the low bits.

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double kLn2High = 355.0 / 512;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;

/// The constant term comes first.
Expr polynomial(const Expr& x, const std::vector<double>& coefficients) {
  Expr sum = number(DType::F32, coefficients.back());
  for (size_t i = coefficients.size() - 1; i-- > 0;) sum = fma(sum, x, coefficients[i]);
  return sum;
}

/// exp(x) = 2^n * exp(r), with |r| <= ln(2) / 2. Returns n, as an int32, and `scale * exp(r)`.
std::pair<Expr, Expr> split_exp(const Expr& x, double scale) {
  const Expr shifted = fma(x, std::numbers::log2e, kRounder);
  const Expr n = shifted - kRounder;
  const Expr r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
  std::vector coefficients = {1.0, 1.0, 0.499999934, 0.166665203, 0.0416683918, 0.00836875603, 0.00138145177};
  for (double& coefficient : coefficients) coefficient *= scale;
  return {bitcast(DType::I32, shifted) - 0x4b400000, polynomial(r, coefficients)};
}

Expr expand_exp(const Expr& input) {
  // Masked attention feeds huge negative numbers. They bypass the arithmetic, since underflow is slow on many CPUs.
  const Expr underflows = input < -103.98;
  const auto [exponent, y] = split_exp(select(underflows, number(DType::F32, 0), min(input, 89.0)), 1);
  // Scaling in two steps reaches the subnormal numbers and infinity.
  const Expr half = exponent >> 1;
  return select(underflows, 0.0, y * two_to_the(half) * two_to_the(exponent - half));
}

/// exp(x) + 1, as every sigmoid has it. Beside the 1 no small power counts, so one step of scaling is enough.
Expr expand_exp_plus_one(const Expr& input) {
  const Expr above = select(input < -20.0, -20.0, input);
  const auto [exponent, y] = split_exp(select(above > 89.0, 89.0, above), 2);
  return fma(y, two_to_the(exponent - 1), 1.0);
}

/// Near 0, where subtracting 1 would cancel, it is the Taylor series.
Expr expand_expm1(const Expr& x) {
  const Expr series = x * polynomial(x, {1, 1 / 2.0, 1 / 6.0, 1 / 24.0, 1 / 120.0, 1 / 720.0, 1 / 5040.0, 1 / 40320.0});
  return select(apply(Op::Abs, {x}) < 0.5, series, expand_exp(x) - 1.0);
}

/// log(x) = n * ln(2) + 2 * atanh(s), where x = 2^n * (1 + f), s = f / (2 + f), and 1 + f is within sqrt(2) of 1.
Expr expand_log(const Expr& x) {
  const Expr is_subnormal = x < 0x1p-126;
  const Expr bits = bitcast(DType::I32, select(is_subnormal, x * 0x1p23, x));
  const Expr exponent = (bits - 0x3f3504f3) >> 23;  // The constant is sqrt(1/2).
  const Expr f = bitcast(DType::F32, bits - (exponent << 23)) - 1.0;
  const Expr n = cast(DType::F32, select(is_subnormal, exponent - 23, exponent));
  const Expr s = f / (f + 2.0);
  const Expr z = s * s;
  // 2 * s = f - s * f, which keeps the leading term exact.
  const Expr of_fraction = fma(s, fma(z, polynomial(z, {0.666667764, 0.399775372, 0.298718551}), -f), f);
  const Expr usual = fma(n, kLn2High, fma(n, kLn2Low, of_fraction));
  const Expr unusual = select(x < 0.0, std::numeric_limits<double>::quiet_NaN(), select(eq(x, 0.0), -kInfinity, x));
  return select((x > 0.0) & (x < kInfinity), usual, unusual);
}

/// x * P(x^2) / Q(x^2), for an odd function that is 1 in float32 from `limit` on.
Expr saturating_odd(const Expr& x, double limit, const std::vector<double>& p, const std::vector<double>& q) {
  const Expr square = x * x;
  const Expr ratio = x * polynomial(square, p) / polynomial(square, q);
  // Past the limit the input itself clamps to exactly 1 or -1.
  return clamp(select(apply(Op::Abs, {x}) < limit, ratio, x), -1.0, 1.0);
}

/// x = n * pi / 2 + r, with |r| <= pi / 4, where the Taylor series of the sine and the cosine are short. Only a large x
/// goes to the C library, which takes one lane at a time.
Expr expand_sine(const Expr& e) {
  constexpr double kHalfPi = std::numbers::pi / 2;
  constexpr auto kHigh = static_cast<float>(kHalfPi);
  constexpr auto kMiddle = static_cast<float>(kHalfPi - kHigh);
  constexpr double kLow = kHalfPi - kHigh - kMiddle + 6.123233995736766e-17;  // The last is what a double lacks.
  const Expr& x = e[0];
  const Expr shifted = fma(x, 1 / kHalfPi, kRounder);
  const Expr n = shifted - kRounder;
  const Expr r = fma(n, -kLow, fma(n, -kMiddle, fma(n, -kHigh, x)));
  const Expr square = r * r;
  const Expr sine = fma(r * square, polynomial(square, {-1 / 6.0, 1 / 120.0, -1 / 5040.0, 1 / 362880.0}), r);
  const Expr cosine = polynomial(square, {1, -1 / 2.0, 1 / 24.0, -1 / 720.0, 1 / 40320.0, -1 / 3628800.0});
  const Expr quadrant = bitcast(DType::I32, shifted) + (e->op == Op::Cos ? 1 : 0);
  const Expr size = bitcast(DType::I32, select(eq(quadrant & 1, 0), sine, cosine));
  Expr usual = bitcast(DType::F32, apply(Op::Xor, {size, (quadrant & 2) << 30}));
  if (e->op == Op::Sin) usual = select(eq(x, 0.0), x, usual);
  const Expr is_large = apply(Op::Abs, {x}) > 0x1p17;
  return if_else(x->lanes == 1 ? is_large : apply(Op::ReduceMax, {is_large}), select(is_large, e, usual), usual);
}

bool is_one(const Expr& e) { return same(e, broadcast(number(DType::F32, 1), e->lanes)); }

/// GELU divides by the root of 2. A product with its inverse is faster, and erf makes less than 1e-7 of the difference.
Expr without_division(const Expr& x) {
  if (x->op != Op::Div) return x;
  const Expr& divisor = x[1]->op == Op::Broadcast ? x[1][0] : x[1];
  const bool is_moderate = divisor->op == Op::Const && divisor->value.f >= 1 && divisor->value.f <= 2;
  return is_moderate ? x[0] * (1 / divisor->value.f) : x;
}

Expr expand(const Expr& e) {
  if (e->dtype != DType::F32) return e;
  switch (e->op) {
    case Op::Exp: return expand_exp(e[0]);
    case Op::Log: return expand_log(e[0]);
    case Op::Expm1: return expand_expm1(e[0]);
    case Op::Sin:
    case Op::Cos: return expand_sine(e);
    case Op::Tanh:
      return saturating_odd(e[0], 9.02, {0.999999979, 0.133797186, 0.00349403534, 2.05834934e-05, 1.33190874e-08},
                            {1, 0.467130338, 0.0258710762, 0.000328309409, 7.76202607e-07});
    case Op::Erf:
      return saturating_odd(without_division(e[0]), 3.92,
                            {1.12837915, 0.190407143, 0.0527488176, 0.0037656474, 0.000284883654, 2.05008521e-06},
                            {1, 0.502076678, 0.114109396, 0.0149692772, 0.00116254335, 3.80917423e-05});
    default: return e;
  }
}

/// The same for a quotient that has a name, and that only erf reads.
Stmt without_named_divisions(const Stmt& body) {
  std::unordered_map<const ExprNode*, bool> only_in_erf;
  const auto note = [&](const Exprs& operands, bool is_erf) {
    for (const Expr& e : operands) {
      if (e->op == Op::Var && e->dtype == DType::F32) only_in_erf.try_emplace(e.get(), true).first->second &= is_erf;
    }
  };
  bool has_erf = false;
  visit_exprs(body, [&](const Expr& e) {
    has_erf |= e->op == Op::Erf;
    note(e->args, e->op == Op::Erf);
  });
  if (!has_erf) return body;
  visit(body, [&](const Stmt& s) { note(s->args, false); });
  return rewrite(body, [&](const Stmt& s) {
    return s->kind == StmtKind::Let && only_in_erf[s->var.get()] ? let(s->var, without_division(s->args[0])) : s;
  });
}

}  // namespace

Kernel expand_math(const Kernel& kernel) {
  const Stmt body = rewrite_exprs(without_named_divisions(kernel.body), [](const Expr& e) {
    const bool adds_one = e->op == Op::Add && e->dtype == DType::F32 && e[0]->op == Op::Exp && is_one(e[1]);
    return adds_one ? expand_exp_plus_one(e[0][0]) : e;
  });
  return with_body(kernel, rewrite_exprs(body, expand));
}

}  // namespace treadle
