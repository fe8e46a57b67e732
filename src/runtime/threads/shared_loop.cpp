#include "runtime/threads/shared_loop.h"

#include <algorithm>
#include <bit>

#include "runtime/threads/waiting.h"

namespace treadle {
namespace {

/// A share is claimed in this many pieces, which bounds the imbalance when one thread is delayed.
constexpr int64_t kPiecesPerThread = 16;

// The flags of a loop's door.
constexpr uint32_t kOpen = 1U << 31;
constexpr uint32_t kOwnerSleeps = 1U << 30;

}  // namespace

Division::Division(int64_t iterations, int64_t grain, int threads)
    : count(iterations),
      shares(std::clamp<int64_t>(count / std::max<int64_t>(grain, 1), 1, threads)),
      piece(std::max({grain, count / (threads * kPiecesPerThread), int64_t{1}})),
      threads_per_share(threads / static_cast<int>(shares)) {}

void SharedLoop::open(LoopBody body, void* state, const Division& division) {
  body_ = body;
  state_ = state;
  piece_ = division.piece;
  threads_per_share_ = division.threads_per_share;
  failed_.store(false, std::memory_order_relaxed);
  for (int64_t share = 0; share < division.shares; ++share) {
    shares_[share].next.store(division.start_of(share), std::memory_order_relaxed);
    shares_[share].end = division.start_of(share + 1);
  }
  for (int64_t first = 0; first < std::ssize(shares_); first += 64) {
    const int64_t bits = std::clamp<int64_t>(division.shares - first, 0, 64);
    unclaimed_[first / 64].store(bits == 64 ? UINT64_MAX : (uint64_t{1} << bits) - 1, std::memory_order_relaxed);
  }
  door_ |= kOpen;
}

bool SharedLoop::close(std::chrono::microseconds spin, void (*while_waiting)(void*)) {
  door_ &= ~kOpen;
  if (!spin_until(spin, [&] { return door_ == 0; })) {
    for (uint32_t seen = door_ |= kOwnerSleeps; seen != kOwnerSleeps; seen = door_) {
      nap_on(door_, seen);
      if (while_waiting) while_waiting(state_);
    }
    door_ &= ~kOwnerSleeps;
  }
  return !failed_;
}

bool SharedLoop::enter() {
  if (door_++ & kOpen) return true;
  leave();
  return false;
}

void SharedLoop::leave() {
  if (--door_ == kOwnerSleeps) wake(door_);
}

int SharedLoop::next_unclaimed(int begin, int end) const {
  for (; begin < end; begin += 64 - (begin % 64)) {
    if (const uint64_t bits = unclaimed_[begin / 64].load(std::memory_order_relaxed) >> (begin % 64))
      return begin + std::countr_zero(bits);
  }
  return end;
}

bool SharedLoop::run_piece(int number) {
  Share& share = shares_[number];
  const int64_t begin = share.next.fetch_add(piece_, std::memory_order_relaxed);
  if (begin >= share.end) return false;
  const int64_t end = std::min(begin + piece_, share.end);
  if (end == share.end) unclaimed_[number / 64].fetch_and(~(uint64_t{1} << (number % 64)), std::memory_order_relaxed);
  if (!body_(state_, begin, end)) failed_ = true;
  return end < share.end;
}

}  // namespace treadle
