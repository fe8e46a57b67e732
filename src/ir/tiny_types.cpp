#include "ir/tiny_types.h"

#include <limits>

namespace treadle {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Format {
  int mantissa;
  int bias;
  int largest;  ///< The code of the largest number.
  int nan;      ///< Zero if there is none. At 0x80, it takes the place of a negative zero.
  bool has_infinity = false;
};

Format format_of(DType dtype) {
  constexpr Format kFormats[] = {{3, 7, 0x7e, 0x7f},  {3, 8, 0x7f, 0x80}, {2, 15, 0x7b, 0x7e, true},
                                 {2, 16, 0x7f, 0x80}, {3, 1, 0x1f, 0},    {2, 3, 0x1f, 0},
                                 {1, 1, 0x7, 0}};
  return kFormats[static_cast<int>(dtype) - static_cast<int>(DType::F8E4M3FN)];
}

Expr word(int value) { return number(DType::I32, value); }

Expr encode_integer(DType dtype, const Expr& e) {
  const int count = 1 << bits_of(dtype);
  const int least = dtype == DType::I4 || dtype == DType::I2 ? -count / 2 : 0;
  const Expr whole = cast(DType::I32, e);
  return (is_float(e->dtype) ? select((whole >= least) & (whole < least + count), whole, 0) : whole) & (count - 1);
}

Expr encode_exponent(const Expr& x, TinyRounding rounding) {
  using Mode = TinyRounding::Mode;
  const Expr bits = bitcast(DType::I32, x) & 0x7fffffff;
  const int bump = rounding.mode == Mode::Up ? 0x7fffff : rounding.mode == Mode::Nearest ? 0x400000 : 0;
  // The least of them, 2^-127, is a subnormal float32.
  const Expr code = select(bits <= 0x400000, 0, (min(bits, 0x7f800000) + bump) >> 23);
  return select(ne(x, x), 255, rounding.saturates ? min(code, 254) : select(bits < 0x400000, 255, code));
}

Expr encode(DType dtype, const Expr& x, bool saturates) {
  const Format f = format_of(dtype);
  const Expr size = apply(Op::Abs, {x});
  const Expr bounded = select(size < 0x1p20, size, 0x1p20);
  const Expr exponent = max((bitcast(DType::I32, bounded) >> 23) - 127, 1 - f.bias);
  // A fraction that rounds up to the next power of two carries into the exponent by itself.
  const Expr steps = cast(DType::I32, apply(Op::Round, {bounded * two_to_the(word(f.mantissa) - exponent)}));
  const Expr exact = ((exponent + (f.bias - 1)) << f.mantissa) + steps;
  const Expr code = min(exact, saturates || f.nan == 0 ? f.largest : f.largest + 1);
  const Expr sign = (bitcast(DType::I32, x) >> 31) & (1 << (bits_of(dtype) - 1));
  if (f.nan == 0x80) return select(ne(x, x), 0x80, select(eq(code, 0), 0, code | sign));
  return select(ne(x, x), f.nan == 0 ? apply(Op::Xor, {sign, f.largest + 1}) : sign | f.nan, code | sign);
}

}  // namespace

Expr from_tiny(const Expr& e) {
  const int bits = bits_of(e->dtype);
  Expr code = cast(DType::I32, bitcast(DType::U8, e)) & ((1 << bits) - 1);
  if (e->dtype == DType::I4 || e->dtype == DType::I2) return (code << (32 - bits)) >> (32 - bits);
  if (is_tiny_integer(e->dtype)) return code;
  if (e->dtype == DType::F8E8M0) return select(eq(code, 255), kNan, bitcast(DType::F32, max(code << 23, 0x400000)));
  const Format f = format_of(e->dtype);
  const Expr size = code & ((1 << (bits - 1)) - 1);
  const Expr exponent = max(size >> f.mantissa, 1);
  Expr value = cast(DType::F32, size - ((exponent - 1) << f.mantissa)) * two_to_the(exponent - (f.bias + f.mantissa));
  if (f.nan != 0) value = select(f.nan == 0x80 ? eq(code, 0x80) : size > f.largest, kNan, value);
  if (f.has_infinity) value = select(eq(size, f.largest + 1), kInfinity, value);
  return select(eq(size, code), value, -value);
}

Expr to_tiny(DType dtype, const Expr& e, TinyRounding rounding) {
  const Expr code = is_tiny_integer(dtype)   ? encode_integer(dtype, e)
                    : dtype == DType::F8E8M0 ? encode_exponent(cast(DType::F32, e), rounding)
                                             : encode(dtype, cast(DType::F32, e), rounding.saturates);
  return bitcast(dtype, cast(DType::U8, code));
}

}  // namespace treadle
