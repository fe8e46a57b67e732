// Many integrated GPUs have no float64, which float32 models need too: for the carries of a scan, the positions of a
// resize, or a Fourier transform. Arithmetic, conversions, rounding and the square root here give IEEE 754's bits.
// `fma` rounds twice, and the other functions are series. One that is missing fails the build under its name.

#include "codegen/gpu/prelude.h"

namespace treadle {

std::string_view emulated_float64() {
  return R"(typedef u64 f64;
#define F64(function) emulated_float64_##function
#define bits_of_f64(x) (x)
#define f64_of_bits(x) ((u64)(x))
#define SIGN 0x8000000000000000ul
#define INFINITE 0x7ff0000000000000ul
#define NOT_A_NUMBER 0x7ff8000000000000ul
#define ONE 0x3ff0000000000000ul
#define negate_f64(a) ((a) ^ SIGN)
#define subtract_f64(a, b) add_f64(a, negate_f64(b))
#define compare_f64(a, relation, b) (order_of(a, b) relation 0.0f)
#define IS_NAN(a) (((a) & ~SIGN) > INFINITE)

// The last bit says whether any that fell off was set.
u64 shift_sticky(u64 m, i32 by) { return by > 63 ? m != 0 : (m >> by) | (m << 1 << (63 - by) != 0); }
// The magnitude nearest to m * 2^e, in a format with so many bits of fraction and this bias.
u64 round_to(u64 m, i32 e, i32 fraction, i32 bias) {
  if (m == 0) return 0;
  const i32 zeros = clz(m), field = e + 63 - zeros + bias;
  if (field > 2 * bias) return (u64)(2 * bias + 1) << fraction;
  m = shift_sticky(m << zeros, 61 - fraction + max(1 - field, 0));
  return ((u64)max(field - 1, 0) << fraction) + ((m + 1 + (m >> 2 & 1)) >> 2);
}
f64 pack(u64 sign, u64 m, i32 e) { return (sign & SIGN) | round_to(m, e, 52, 1023); }
// A finite number other than 0 is mantissa * 2^exponent, and bit 52 is the mantissa's highest.
i32 lift_of(f64 a) { return max((i32)clz(a & ~SIGN) - 11, 0); }
u64 mantissa_of(f64 a) { return (a << lift_of(a) & 0xffffffffffffful) | (u64)((a & ~SIGN) != 0) << 52; }
i32 exponent_of(f64 a) { return max((i32)(a >> 52 & 0x7ff), 1) - lift_of(a) - 1075; }

float order_of(f64 a, f64 b) {
  const i64 x = a & SIGN ? -(i64)(a & ~SIGN) : (i64)a, y = b & SIGN ? -(i64)(b & ~SIGN) : (i64)b;
  return IS_NAN(a) || IS_NAN(b) ? NAN : x < y ? -1.0f : x > y ? 1.0f : 0.0f;
}
f64 add_f64(f64 x, f64 y) {
  const f64 a = (x & ~SIGN) < (y & ~SIGN) ? y : x, b = a ^ x ^ y;
  if ((a & ~SIGN) >= INFINITE) return (a ^ b) == SIGN ? NOT_A_NUMBER : a;
  if ((a ^ b) == SIGN) return 0;
  const u64 small = shift_sticky(mantissa_of(b) << 10, exponent_of(a) - exponent_of(b));
  return pack(a, (mantissa_of(a) << 10) + ((a ^ b) & SIGN ? -small : small), exponent_of(a) - 10);
}
f64 multiply_f64(f64 a, f64 b) {
  const u64 large = max(a & ~SIGN, b & ~SIGN), small = min(a & ~SIGN, b & ~SIGN);
  if (large >= INFINITE) return small == 0 ? NOT_A_NUMBER : ((a ^ b) & SIGN) | large;
  const u64 x = mantissa_of(a) << 11, y = mantissa_of(b) << 11;
  return pack(a ^ b, mul_hi(x, y) | (x * y != 0), exponent_of(a) + exponent_of(b) + 42);
}
f64 divide_f64(f64 a, f64 b) {
  const u64 x = a & ~SIGN, y = b & ~SIGN, by = mantissa_of(b);
  if (IS_NAN(a) || IS_NAN(b) || (x == y && (x == 0 || x == INFINITE))) return NOT_A_NUMBER;
  if (x == INFINITE || y == 0 || y == INFINITE) return ((a ^ b) & SIGN) | (y == INFINITE ? 0 : INFINITE);
  u64 quotient = 0, rest = mantissa_of(a);
  for (i32 i = 0; i < 6; ++i) {
    quotient = (quotient << 10) + (rest << 10) / by;
    rest = (rest << 10) % by;
  }
  return pack(a ^ b, quotient | (rest != 0), exponent_of(a) - exponent_of(b) - 60);
}

f64 f64_of_u64(u64 x) { return pack(0, x, 0); }
f64 f64_of_i64(i64 x) { return pack(x, abs(x), 0); }
f64 f64_of_f32(f32 x) {
  const u64 sign = (u64)as_uint(x) << 32 & SIGN, field = as_uint(x) >> 23 & 0xff, fraction = as_uint(x) & 0x7fffff;
  if (field == 0xff) return sign | INFINITE | fraction << 29;
  return pack(sign, fraction | (u64)(field != 0) << 23, max((i32)field, 1) - 150);
}
f32 f32_of_f64(f64 a) {
  return IS_NAN(a) ? NAN : as_float((u32)((a & SIGN) >> 32 | round_to(mantissa_of(a), exponent_of(a), 23, 127)));
}
u64 u64_of_f64(f64 a) {
  const i32 e = exponent_of(a);
  return e < 0 ? mantissa_of(a) >> min(-e, 63) : mantissa_of(a) << min(e, 63);
}
i64 i64_of_f64(f64 a) { return a & SIGN ? -u64_of_f64(a) : u64_of_f64(a); }

f64 F64(fabs)(f64 a) { return a & ~SIGN; }
f64 F64(fma)(f64 a, f64 b, f64 c) { return add_f64(multiply_f64(a, b), c); }
f64 F64(rint)(f64 a) {
  const f64 two_to_52 = 0x4330000000000000ul;
  return (a & ~SIGN) >= two_to_52 ? a : (a & SIGN) | subtract_f64(add_f64(a & ~SIGN, two_to_52), two_to_52);
}
f64 F64(floor)(f64 a) {
  const f64 near = F64(rint)(a);
  return compare_f64(a, <, near) ? subtract_f64(near, ONE) : near;
}
f64 F64(ceil)(f64 a) { return negate_f64(F64(floor)(negate_f64(a))); }
f64 F64(sqrt)(f64 a) {
  if (a == SIGN || a == 0 || a >= INFINITE) return a > SIGN ? NOT_A_NUMBER : a;
  const i32 odd = exponent_of(a) & 1;
  u64 digits = mantissa_of(a) << (10 + odd), root = 0, rest = 0;
  for (i32 i = 0; i < 57; ++i, digits <<= 2) {
    rest = rest << 2 | digits >> 62;
    const bool fits = rest > root * 4;
    rest -= fits ? root * 4 + 1 : 0;
    root = root * 2 + fits;
  }
  return pack(0, root | (rest != 0), (exponent_of(a) - odd - 60) / 2);
}

// The sine of a + quarters * pi / 2. Pi is in three parts, which serves up to 2^20. Beyond that the result is NaN.
f64 sine_of(f64 a, i32 quarters) {
  const f64 turns = F64(rint)(multiply_f64(a, 0x3fe45f306dc9c883ul));
  a = F64(fma)(turns, 0xbff921fb54400000ul, a);
  a = F64(fma)(turns, 0xbba3198a2e037073ul, F64(fma)(turns, 0xbdd0b4611a600000ul, a));
  quarters += i64_of_f64(turns) & 3;
  const f64 square = negate_f64(multiply_f64(a, a));
  f64 sum = ONE;
  for (i32 n = 19 - (quarters & 1); n > 1; n -= 2)
    sum = F64(fma)(divide_f64(square, f64_of_i64(n * (n - 1))), sum, ONE);
  return (quarters & 1 ? sum : multiply_f64(sum, a)) ^ (quarters & 2 ? SIGN : 0);
}
f64 F64(sin)(f64 a) { return (a & ~SIGN) < 0x4130000000000000ul ? sine_of(a, 0) : NOT_A_NUMBER; }
f64 F64(cos)(f64 a) { return (a & ~SIGN) < 0x4130000000000000ul ? sine_of(a, 1) : NOT_A_NUMBER; }
f64 F64(log)(f64 a) {
  if ((a & ~SIGN) == 0 || a >= INFINITE) return (a & ~SIGN) == 0 ? SIGN | INFINITE : a > SIGN ? NOT_A_NUMBER : a;
  // With m from 0.71 to 1.42, log(m) = 2 atanh((m - 1) / (m + 1)).
  const i32 shift = 52 + (mantissa_of(a) > 0x16a09e667f3bcdul);
  const f64 m = pack(0, mantissa_of(a), -shift), z = divide_f64(subtract_f64(m, ONE), add_f64(m, ONE));
  f64 sum = 0;
  for (i32 n = 23; n > 0; n -= 2) sum = F64(fma)(sum, multiply_f64(z, z), divide_f64(f64_of_i64(2), f64_of_i64(n)));
  return F64(fma)(f64_of_i64(exponent_of(a) + shift), 0x3fe62e42fefa39eful, multiply_f64(sum, z));
}
)";
}

}  // namespace treadle
