#include "runtime/recycler.h"

#include <algorithm>

#include "runtime/forks.h"

namespace treadle {

Bytes Recycler::allocate(int64_t size) {
  constexpr int64_t kSmall = 64 << 10;  // Below this, malloc recycles by itself.
  if (size < kSmall && !make_) return Bytes::allocate(size);
  Bytes block;
  {
    const std::scoped_lock lock(fork_safe_mutex(this));
    const auto fits =
        std::ranges::find_if(idle_, [&](const Bytes& b) { return b.size() >= size && b.size() / 2 <= size; });
    if (fits != idle_.end()) {
      block = std::move(*fits);
      idle_.erase(fits);
    }
  }
  if (!block.data()) block = make_ ? make_(size) : Bytes::allocate(size);
  auto give_back = [block, home = weak_from_this()](char*) {
    if (const auto recycler = home.lock()) recycler->take_back(block);
  };
  return {std::shared_ptr<char>(block.data(), give_back), size};
}

void Recycler::take_back(Bytes block) {
  Bytes dropped;
  const std::scoped_lock lock(fork_safe_mutex(this));
  // There is room, so this cannot throw.
  idle_.insert(idle_.begin(), std::move(block));
  if (idle_.size() <= capacity_) return;
  // It is freed once the lock is released.
  dropped = std::move(idle_.back());
  idle_.pop_back();
}

}  // namespace treadle
