#include "support/hash.h"

#include <fmt/format.h>
#include <sys/random.h>
#define XXH_INLINE_ALL
// The runtime library is optimised for size, but loading a model waits for its checksum.
#define XXH_SIZE_OPT 0
#define XXH_NO_INLINE_HINTS 0
#include <xxhash.h>

#include <cerrno>

namespace treadle {

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

uint64_t random_bits() {
  uint64_t bits = 0;
  while (getrandom(&bits, sizeof bits, 0) < 0 && errno == EINTR) {
  }
  return bits;
}

uint64_t checksum(std::string_view bytes) { return XXH3_64bits(bytes.data(), bytes.size()); }

}  // namespace treadle
