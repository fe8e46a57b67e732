#include "ir/evaluate.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "support/error.h"

namespace treadle {
namespace {

template <class T>
T float_operation(Op op, T a, T b, T c) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::fabs(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Erfc: return std::erfc(a);
    case Op::LogGamma: return std::lgamma(a);
    case Op::Sinh: return std::sinh(a);
    case Op::Cosh: return std::cosh(a);
    case Op::Asinh: return std::asinh(a);
    case Op::Acosh: return std::acosh(a);
    case Op::Atanh: return std::atanh(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan: return std::atan(a);
    case Op::Tan: return std::tan(a);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::TruncMod: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Min: return b < a || std::isnan(b) ? b : a;
    case Op::Max: return b > a || std::isnan(b) ? b : a;
    case Op::Fma: return std::fma(a, b, c);
    default: bug("operation {} is not defined on floats", static_cast<int>(op));
  }
}

int64_t divide(Op op, int64_t a, int64_t b) {
  const bool wants_quotient = op == Op::Div || op == Op::TruncDiv;
  if (b == -1) return wants_quotient ? static_cast<int64_t>(0 - static_cast<uint64_t>(a)) : 0;
  const bool round_down = (op == Op::Div || op == Op::Mod) && a % b != 0 && (a < 0) != (b < 0);
  if (wants_quotient) return (a / b) - (round_down ? 1 : 0);
  return (a % b) + (round_down ? b : 0);
}

uint64_t integer_operation(Op op, DType t, uint64_t a, uint64_t b, uint64_t c) {
  const auto sa = static_cast<int64_t>(a);
  const auto sb = static_cast<int64_t>(b);
  const bool less = is_signed(t) ? sa < sb : a < b;
  const int width = 8 * size_of(t);
  const uint64_t shift = b % width;
  switch (op) {
    case Op::Neg: return 0 - a;
    case Op::Not: return t == DType::Bool ? a ^ 1 : ~a;
    case Op::Abs: return is_signed(t) && sa < 0 ? 0 - a : a;
    case Op::PopCount: return std::popcount(a << (64 - width));
    case Op::TrailingZeros: return std::min(std::countr_zero(a), width);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div:
    case Op::TruncDiv:
      if (b == 0) return 0;
      return is_signed(t) ? divide(op, sa, sb) : a / b;
    case Op::Mod:
    case Op::TruncMod:
      if (b == 0) return a;
      return is_signed(t) ? divide(op, sa, sb) : a % b;
    case Op::Min: return less ? a : b;
    case Op::Max: return less ? b : a;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Shl: return a << shift;
    case Op::Shr: return is_signed(t) ? sa >> shift : a >> shift;
    case Op::Fma: return (a * b) + c;
    default: bug("operation {} is not defined on integers", static_cast<int>(op));
  }
}

template <class T>
Scalar comparison(Op op, T a, T b) {
  switch (op) {
    case Op::Eq: return {.i = a == b};
    case Op::Ne: return {.i = a != b};
    case Op::Lt: return {.i = a < b};
    default: return {.i = a <= b};
  }
}

template <class T>
double integer_to_float(T value, DType to) {
  return to == DType::F64 ? static_cast<double>(value) : static_cast<float>(value);
}

}  // namespace

Scalar evaluate(Op op, DType operand, const Scalar* values) {
  const Scalar a = values[0];
  const Scalar b = values[1];
  const Scalar c = values[2];
  if (op == Op::Select || op == Op::If) return a.i ? b : c;
  if (is_comparison(op)) {
    if (is_float(operand)) return comparison(op, a.f, b.f);
    return operand == DType::U64 ? comparison<uint64_t>(op, a.i, b.i) : comparison(op, a.i, b.i);
  }
  if (operand == DType::F64) return {.f = float_operation(op, a.f, b.f, c.f)};
  if (is_float(operand)) {
    const auto narrow = [](Scalar s) { return static_cast<float>(s.f); };
    return normalize(operand, {.f = float_operation(op, narrow(a), narrow(b), narrow(c))});
  }
  return normalize(operand, {.i = static_cast<int64_t>(integer_operation(op, operand, a.i, b.i, c.i))});
}

Scalar convert(DType from, DType to, Scalar value) {
  if (is_float(from) == is_float(to)) return normalize(to, value);
  if (is_float(to)) {
    return normalize(
        to, {.f = from == DType::U64 ? integer_to_float<uint64_t>(value.i, to) : integer_to_float(value.i, to)});
  }
  const double x = value.f;
  if (to == DType::Bool) return {.i = x != 0};
  if (to == DType::U64 && x >= 0x1p63 && x < 0x1p64) return {.i = static_cast<int64_t>(static_cast<uint64_t>(x))};
  const double limit = size_of(to) == 8 || to == DType::U32 ? 0x1p63 : 0x1p31;
  return normalize(to, {.i = static_cast<int64_t>(std::fabs(x) < limit ? x : -limit)});
}

}  // namespace treadle
