#pragma once

// How a thread waits for another: it spins for a while, and then sleeps on a word that the other changes.

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <thread>

namespace treadle {

/// Returns whether `is_done` came true within about this time.
template <class Condition>
bool spin_until(std::chrono::microseconds time, Condition is_done) {
  std::chrono::steady_clock::time_point deadline;
  for (unsigned round = 1; !is_done(); ++round) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    if (round % 64 != 0) continue;
    // The awaited thread may need this very core.
    if (round % 256 == 0) std::this_thread::yield();
    const auto now = std::chrono::steady_clock::now();
    if (round == 64) deadline = now + time;
    if (now > deadline) return false;
  }
  return true;
}

/// Sleeps if `word` is still `seen`, until a `wake` that has one of these bits. It may also return for no reason.
inline void sleep_on(std::atomic<uint32_t>& word, uint32_t seen, uint32_t bits = FUTEX_BITSET_MATCH_ANY) {
  syscall(SYS_futex, &word, FUTEX_WAIT_BITSET_PRIVATE, seen, nullptr, nullptr, bits);
}

/// The same for a few milliseconds at most.
inline void nap_on(std::atomic<uint32_t>& word, uint32_t seen) {
  const timespec longest{0, 5'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, seen, &longest, nullptr, 0);
}

inline void wake(std::atomic<uint32_t>& word, uint32_t bits = FUTEX_BITSET_MATCH_ANY) {
  syscall(SYS_futex, &word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, nullptr, nullptr, bits);
}

}  // namespace treadle
