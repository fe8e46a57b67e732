#include "support/fork_guard.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

namespace treadle {
namespace {

/// A fork holds it from before it starts to wait, so guards that keep coming cannot starve the fork.
std::mutex gate;
std::atomic<int> guarded_threads = 0;
thread_local int depth = 0;

void close_gate() {
  gate.lock();
  while (const int count = guarded_threads) guarded_threads.wait(count);
}

void open_gate() { gate.unlock(); }

[[maybe_unused]] const int kGuardsForks = pthread_atfork(close_gate, open_gate, open_gate);

}  // namespace

ForkGuard::ForkGuard() {
  if (depth++ > 0) return;
  const std::scoped_lock lock(gate);
  ++guarded_threads;
}

ForkGuard::~ForkGuard() {
  if (--depth == 0 && --guarded_threads == 0) guarded_threads.notify_all();
}

}  // namespace treadle
