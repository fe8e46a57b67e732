#include "support/limits.h"

#include "support/error.h"

namespace treadle {

void check_rank(size_t rank) {
  if (rank > kMaxRank) fail("a tensor has {} dimensions, but the limit is {}", rank, kMaxRank);
}

}  // namespace treadle
