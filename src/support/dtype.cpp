#include "support/dtype.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

namespace treadle {
namespace {

struct Info {
  std::string_view name;
  int bits;
};

// clang-format off
constexpr Info kInfo[] = {
    {"pointer", 64}, {"bool", 8}, {"int8", 8}, {"int16", 16}, {"int32", 32}, {"int64", 64},
    {"uint8", 8}, {"uint16", 16}, {"uint32", 32}, {"uint64", 64},
    {"float16", 16}, {"bfloat16", 16}, {"float32", 32}, {"float64", 64},
    {"float8_e4m3fn", 8}, {"float8_e4m3fnuz", 8}, {"float8_e5m2", 8}, {"float8_e5m2fnuz", 8},
    {"float6_e2m3fn", 6}, {"float6_e3m2fn", 6}, {"float4_e2m1fn", 4}, {"float8_e8m0fnu", 8},
    {"int4", 4}, {"uint4", 4}, {"int2", 2}, {"uint2", 2}};
// clang-format on

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double decode_float16(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const auto fraction = static_cast<double>(bits & 1023);
  double size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  if (exponent == 31) size = fraction == 0 ? kInfinity : std::numeric_limits<double>::quiet_NaN();
  return bits & 0x8000 ? -size : size;
}

uint64_t encode_float16(float value) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  const float size = std::fabs(value);
  if (std::isnan(size)) return sign | 0x7e00;
  if (size >= 65520.0F) return sign | 0x7c00;
  const int exponent = size < 0x1p-14F ? -14 : std::ilogb(size);
  // A fraction that rounds up to the next power of two carries into the exponent by itself.
  const auto steps = static_cast<uint64_t>(std::nearbyint(std::ldexp(size, 10 - exponent)));
  return sign | ((static_cast<uint64_t>(exponent + 14) << 10) + steps);
}

uint64_t encode_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

uint64_t encode(DType t, Scalar value) {
  switch (t) {
    case DType::F16: return encode_float16(static_cast<float>(value.f));
    case DType::BF16: return encode_bfloat16(static_cast<float>(value.f));
    case DType::F32: return std::bit_cast<uint32_t>(static_cast<float>(value.f));
    case DType::F64: return std::bit_cast<uint64_t>(value.f);
    default: return static_cast<uint64_t>(value.i);
  }
}

Scalar decode(DType t, uint64_t bits) {
  switch (t) {
    case DType::Bool: return {.i = bits != 0};
    case DType::F16: return {.f = decode_float16(bits)};
    case DType::BF16: return {.f = std::bit_cast<float>(static_cast<uint32_t>(bits << 16))};
    case DType::F32: return {.f = std::bit_cast<float>(static_cast<uint32_t>(bits))};
    case DType::F64: return {.f = std::bit_cast<double>(bits)};
    default: break;
  }
  const int spare = 64 - (8 * size_of(t));
  bits <<= spare;
  return {.i = is_signed(t) ? static_cast<int64_t>(bits) >> spare : static_cast<int64_t>(bits >> spare)};
}

}  // namespace

int bits_of(DType t) { return kInfo[static_cast<int>(t)].bits; }
int size_of(DType t) { return (bits_of(t) + 7) / 8; }

std::string_view str(DType t) { return kInfo[static_cast<int>(t)].name; }

std::optional<DType> parse_dtype(std::string_view name) {
  const Info* found = std::ranges::find(kInfo, name, &Info::name);
  if (found == std::end(kInfo)) return std::nullopt;
  return static_cast<DType>(found - kInfo);
}

Scalar normalize(DType t, Scalar value) { return decode(t, encode(t, value)); }

static_assert(std::endian::native == std::endian::little);

Scalar read_scalar(DType t, const void* data, int64_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(data) + (index * size_of(t)), size_of(t));
  return decode(t, bits);
}

void write_scalar(DType t, void* data, int64_t index, Scalar value) {
  const uint64_t bits = encode(t, value);
  std::memcpy(static_cast<char*>(data) + (index * size_of(t)), &bits, size_of(t));
}

Scalar lowest(DType t) {
  if (is_float(t)) return {.f = -kInfinity};
  return {.i = is_signed(t) ? ~highest(t).i : 0};
}

Scalar highest(DType t) {
  if (is_float(t)) return {.f = kInfinity};
  if (is_signed(t)) return {.i = std::numeric_limits<int64_t>::max() >> (64 - (8 * size_of(t)))};
  return normalize(t, {.i = -1});
}

}  // namespace treadle
