#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

namespace treadle {

/// Runs parallel loops on the calling thread and `threads - 1` workers, which spin briefly between loops and then
/// sleep.
///
/// Each thread starts on its own contiguous share, so consecutive loops find their rows in the same cache, and then
/// takes what the others have not claimed. A loop therefore finishes even if no worker is ever scheduled.
class ThreadPool {
 public:
  /// Runs iterations [begin, end). Returning false abandons the iterations that have not started. Must not throw.
  using Body = bool (*)(void* state, int64_t begin, int64_t end);

  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  /// The pool of this size that the process's models share. It lives while one of them does.
  static std::shared_ptr<ThreadPool> shared(int threads);

  int threads() const { return static_cast<int>(shares_.size()); }

  /// False in a forked child.
  bool has_workers() const;

  /// Returns whether every piece succeeded. While the pool is busy with another loop, the caller runs this one alone.
  /// A caller that has to wait for the workers' last pieces calls `while_waiting` now and then, which must not throw.
  bool run(Body body, void* state, int64_t count, int64_t grain, void (*while_waiting)(void* state) = nullptr);

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void serve(int thread);
  void await_loop_after(uint32_t seen);
  void work(int thread);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<std::vector<std::thread>> workers_;
  uint32_t forks_;
  std::atomic<bool> busy_ = false;

  /// Odd while a loop is open. A worker may read the loop's fields only while it is counted in `inside_`.
  alignas(64) std::atomic<uint32_t> epoch_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  Body body_ = nullptr;
  void* state_ = nullptr;
  int64_t piece_ = 1;
  alignas(64) std::atomic<int> inside_ = 0;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace treadle
