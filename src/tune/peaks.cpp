#include "tune/peaks.h"

#include <algorithm>
#include <cstring>

#include "driver/evaluator.h"
#include "ir/builder.h"
#include "support/cpu.h"
#include "support/error.h"
#include "tune/clock.h"

namespace treadle {
namespace {

/// Each thread applies `update` to `vectors` registers for `steps` steps, `repeats` times. Returns the best time of
/// several runs, since a limit is what the machine does when nothing interferes.
double best_seconds(const Target& target, int threads, int64_t vectors, int64_t repeats, const Tensor& data,
                    const std::function<Expr(const Expr& held, const Expr& element)>& update) {
  if (!host_can_run(target.name)) fail("this CPU cannot run {} code", target.name);
  const int64_t lanes = target.lanes();
  const Tensor results = Tensor::allocate(DType::F32, {threads, vectors, lanes});
  const Buffer source = make_buffer("source", DType::F32, to_exprs(data.shape));
  const Buffer sink = make_buffer("sink", DType::F32, to_exprs(results.shape));
  Builder b;
  b.loop("thread", threads, LoopKind::Parallel, [&](const Expr& thread) {
    const Buffer held = b.alloc("held", DType::F32, {vectors, lanes});
    const auto for_each = [&](const std::function<void(const Expr&, const Expr&)>& body) {
      b.loop("vector", vectors, LoopKind::Unrolled,
             [&](const Expr& v) { b.loop("lane", lanes, LoopKind::Vectorized, [&](const Expr& l) { body(v, l); }); });
    };
    for_each([&](const Expr& v, const Expr& l) { b.store(held, {v, l}, load(source, {thread, 0, v, l})); });
    b.loop("repeat", repeats, LoopMark::Serial, [&](const Expr&) {
      b.loop("step", data.shape[1], LoopMark::Serial, [&](const Expr& step) {
        for_each([&](const Expr& v, const Expr& l) {
          b.store(held, {v, l}, update(load(held, {v, l}), load(source, {thread, step, v, l})));
        });
      });
    });
    for_each([&](const Expr& v, const Expr& l) { b.store(sink, {thread, v, l}, load(held, {v, l})); });
  });
  std::memset(data.bytes.data(), 0, data.bytes.size());
  CompiledJobs job({{make_kernel("limit", {source, sink}, b.finish()), {data.bytes.data(), results.bytes.data()}}},
                   target, threads);
  double best = std::numeric_limits<double>::infinity();
  for (int run = 0; run < 12; ++run) {
    const tune::Stopwatch watch;
    job.run();
    best = std::min(best, watch.seconds());
  }
  return best;
}

}  // namespace

double measure_peak_flops(std::string_view target_name, int threads) {
  const Target target = find_target(target_name);
  constexpr int64_t kVectors = 12;  // Enough to hide the latency of an FMA, and few enough for 16 registers.
  constexpr int64_t kRepeats = 4'000'000;
  const Tensor data = Tensor::allocate(DType::F32, {threads, 1, kVectors, target.lanes()});
  const double seconds = best_seconds(target, threads, kVectors, kRepeats, data,
                                      [](const Expr& held, const Expr&) { return fma(held, 0.7, 0.3); });
  return 2.0 * kRepeats * static_cast<double>(data.count()) / seconds;
}

double measure_bandwidth(std::string_view target_name, int threads, int64_t bytes) {
  const Target target = find_target(target_name);
  constexpr int64_t kVectors = 8;
  const int64_t steps = std::max<int64_t>(bytes / (threads * kVectors * target.vector_bytes), 2);
  const Tensor data = Tensor::allocate(DType::F32, {threads, steps, kVectors, target.lanes()});
  const int64_t repeats = std::max<int64_t>((int64_t{256} << 20) / data.bytes.size(), 1);
  const double seconds = best_seconds(target, threads, kVectors, repeats, data, std::plus());
  return static_cast<double>(repeats * data.bytes.size()) / seconds;
}

}  // namespace treadle
