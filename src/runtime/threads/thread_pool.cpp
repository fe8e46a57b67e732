#include "runtime/threads/thread_pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <map>
#include <mutex>
#include <system_error>

#include "runtime/threads/affinity.h"
#include "runtime/threads/forks.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Long enough to bridge the serial stretches of a model, and the gap between calls made in a loop.
constexpr auto kSpinTime = std::chrono::microseconds(500);

/// A share is claimed in this many pieces, which bounds the imbalance when one thread is delayed.
constexpr int64_t kPiecesPerThread = 16;

/// Waits a moment. Now and then it yields, in case the awaited thread needs this very core.
void relax(unsigned round) {
  if (round % 256 == 255) {
    std::this_thread::yield();
    return;
  }
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value) {
  syscall(SYS_futex, &word, operation, value, nullptr, nullptr, 0);
}

/// By their count of threads.
std::map<int, std::weak_ptr<ThreadPool>> pools;

}  // namespace

ThreadPool::ThreadPool(int threads)
    : shares_(threads), workers_(std::make_unique<std::vector<std::thread>>()), forks_(fork_count()) {
  const std::vector<int> cpus = allowed_cpus();
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_->emplace_back([this, thread, cpus] {
        run_on(cpus);
        serve(thread);
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", threads, error.what());
  }
}

ThreadPool::~ThreadPool() {
  if (has_workers()) {
    stop();
  } else {
    // The workers do not exist in a forked child, so they can be neither joined nor destroyed.
    [[maybe_unused]] const auto* abandoned = workers_.release();
  }
}

bool ThreadPool::has_workers() const { return forks_ == fork_count(); }

void ThreadPool::stop() {
  stopping_ = true;
  epoch_ += 2;
  futex(epoch_, FUTEX_WAKE_PRIVATE, INT_MAX);
  for (std::thread& worker : *workers_) worker.join();
}

std::shared_ptr<ThreadPool> ThreadPool::shared(int threads) {
  const auto share = [&](const std::shared_ptr<ThreadPool>& fresh) {
    const std::scoped_lock lock(fork_safe_mutex(&pools));
    std::shared_ptr<ThreadPool> pool = pools[threads].lock();
    if (!pool || !pool->has_workers()) pools[threads] = pool = fresh;
    return pool;
  };
  // A pool is made outside the lock, since that may have to wait for a fork.
  const std::shared_ptr<ThreadPool> known = share(nullptr);
  return known ? known : share(std::make_shared<ThreadPool>(threads));
}

bool ThreadPool::run(Body body, void* state, int64_t count, int64_t grain, void (*while_waiting)(void*)) {
  if (count <= 0) return true;
  grain = std::max<int64_t>(grain, 1);
  if (threads() == 1 || count < 2 * grain || !has_workers() || busy_.exchange(true, std::memory_order_acquire)) {
    return body(state, 0, count);
  }
  body_ = body;
  state_ = state;
  piece_ = std::max(grain, count / (threads() * kPiecesPerThread));
  failed_.store(false, std::memory_order_relaxed);
  const int64_t used = std::min<int64_t>(threads(), count / grain);
  for (int64_t thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(count * std::min(thread, used) / used, std::memory_order_relaxed);
    shares_[thread].end = count * std::min(thread + 1, used) / used;
  }
  ++epoch_;
  if (sleepers_ > 0) futex(epoch_, FUTEX_WAKE_PRIVATE, INT_MAX);
  work(0);
  ++epoch_;
  for (unsigned round = 0; inside_ > 0; ++round) {
    relax(round);
    if (while_waiting && round % 1024 == 1023) while_waiting(state);
  }
  const bool succeeded = !failed_;
  busy_.store(false, std::memory_order_release);
  return succeeded;
}

void ThreadPool::work(int thread) {
  for (int step = 0; step < threads(); ++step) {
    Share& share = shares_[(thread + step) % threads()];
    while (share.next.load(std::memory_order_relaxed) < share.end && !failed_.load(std::memory_order_relaxed)) {
      const int64_t begin = share.next.fetch_add(piece_, std::memory_order_relaxed);
      if (begin < share.end && !body_(state_, begin, std::min(begin + piece_, share.end))) failed_ = true;
    }
  }
}

void ThreadPool::await_loop_after(uint32_t seen) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (unsigned round = 0; epoch_ == seen; ++round) {
    relax(round);
    if (round % 64 != 63 || std::chrono::steady_clock::now() < deadline) continue;
    ++sleepers_;
    while (epoch_ == seen) futex(epoch_, FUTEX_WAIT_PRIVATE, seen);
    --sleepers_;
  }
}

void ThreadPool::serve(int thread) {
  while (true) {
    const uint32_t epoch = epoch_;
    if (stopping_) return;
    if (epoch % 2 == 1) {
      ++inside_;
      if (epoch_ == epoch) work(thread);
      --inside_;
    }
    await_loop_after(epoch);
  }
}

}  // namespace treadle
