#pragma once

#include <cstdint>

namespace treadle {

/// What the factors of a float32 sum of products may be rounded to. Tuning records hold these numbers.
enum class Precision : uint8_t { Float32, BFloat16, Int16, Int8 };

constexpr bool is_integer(Precision precision) { return precision == Precision::Int16 || precision == Precision::Int8; }

}  // namespace treadle
