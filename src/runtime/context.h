#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/abi.h"
#include "runtime/externals.h"
#include "runtime/gpu/gpu.h"
#include "runtime/recycler.h"
#include "runtime/threads/thread_pool.h"

namespace treadle {

class Simulation;

/// What one kernel did during a call.
struct KernelProfile {
  int64_t calls = 0;
  double seconds = 0;
  int64_t flops = 0;
  int64_t bytes = 0;  ///< The sizes of the tensors that it reads and writes.
};

/// Counts the runs of each seeded random op of a model, over all its calls.
class DrawCounts {
 public:
  /// Returns the count so far, and adds one.
  uint64_t next(int64_t op);

 private:
  std::map<int64_t, uint64_t> counts_;
};

/// Memory that this many calls in a row have not needed is freed, at the latest after as many again.
constexpr int64_t kCallsBetweenTrims = 100;

/// What a single call adds to its context.
struct Call {
  /// Provides the memory for an output, given its number and shape. May throw an `Error`.
  std::function<std::span<char>(int64_t, const int64_t*)> output;
  std::vector<KernelProfile>* profile = nullptr;  ///< If set, has an entry per kernel to add to.
  std::optional<double> timeout;                  ///< In seconds.
  const Externals* externals = nullptr;
  int64_t memory_limit = INT64_MAX;  ///< On the arena, what `Context::claim` adds, and each thread's scratch.
  int64_t claimed = 0;               ///< What the call holds already.
  void (*poll)() = nullptr;          ///< Called now and then on the calling thread. It ends the call by throwing.
  const std::atomic<bool>* is_cancelled = nullptr;  ///< Any thread may set it, to end the call.
  DrawCounts* draws = nullptr;                      ///< Needed by code with seeded random ops.
  bool poisons =
      false;  ///< Whether fresh host memory is filled with 0xFF, which shows reads of what was never written.
};

/// The part of a context that is on a GPU. Its memory is only ever used in the order of one queue.
struct GpuContext {
  GpuContext(const Site& where, std::shared_ptr<GpuProgram> loaded, size_t arrays);

  Site site;
  std::shared_ptr<GpuProgram> program;
  std::unique_ptr<Queue> queue;
  std::shared_ptr<Recycler> recycler;  ///< For the inputs and outputs of calls.
};

/// Everything that generated code needs from the runtime. It serves one call at a time, and keeps its arena between
/// them.
class Context : abi::Context {
 public:
  explicit Context(std::shared_ptr<ThreadPool> pool, std::unique_ptr<GpuContext> gpu = nullptr);

  GpuContext* gpu() const { return gpu_.get(); }

  /// Runs an entry point, and raises the first failure: an `Error`, or what a callback threw.
  void run(abi::Entry entry, const void* const* inputs, const int64_t* dims, const void* weights,
           const Call& call = {});

  /// Counts memory toward the limit of the call that is running, and raises an `Error` if that is passed.
  void claim(int64_t bytes);

 private:
  friend struct Services;
  using Clock = std::chrono::steady_clock;

  /// Raises whatever ends the call early: a timeout, a cancellation, or what `Call::poll` throws. Any thread may ask.
  void check_interrupts();
  /// Frees the memory that calls have not needed since the last trim.
  void trim();

  std::shared_ptr<ThreadPool> pool_;
  Simulation* simulation_ = nullptr;  ///< Takes the pool's place in this call.
  std::unique_ptr<GpuContext> gpu_;
  struct Segment {
    Bytes bytes;
    int64_t claim = 0;  ///< The most that this call has asked of it.
    int64_t peak = 0;   ///< The most that any call has since the last trim.
  };
  std::vector<Segment> segments_;
  std::vector<Segment> device_scratch_;
  std::shared_ptr<Recycler> large_scratch_;
  int64_t calls_ = 0;
  int64_t claimed_ = 0;
  std::thread::id caller_;
  int64_t next_poll_ = 0;
  const Call* call_ = nullptr;
  Clock::time_point start_;
  Clock::time_point last_checkpoint_;
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::atomic<bool> has_failed_ = false;  ///< Tells the call's other threads to stop.
};

}  // namespace treadle
