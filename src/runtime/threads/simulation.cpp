#include "runtime/threads/simulation.h"

#include <algorithm>
#include <utility>

namespace treadle {
namespace {

thread_local Simulation* running_simulation = nullptr;

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Simulation::Simulation(int threads) : threads_(threads), free_threads_(threads) { running_simulation = this; }

Simulation::~Simulation() { running_simulation = nullptr; }

Simulation* Simulation::of_this_thread() { return running_simulation; }

bool Simulation::run(LoopBody body, void* state, int64_t count, int64_t grain) {
  const Division division(count, grain, free_threads_);
  if (count <= 0 || division.shares == 1) return count <= 0 || body(state, 0, count);
  const int64_t loops_before = current_.loops;
  int64_t most_inside = 0;
  std::vector<double> busy(free_threads_);
  const int outer = std::exchange(free_threads_, division.threads_per_share);
  bool succeeded = true;
  // The threads go through their shares side by side, so the short last pieces come last.
  for (int64_t done = 0; done <= count / division.shares; done += division.piece) {
    for (int64_t share = 0; succeeded && share < division.shares; ++share) {
      const int64_t begin = division.start_of(share) + done;
      const int64_t end = std::min(begin + division.piece, division.start_of(share + 1));
      if (begin >= end) continue;
      const double saved_before = current_.saved;
      const auto start = std::chrono::steady_clock::now();
      succeeded = body(state, begin, end);
      const double seconds = seconds_since(start);
      *std::ranges::min_element(busy) += seconds - (current_.saved - saved_before);
      current_.saved = saved_before + seconds;
      most_inside = std::max(most_inside, std::exchange(current_.loops, loops_before) - loops_before);
    }
  }
  free_threads_ = outer;
  current_.loops += 1 + most_inside;
  current_.saved -= std::ranges::max(busy);
  return succeeded;
}

void Simulation::begin_call() {
  current_ = {};
  start_ = std::chrono::steady_clock::now();
}

void Simulation::end_kernel(int64_t kernel) {
  const auto [seconds, saved, loops] = kernels_[kernel];
  kernels_[kernel] = {seconds + seconds_since(start_), saved + current_.saved, loops + current_.loops};
  begin_call();
}

}  // namespace treadle
