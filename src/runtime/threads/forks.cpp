#include "runtime/threads/forks.h"

#include <pthread.h>

#include <atomic>

namespace treadle {
namespace {

struct alignas(64) Stripe {
  std::mutex mutex;
};

constexpr size_t kStripes = 13;
Stripe stripes[kStripes];
std::atomic<uint32_t> forks = 0;

void lock_all() {
  for (Stripe& stripe : stripes) stripe.mutex.lock();
}

void unlock_all() {
  for (Stripe& stripe : stripes) stripe.mutex.unlock();
}

void begin_child() {
  ++forks;
  unlock_all();
}

[[maybe_unused]] const int kRegistered = pthread_atfork(lock_all, unlock_all, begin_child);

}  // namespace

std::mutex& fork_safe_mutex(const void* owner) { return stripes[reinterpret_cast<uintptr_t>(owner) % kStripes].mutex; }

uint32_t fork_count() { return forks.load(std::memory_order_relaxed); }

}  // namespace treadle
