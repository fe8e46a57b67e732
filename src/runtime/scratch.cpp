#include "runtime/scratch.h"

namespace treadle {
namespace {

/// Blocks up to the size of an L2 cache stay with their thread, in whose cache they may still be.
constexpr int64_t kLargestKept = 2 << 20;
/// Each thread may need one, so larger blocks than this go straight back to the system.
constexpr int64_t kLargestBorrowed = 256 << 20;

}  // namespace

ScratchStack& ScratchStack::of_this_thread() {
  thread_local ScratchStack stack;
  return stack;
}

void* ScratchStack::push(int64_t bytes, Recycler& lender) {
  const int64_t below = bytes_in_use();
  if (levels_.size() == depth_) levels_.emplace_back();
  auto& [block, total] = levels_[depth_];
  if (!block.data() || block.size() < bytes) {
    block = {};
    block = bytes > kLargestKept && bytes <= kLargestBorrowed ? lender.allocate(bytes) : Bytes::allocate(bytes);
  }
  total = below + bytes;
  ++depth_;
  return block.data();
}

void ScratchStack::release(const void* block) {
  while (levels_[--depth_].block.data() != block) {
  }
}

void ScratchStack::unwind(size_t depth) {
  depth_ = depth;
  for (size_t level = depth; level < levels_.size(); ++level) {
    if (levels_[level].block.size() > kLargestKept) levels_[level].block = {};
  }
}

}  // namespace treadle
