#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace treadle {

/// Element types. Saved models store these numbers, so new types go at the end. Only the loop IR uses `Pointer`.
// clang-format off
enum class DType : uint8_t {
  Pointer, Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64,
  F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F6E2M3, F6E3M2, F4E2M1, F8E8M0, I4, U4, I2, U2,
};
// clang-format on
constexpr DType kLastDType = DType::U2;

/// A code in the low bits of a byte. It can be stored, moved and converted, but has no arithmetic.
constexpr bool is_tiny(DType t) { return t > DType::F64 && t <= DType::U2; }
constexpr bool is_tiny_integer(DType t) { return t >= DType::I4 && t <= DType::U2; }

constexpr bool is_signed(DType t) { return t >= DType::I8 && t <= DType::I64; }
constexpr bool is_unsigned(DType t) { return t >= DType::U8 && t <= DType::U64; }
constexpr bool is_integer(DType t) { return is_signed(t) || is_unsigned(t); }
constexpr bool is_float(DType t) { return t >= DType::F16 && t <= DType::F64; }
constexpr bool is_half(DType t) { return t == DType::F16 || t == DType::BF16; }

/// The type that sums of `t` are formed in.
constexpr DType accumulator_type(DType t) { return is_half(t) ? DType::F32 : t; }

int size_of(DType t);

/// For a float or a tiny type, the unsigned integer of its size. Others stand for themselves.
constexpr DType bits_type(DType t) {
  return is_tiny(t)        ? DType::U8
         : is_half(t)      ? DType::U16
         : t == DType::F32 ? DType::U32
         : t == DType::F64 ? DType::U64
                           : t;
}

/// Less than its size, for some tiny types.
int bits_of(DType t);

/// NumPy's name for the type, or that of ml_dtypes.
std::string_view str(DType t);
std::optional<DType> parse_dtype(std::string_view name);

/// A value of some dtype: floats use `f`, all others `i` (uint64 as its bit pattern).
struct Scalar {
  int64_t i = 0;
  double f = 0;
};

/// Brings a value into the range of `t`: integers wrap, floats round to nearest even.
Scalar normalize(DType t, Scalar value);

Scalar read_scalar(DType t, const void* data, int64_t index);
void write_scalar(DType t, void* data, int64_t index, Scalar value);

/// The extremes of a type; infinities for floats.
Scalar lowest(DType t);
Scalar highest(DType t);

}  // namespace treadle
