#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace treadle {

/// A 128-bit content hash, as hex digits.
std::string digest(std::string_view bytes);
uint64_t checksum(std::string_view bytes);

/// From the system, so that they differ in every process, and after a fork.
uint64_t random_bits();

}  // namespace treadle
