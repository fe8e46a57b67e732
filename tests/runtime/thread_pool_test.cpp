#include "runtime/threads/thread_pool.h"

#include <gtest/gtest.h>

#include <functional>
#include <latch>
#include <mutex>
#include <optional>
#include <set>

#include "runtime/threads/affinity.h"
#include "runtime/threads/simulation.h"

namespace treadle {
namespace {

using Iteration = std::function<void(int64_t)>;

bool run_iterations(void* state, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) (*static_cast<Iteration*>(state))(i);
  return true;
}

template <class Runner>
void for_each(Runner& runner, int64_t count, Iteration iteration, int64_t grain = 1) {
  ASSERT_TRUE(runner.run(run_iterations, &iteration, count, grain));
}

template <class Runner>
void expect_each_iteration_once(Runner& runner, int rounds = 600) {
  for (int round = 0; round < rounds; ++round) {
    std::vector<int> visits(round * 7 % 300);
    for_each(runner, std::ssize(visits), [&](int64_t i) { ++visits[i]; }, round % 5);
    ASSERT_EQ(visits, std::vector<int>(visits.size(), 1));
  }
}

/// Returns only once this many threads are inside one loop together.
void meet(ThreadPool& pool, int threads) {
  std::latch all(threads);
  for_each(pool, threads, [&](int64_t) { all.arrive_and_wait(); });
}

TEST(ThreadPool, RunsEachIterationOnce) {
  for (int threads : {1, 2, 5, 64, 130}) {
    ThreadPool pool(threads, {.count = threads, .is_rationed = threads % 2 == 1});
    expect_each_iteration_once(pool, 2000 / threads);
  }
}

TEST(ThreadPool, ServesManyCallersAtOnce) {
  for (int threads : {2, 64}) {
    ThreadPool pool(threads);
    std::vector<std::jthread> callers(20);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        for (int call = 0; call < 5; ++call) {
          const ThreadPool::Caller busy(pool);
          expect_each_iteration_once(pool, 10);
        }
      });
    }
    callers.clear();
    meet(pool, threads);
  }
}

TEST(ThreadPool, AnIdleWorkerJoinsASecondCall) {
  ThreadPool pool(3, {.count = 8});
  std::latch started(2);
  std::latch may_end(1);
  const std::jthread first([&] {
    for_each(pool, 2, [&](int64_t) {
      started.count_down();
      may_end.wait();
    });
  });
  started.wait();
  meet(pool, 2);
  may_end.count_down();
}

TEST(ThreadPool, AWorkerRestsWhileCallsHaveAllTheCoresAndThenJoinsOne) {
  ThreadPool pool(2, {.count = 2});
  const ThreadPool::Caller own(pool);
  std::optional<ThreadPool::Caller> other(std::in_place, pool);
  const std::thread::id caller = std::this_thread::get_id();
  for_each(pool, 100'000, [&](int64_t) { EXPECT_EQ(std::this_thread::get_id(), caller); });
  std::latch both(2);
  for_each(pool, 2, [&](int64_t i) {
    if (i == 0) other.reset();
    both.arrive_and_wait();
  });
}

TEST(ThreadPool, InnerLoopsGetTheThreadsThatAShortOuterOneLeaves) {
  ThreadPool pool(4);
  std::latch all(4);
  for_each(pool, 2, [&](int64_t) { for_each(pool, 2, [&](int64_t) { all.arrive_and_wait(); }); });
  for (const int outer : {3, 40}) for_each(pool, outer, [&](int64_t) { expect_each_iteration_once(pool, 20); });
}

TEST(ThreadPool, WorkersFillOneNodeAndThenTheNext) {
  const std::vector<int> cpus = allowed_cpus();
  const std::vector near = {cpus.front()};
  const std::vector far = {cpus.back()};
  ThreadPool pool(4, {.count = 6, .nodes = {{near, 3}, {far, 3}}});
  std::latch all(4);
  std::mutex mutex;
  std::multiset<std::vector<int>> seen;
  for_each(pool, 4, [&](int64_t) {
    all.arrive_and_wait();
    const std::scoped_lock lock(mutex);
    seen.insert(allowed_cpus());
  });
  EXPECT_EQ(seen, (std::multiset{cpus, near, near, far}));
}

TEST(ThreadPool, ACallerThatWaitsLongStillPolls) {
  ThreadPool pool(2);
  struct State {
    std::thread::id caller = std::this_thread::get_id();
    std::latch both{2};
    std::atomic<bool> has_polled = false;
  } state;
  const auto body = [](void* given, int64_t, int64_t) {
    auto& [caller, both, has_polled] = *static_cast<State*>(given);
    both.arrive_and_wait();
    while (std::this_thread::get_id() != caller && !has_polled) std::this_thread::yield();
    return true;
  };
  EXPECT_TRUE(pool.run(body, &state, 2, 1, [](void* given) { static_cast<State*>(given)->has_polled = true; }));
}

TEST(ThreadPool, ReportsAFailureAndCarriesOn) {
  ThreadPool pool(3);
  EXPECT_FALSE(pool.run([](void*, int64_t begin, int64_t end) { return begin > 900 || end <= 900; }, nullptr, 1000, 1));
  expect_each_iteration_once(pool);
}

TEST(Simulation, RunsEachIterationOnceAndCountsTheLoopsThatWouldBeShared) {
  Simulation simulation(16);
  expect_each_iteration_once(simulation);
  simulation.begin_call();
  for_each(simulation, 1,
           [&](int64_t) { for_each(simulation, 4, [&](int64_t) { for_each(simulation, 9, [](int64_t) {}); }); });
  simulation.end_kernel(7);
  EXPECT_EQ(simulation.kernels().at(7).loops, 2);
  EXPECT_LE(simulation.kernels().at(7).saved, simulation.kernels().at(7).seconds);
}

}  // namespace
}  // namespace treadle
