#pragma once

#include <chrono>
#include <map>

#include "runtime/threads/shared_loop.h"

namespace treadle {

/// Works out how calls would scale over cores that this machine lacks. While one lives, the calls of its thread split
/// their work as for that many, but run it themselves, and time each piece. The pieces of a loop are then dealt to the
/// simulated threads, each to the first that is free. Memory bandwidth and the cost of meeting are left out.
class Simulation {
 public:
  struct Kernel {
    double seconds = 0;  ///< On this one thread.
    double saved = 0;    ///< How much of that the simulated threads would save.
    int64_t loops = 0;   ///< How often they would have to meet, one time after another.
  };

  explicit Simulation(int threads);
  Simulation(const Simulation&) = delete;
  Simulation& operator=(const Simulation&) = delete;
  ~Simulation();

  /// Usually null.
  static Simulation* of_this_thread();

  int threads() const { return threads_; }
  /// By their places in the signature.
  const std::map<int64_t, Kernel>& kernels() const { return kernels_; }

  /// As `ThreadPool::run`.
  bool run(LoopBody body, void* state, int64_t count, int64_t grain);
  void begin_call();
  void end_kernel(int64_t kernel);

 private:
  int threads_;
  int free_threads_;  ///< For a loop that starts now: inside another, those that it left idle are divided.
  Kernel current_;
  std::chrono::steady_clock::time_point start_;
  std::map<int64_t, Kernel> kernels_;
};

}  // namespace treadle
