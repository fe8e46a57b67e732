#include "runtime/threads/thread_pool.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <system_error>
#include <utility>

#include "runtime/threads/affinity.h"
#include "runtime/threads/forks.h"
#include "runtime/threads/waiting.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Long enough to bridge the serial stretches of a model, and the gap between calls made in a loop.
constexpr auto kSpinTime = std::chrono::microseconds(500);
/// A CPU quota counts spinning as work. This is about what it costs to sleep and be woken.
constexpr auto kRationedSpinTime = std::chrono::microseconds(40);

/// So many loops can be open at once. The owner of a further one runs it alone.
constexpr int kMostLoops = 20;
// The parts of a pool's board.
constexpr uint32_t kAllLoops = (1U << kMostLoops) - 1;
constexpr uint32_t kStopping = 1U << kMostLoops;
constexpr uint32_t kOneMoreLoop = 2U << kMostLoops;

/// By their count of threads.
std::map<int, std::weak_ptr<ThreadPool>> pools;

/// The most threads for a loop that this one starts now. Inside another loop, it is what that has left idle.
thread_local int thread_budget = kMostThreads;

template <class Condition>
void work_on(SharedLoop& loop, int thread, ThreadRange neighbours, Condition should_go) {
  const int outer = std::exchange(thread_budget, loop.threads_per_share());
  loop.work(thread, neighbours, should_go);
  thread_budget = outer;
}

/// Lets a resting worker be woken without most of the others.
uint32_t wake_bit(int thread) { return 1U << (thread % 32); }

}  // namespace

ThreadPool::ThreadPool(int threads, const Cores& cores)
    : threads_(threads),
      cores_(std::max(threads, cores.count)),
      is_rationed_(cores.is_rationed),
      spin_(is_rationed_ ? kRationedSpinTime : kSpinTime),
      workers_(std::make_unique<std::vector<std::thread>>()),
      forks_(fork_count()) {
  for (int i = 0; threads > 1 && i < kMostLoops; ++i) loops_.emplace_back(threads);
  int all_cores = 0;
  for (const NumaNode& node : cores.nodes) all_cores += node.cores;
  // With more threads than cores, each core gets the same number.
  const int per_core = all_cores == 0 ? threads : (threads + all_cores - 1) / all_cores;
  try {
    for (int begin = 0, number = 0; begin < threads; ++number) {
      const NumaNode node = all_cores == 0 ? NumaNode{{}, 1} : cores.nodes[number];
      const ThreadRange neighbours{begin, std::min(begin + (node.cores * per_core), threads)};
      if (begin == 0) first_node_ = neighbours;
      for (int thread = std::max(begin, 1); thread < neighbours.end; ++thread) {
        workers_->emplace_back([this, thread, neighbours, cpus = node.cpus] {
          run_on(cpus);
          serve(thread, neighbours);
        });
      }
      begin = neighbours.end;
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
  board_ |= kStopping;
  wake(board_);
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

ThreadPool::Caller::~Caller() {
  const int freed = pool_.cores_ - static_cast<int>(--pool_.callers_);
  if (freed > 0 && freed < pool_.threads_) wake(pool_.callers_, wake_bit(freed));
}

int ThreadPool::take_loop() {
  for (uint32_t owned = owned_.load(std::memory_order_relaxed); owned != kAllLoops;) {
    const int number = std::countr_one(owned);
    if (owned_.compare_exchange_weak(owned, owned | (1U << number), std::memory_order_acquire)) return number;
  }
  return -1;
}

bool ThreadPool::run(LoopBody body, void* state, int64_t count, int64_t grain, void (*while_waiting)(void*)) {
  if (count <= 0) return true;
  const int threads = std::min(threads_, thread_budget);
  const bool is_shared = threads > 1 && count / 2 >= std::max<int64_t>(grain, 1) && has_workers();
  const int number = is_shared ? take_loop() : -1;
  if (number < 0) return body(state, 0, count);

  SharedLoop& loop = loops_[number];
  const uint32_t bit = 1U << number;
  loop.open(body, state, Division(count, grain, threads));
  board_ += kOneMoreLoop + bit;
  if (sleepers_ > 0) wake(board_);
  work_on(loop, 0, first_node_, [] { return false; });
  board_ -= bit;
  const bool succeeded = loop.close(spin_, while_waiting);
  owned_.fetch_and(~bit, std::memory_order_release);
  return succeeded;
}

void ThreadPool::await_loop_after(uint32_t seen, int thread) {
  const auto is_new = [&](uint32_t board) { return (board ^ seen) > kAllLoops; };
  spin_until(spin_, [&] {
    const uint32_t callers = callers_.load(std::memory_order_relaxed);
    return is_new(board_) || must_rest(thread, callers) || (is_rationed_ && callers == 0);
  });
  if (is_new(board_) || must_rest(thread, callers_)) return;
  ++sleepers_;
  for (uint32_t board = board_; !is_new(board); board = board_) sleep_on(board_, board);
  --sleepers_;
}

void ThreadPool::serve(int thread, ThreadRange neighbours) {
  while (true) {
    for (uint32_t callers = callers_; must_rest(thread, callers); callers = callers_)
      sleep_on(callers_, callers, wake_bit(thread));
    const uint32_t board = board_;
    if (board & kStopping) return;
    bool has_left_early = false;
    const auto should_go = [&] { return has_left_early = must_rest(thread, callers_.load(std::memory_order_relaxed)); };
    uint32_t open = board & kAllLoops;
    while (open != 0 && !has_left_early) {
      // The workers spread evenly over the open loops, and keep to the same one while they can.
      uint32_t later = open;
      for (int skipped = thread % std::popcount(open); skipped > 0; --skipped) later &= later - 1;
      const int number = std::countr_zero(later);
      open -= 1U << number;
      if (!loops_[number].enter()) continue;
      work_on(loops_[number], thread, neighbours, should_go);
      loops_[number].leave();
    }
    if (!has_left_early) await_loop_after(board, thread);
  }
}

}  // namespace treadle
