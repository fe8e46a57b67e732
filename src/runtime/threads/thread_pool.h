#pragma once

#include <deque>
#include <memory>
#include <thread>

#include "runtime/machine.h"
#include "runtime/threads/shared_loop.h"

namespace treadle {

/// Runs the parallel loops of any number of calls, each on its calling thread and on those of the `threads - 1` workers
/// that are idle. Workers spin briefly between loops, and then sleep.
///
/// Calls come before workers: for each call that would leave them without a core, one worker rests.
class ThreadPool {
 public:
  /// Workers fill the NUMA nodes in their order, and each keeps to its own.
  explicit ThreadPool(int threads, const Cores& cores = usable_cores());
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// The pool of this size that the process's models share. It lives while one of them does.
  static std::shared_ptr<ThreadPool> shared(int threads);

  int threads() const { return threads_; }

  /// False in a forked child.
  bool has_workers() const;

  /// Counts a thread as busy with a call, while it lives.
  class Caller {
   public:
    explicit Caller(ThreadPool& pool) : pool_(pool) { ++pool_.callers_; }
    Caller(const Caller&) = delete;
    Caller& operator=(const Caller&) = delete;
    ~Caller();

   private:
    ThreadPool& pool_;
  };

  /// Returns whether every piece succeeded. Loops inside another divide the threads that it left idle.
  /// A caller that has to wait for the workers' last pieces calls `while_waiting` now and then, which must not throw.
  bool run(LoopBody body, void* state, int64_t count, int64_t grain, void (*while_waiting)(void* state) = nullptr);

 private:
  /// The number of a loop that no one else owns; or -1.
  int take_loop();
  void serve(int thread, ThreadRange neighbours);
  bool must_rest(int thread, uint32_t callers) const { return thread + static_cast<int>(callers) > cores_; }
  void await_loop_after(uint32_t seen, int thread);
  void stop();

  int threads_;
  int cores_;  ///< For the callers and the workers together.
  bool is_rationed_;
  std::chrono::microseconds spin_;
  ThreadRange first_node_;
  std::deque<SharedLoop> loops_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  uint32_t forks_;

  alignas(64) std::atomic<uint32_t> owned_ = 0;  ///< A bit for each loop.
  /// What idle workers watch: a bit for each open loop, one that stops them, and a count of the loops so far.
  alignas(64) std::atomic<uint32_t> board_ = 0;
  std::atomic<int> sleepers_ = 0;
  alignas(64) std::atomic<uint32_t> callers_ = 0;
};

}  // namespace treadle
