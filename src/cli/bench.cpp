// bench, and show --trace.

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/loading.h"
#include "support/error.h"
#include "support/text.h"
#include "tune/clock.h"
#include "tune/peaks.h"

namespace treadle::cli {
namespace {

using tune::quantile;
using tune::Stopwatch;

/// The time that the machine needs at least, for a kernel's arithmetic or for its memory traffic.
class Limits {
 public:
  explicit Limits(const Model& model)
      : model_(model), flops_(measure_peak_flops(model.signature().target, model.threads())) {}

  double peak_flops() const { return flops_; }

  /// The nearer limit, for these rates per second and this size of data.
  std::string share_of(double flops, double bytes, int64_t size) {
    const double of_peak = flops / flops_;
    const double of_bandwidth = bytes / bandwidth(size);
    return fmt::format("{:5.0f}% {:<7}", 100 * std::max(of_peak, of_bandwidth),
                       of_peak > of_bandwidth ? "compute" : "memory");
  }

 private:
  /// Bandwidth depends on which cache the data fits in, so it is measured at about the kernel's own size.
  double bandwidth(int64_t bytes) {
    const auto size = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(bytes, 128 << 10, 256 << 20)));
    double& known = bandwidths_[size];
    if (known == 0) known = measure_bandwidth(model_.signature().target, model_.threads(), size);
    return known;
  }

  const Model& model_;
  double flops_;
  std::map<int64_t, double> bandwidths_;
};

/// An entry for each of the signature's kernels, with its median time.
std::vector<KernelProfile> median_profile(const Model& model, const std::vector<TensorView>& inputs, size_t runs) {
  const std::vector<KernelInfo>& kernels = model.signature().kernels;
  std::vector<std::vector<double>> samples(kernels.size());
  std::vector<KernelProfile> profile;
  for (size_t run = 0; run < runs; ++run) {
    profile.clear();
    model.run(inputs, {.profile = &profile});
    for (size_t i = 0; i < kernels.size(); ++i) samples[i].push_back(profile[i].seconds);
  }
  for (size_t i = 0; i < kernels.size(); ++i) profile[i].seconds = quantile(samples[i], 0.5);
  return profile;
}

void print_profile(const Model& model, const std::vector<KernelProfile>& profile) {
  const std::vector<KernelInfo>& kernels = model.signature().kernels;
  double total = 0;
  for (const KernelProfile& entry : profile) total += entry.seconds;
  std::vector<size_t> order(kernels.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) { return profile[i].seconds; });

  // A GPU's limits are not measured. That column then says where each kernel runs.
  const DeviceKind device = model.signature().device;
  std::optional<Limits> limits;
  if (device == DeviceKind::Cpu)
    fmt::print("\nmeasured FMA peak: {:.0f} GFLOP/s\n", limits.emplace(model).peak_flops() / 1e9);
  fmt::print("\n{:>9} {:>6} {:>8} {:>7} {:>14}  {:<32} {}\n", "ms", "time", "GFLOP/s", "GB/s",
             limits ? "of limit" : "runs on", "kernel", "nodes");
  for (size_t i : order) {
    const KernelProfile& p = profile[i];
    if (p.calls == 0) continue;
    const double flops = static_cast<double>(p.flops) / p.seconds;
    const double bytes = static_cast<double>(p.bytes) / p.seconds;
    const std::string remark = limits ? limits->share_of(flops, bytes, p.bytes / p.calls)
                                      : std::string(str(kernels[i].is_on_gpu ? device : DeviceKind::Cpu));
    fmt::print("{:9.4f} {:5.1f}% {:8.1f} {:7.1f} {:>14}  {:<32} {}\n", p.seconds * 1e3, 100 * p.seconds / total,
               flops / 1e9, bytes / 1e9, remark, kernels[i].name, join(kernels[i].nodes));
  }
}

/// In Chrome's trace event format: the kernels end to end, in the order in which they run.
std::string chrome_trace(const Signature& signature, const std::vector<KernelProfile>& profile) {
  using nlohmann::json;
  json events = json::array();
  double microseconds = 0;
  for (size_t i = 0; i < profile.size(); ++i) {
    const KernelProfile& entry = profile[i];
    const KernelInfo& kernel = signature.kernels[i];
    if (entry.calls == 0) continue;
    events.push_back(
        {{"name", kernel.name},
         {"cat", str(kernel.is_on_gpu ? signature.device : DeviceKind::Cpu)},
         {"ph", "X"},
         {"pid", 1},
         {"tid", 1},
         {"ts", microseconds},
         {"dur", entry.seconds * 1e6},
         {"args", {{"nodes", kernel.nodes}, {"calls", entry.calls}, {"flops", entry.flops}, {"bytes", entry.bytes}}}});
    microseconds += entry.seconds * 1e6;
  }
  return json{{"traceEvents", events}}.dump(-1, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace

void trace_command(const Arguments& arguments) {
  constexpr size_t kRuns = 7;
  const Model model(open_model(arguments, true), {arguments.threads});
  const std::vector<Tensor> inputs = read_or_make_up_inputs(arguments, model.signature());
  std::vector<TensorView> views;
  for (const Tensor& input : inputs) views.push_back(TensorView::of(input));
  write_report(arguments.trace, chrome_trace(model.signature(), median_profile(model, views, kRuns)),
               sources_of(arguments, model.image().sources, model.signature().inputs), "a Chrome trace", ".json");
}

void bench_command(const Arguments& arguments) {
  const Stopwatch opening;
  const Model model(open_model(arguments, true), {arguments.threads, arguments.memory_limit});
  model.require_runnable();
  const double ready = opening.seconds();
  const std::vector<Tensor> inputs = read_or_make_up_inputs(arguments, model.signature());
  std::vector<TensorView> views;
  for (const Tensor& input : inputs) {
    fmt::print("input {}: {} {}\n", model.signature().inputs[views.size()].name, str(input.dtype), str(input.shape));
    views.push_back(TensorView::of(input));
  }

  const auto measure = [&](double seconds, size_t least) {
    std::vector<double> samples;
    for (const Stopwatch all; samples.size() < least || all.seconds() < seconds;) {
      const Stopwatch one;
      model.run(views);
      samples.push_back(one.seconds() * 1e3);
    }
    return samples;
  };
  const double budget = arguments.budget.value_or(2);
  measure(budget / 8, 1);
  const std::vector<double> samples = measure(budget, 3);
  fmt::print("ready in {:.2f} s, for {}\n", ready, target_of(model.signature()));
  fmt::print("median {:.4g} ms (10% to 90%: {:.4g} to {:.4g} ms) over {} runs on {} thread{}\n", quantile(samples, 0.5),
             quantile(samples, 0.1), quantile(samples, 0.9), samples.size(), model.threads(),
             model.threads() == 1 ? "" : "s");
  if (arguments.profile) print_profile(model, median_profile(model, views, std::min<size_t>(samples.size(), 200)));
}

}  // namespace treadle::cli
