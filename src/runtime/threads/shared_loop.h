#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <vector>

namespace treadle {

constexpr int kMostThreads = 1024;

/// Runs iterations [begin, end). Returning false abandons the iterations that have not started. Must not throw.
using LoopBody = bool (*)(void* state, int64_t begin, int64_t end);

/// How a loop is cut into a contiguous share for each thread, which is claimed in pieces.
struct Division {
  Division(int64_t iterations, int64_t grain, int threads);

  int64_t start_of(int64_t share) const { return count * share / shares; }

  int64_t count;
  int64_t shares;  ///< Fewer than the threads, if the loop is short.
  int64_t piece;
  int threads_per_share;  ///< How many a loop inside this one may use.
};

/// Threads by their numbers, from `begin` up to `end`.
struct ThreadRange {
  int begin = 0;
  int end = 0;
};

/// A place for one parallel loop at a time. Its owner opens it, works on it and closes it, and guests may help.
///
/// Each thread starts on its own share, so consecutive loops find their rows in the same cache. Then it takes what the
/// others have not claimed, so the loop finishes even if no guest is ever scheduled.
class SharedLoop {
 public:
  explicit SharedLoop(int threads) : shares_(threads) {}

  void open(LoopBody body, void* state, const Division& division);
  /// Waits for the guests, and returns whether every piece succeeded. A long wait calls `while_waiting` now and then.
  bool close(std::chrono::microseconds spin, void (*while_waiting)(void* state));

  /// Returns whether the loop is open. If so, it stays until the guest calls `leave`.
  bool enter();
  void leave();

  int threads_per_share() const { return threads_per_share_; }

  /// Runs pieces until none is left, or `should_go` says so: its own, then those of its `neighbours`, then any.
  template <class Condition>
  void work(int thread, ThreadRange neighbours, Condition should_go) {
    const int all = static_cast<int>(shares_.size());
    for (const auto [begin, end] : {ThreadRange{thread, neighbours.end}, ThreadRange{neighbours.begin, thread},
                                    ThreadRange{neighbours.end, all}, ThreadRange{0, neighbours.begin}}) {
      for (int share = next_unclaimed(begin, end); share < end; share = next_unclaimed(share + 1, end)) {
        do {
          if (failed_.load(std::memory_order_relaxed) || should_go()) return;
        } while (run_piece(share));
      }
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  /// The first share from `begin` on that has pieces left; or at least `end`.
  int next_unclaimed(int begin, int end) const;
  /// Returns whether the share may have more.
  bool run_piece(int number);

  /// The count of guests, and two flags.
  alignas(64) std::atomic<uint32_t> door_ = 0;
  alignas(64) std::atomic<bool> failed_ = false;
  int threads_per_share_ = 1;
  LoopBody body_ = nullptr;
  void* state_ = nullptr;
  int64_t piece_ = 1;
  std::vector<Share> shares_;
  /// A bit for each share that has pieces left, so that a thread which looks for work reads no empty ones.
  alignas(64) std::atomic<uint64_t> unclaimed_[kMostThreads / 64] = {};
};

}  // namespace treadle
