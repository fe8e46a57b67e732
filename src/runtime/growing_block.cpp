#include "runtime/growing_block.h"

#include <sys/mman.h>

#include <algorithm>

#include "support/error.h"

namespace treadle {

GrowingBlock::~GrowingBlock() {
  if (pages_) munmap(pages_, mapped_);
}

void GrowingBlock::reserve(int64_t size) {
  // A process may have only so many mappings.
  constexpr int64_t kLeastMapped = 64 << 10;
  const int64_t capacity = pages_ ? mapped_ : small_.size();
  if (data() && size <= capacity) return;
  const int64_t wanted = std::max(size, 2 * capacity);
  if (wanted < kLeastMapped) {
    const Bytes larger = Bytes::allocate(wanted);
    std::ranges::copy(small_.view(), larger.data());
    small_ = larger;
    return;
  }
  const int64_t length = round_up(wanted, kLeastMapped);
  void* place = pages_ ? mremap(pages_, mapped_, length, MREMAP_MAYMOVE)
                       : mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (place == MAP_FAILED) fail("out of memory: cannot allocate {} bytes", length);
  pages_ = static_cast<char*>(place);
  mapped_ = length;
  std::ranges::copy(small_.view(), pages_);
  small_ = {};
}

}  // namespace treadle
