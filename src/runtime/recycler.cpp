#include "runtime/recycler.h"

#include <algorithm>

#include "runtime/threads/forks.h"

namespace treadle {

Bytes Recycler::allocate(int64_t size) {
  constexpr int64_t kSmall = 64 << 10;  // Below this, malloc recycles by itself.
  if (size < kSmall && !make_) return Bytes::allocate(size);
  Bytes block;
  {
    const std::scoped_lock lock(fork_safe_mutex(this));
    const auto find_between = [&](int64_t least, int64_t most) {
      return std::ranges::find_if(idle_,
                                  [&](const Idle& i) { return i.block.size() >= least && i.block.size() <= most; });
    };
    auto found = find_between(size, (2 * size) + 1);
    // The new buffer replaces one that is a little too small, so sizes that keep growing leave no trail of them.
    if (found == idle_.end()) found = find_between(size / 2, size);
    if (found != idle_.end()) {
      block = std::move(found->block);
      idle_.erase(found);
    }
  }
  if (!block.data() || block.size() < size) {
    block = {};
    block = make_ ? make_(size) : Bytes::allocate(size);
  }
  auto give_back = [block, home = weak_from_this()](char*) {
    if (const auto recycler = home.lock()) recycler->take_back(block);
  };
  return {std::shared_ptr<char>(block.data(), give_back), size};
}

void Recycler::take_back(Bytes block) {
  Bytes dropped;
  const std::scoped_lock lock(fork_safe_mutex(this));
  // There is room, so this cannot throw.
  idle_.insert(idle_.begin(), {std::move(block)});
  if (idle_.size() <= capacity_) return;
  // It is freed once the lock is released.
  dropped = std::move(idle_.back().block);
  idle_.pop_back();
}

void Recycler::trim() {
  std::vector<Bytes> dropped;
  const std::scoped_lock lock(fork_safe_mutex(this));
  for (; !idle_.empty() && idle_.back().is_stale; idle_.pop_back()) dropped.push_back(idle_.back().block);
  for (Idle& idle : idle_) idle.is_stale = true;
}

}  // namespace treadle
