#include "tune/bench.h"

#include <numeric>

#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"
#include "tune/clock.h"
#include "tune/samples.h"

namespace treadle::tune {
namespace {

/// A shorter call may find data in cache from the one before, so after a change of model the first does not count.
constexpr double kLongCall = 0.03;
constexpr double kShortestTurn = 0.004;

int fewest_pairs(bool is_final) { return is_final ? 12 : 4; }

double total_of(const std::vector<double>& seconds) { return std::accumulate(seconds.begin(), seconds.end(), 0.0); }

Outcome run_here(const std::function<std::string()>& work, const std::function<void()>& poll) {
  poll();
  try {
    return {Outcome::Kind::Done, work()};
  } catch (const Error& error) {
    return {Outcome::Kind::Threw, error.what()};
  }
}

}  // namespace

Bench::Bench(Graph graph, CompileOptions options, BenchOptions bench)
    : graph_(std::move(graph)), options_(std::move(options)), bench_(std::move(bench)) {
  options_.winners.emplace();
  options_.watcher = std::make_shared<const Callee>(Callee{.name = "the tuner"});
  const Stopwatch compiling;
  const Compiled compiled = compile(graph_, options_);
  compile_seconds_ = compiling.seconds();
  usual_ = load(compiled);
  inputs_ = complete_inputs(usual_->signature(), bench_.inputs, {}, [](const std::string& name) -> int64_t {
    fail("tuning needs the size of dimension {}; give a sample input, or pin it", quote(name));
  });
  for (const Tensor& input : inputs_) views_.push_back(TensorView::of(input));

  reference_.set_mode(Reference::Mode::Remember);
  usual_->run(views_);
  reference_.set_mode(Reference::Mode::Off);
  std::vector<double> seconds = time(*usual_);
  std::ranges::transform(seconds, time(*usual_), seconds.begin(), std::ranges::min);
  call_seconds_ = total_of(seconds);
  for (const auto& [place, choices] : compiled.choices) {
    Tunable& tunable =
        tunables_.try_emplace(choices.key, usual_->signature().kernels[place].name, choices).first->second;
    tunable.places.push_back(place);
    tunable.share += seconds[place] / call_seconds_;
  }
}

std::unique_ptr<Model> Bench::load(const Compiled& compiled) {
  std::vector<Callback> callbacks;
  for (const auto& callee : compiled.callees) {
    if (callee != options_.watcher && callee->kind == Callee::Kind::Callback)
      fail("the model calls the Python function {}, so it cannot be tuned", quote(callee->name));
    callbacks.push_back(callee == options_.watcher ? std::bind_front(&Reference::watch, &reference_) : Callback());
  }
  return std::make_unique<Model>(compiled.image, Resources{bench_.threads}, std::move(callbacks));
}

std::string Bench::setting() const {
  return fmt::format("{} threads, {}", usual_->threads(),
                     digest(join(inputs_, [](const Tensor& t) { return str(t.shape); })).substr(0, 8));
}

double Bench::timing_seconds(bool is_final) const {
  return std::max(std::clamp(compile_seconds_ / 2, 0.1, 2.0) * (is_final ? 6 : 1),
                  2 * call_seconds_ * fewest_pairs(is_final));
}

double Bench::trial_seconds(bool is_final) const {
  return compile_seconds_ + (8 * call_seconds_) + timing_seconds(is_final);
}

std::vector<double> Bench::time(const Model& model) const {
  if (call_seconds_ < kLongCall) model.run(views_);
  std::vector<KernelProfile> profile;
  const Stopwatch watch;
  int calls = 0;
  for (; calls == 0 || watch.seconds() < kShortestTurn; ++calls) model.run(views_, {.profile = &profile});
  std::vector<double> seconds;
  for (const KernelProfile& kernel : profile) seconds.push_back(kernel.seconds / calls);
  return seconds;
}

Records Bench::measure(Records candidates) {
  CompileOptions options = options_;
  options.progress = nullptr;
  for (const Record& candidate : candidates) (*options.winners)[candidate.kernel] = candidate;
  const Compiled compiled = compile(graph_, options);
  const std::unique_ptr<Model> model = load(compiled);
  reference_.set_mode(Reference::Mode::Compare);
  model->run(views_);
  reference_.set_mode(Reference::Mode::Off);

  const bool is_final = candidates[0].status == kFinalist;
  Records wrong;
  for (Record& candidate : candidates) {
    const Tunable& tunable = tunables_.at(candidate.kernel);
    const Choices& made = compiled.choices.at(tunable.places[0]);
    const bool is_wrong =
        std::ranges::any_of(tunable.places, [&](size_t place) { return reference_.wrong().contains(place); });
    candidate.status = is_wrong ? Record::kWrong : Record::kTimed;
    candidate.code = made.code;
    if (made.knobs != tunable.usual.knobs) candidate.knobs = made.knobs;
    if (is_wrong) wrong.push_back(candidate);
  }
  if (!wrong.empty()) return wrong;

  // Taking turns cancels whatever slows the machine for a while, and the median what stalls a single call.
  usual_->run(views_);
  std::vector<std::vector<double>> ratios(candidates.size() + 1);
  const Stopwatch watch;
  for (int pair = 0; pair < fewest_pairs(is_final) || watch.seconds() < timing_seconds(is_final); ++pair) {
    std::vector<double> theirs = time(pair % 2 == 0 ? *usual_ : *model);
    std::vector<double> ours = time(pair % 2 == 0 ? *model : *usual_);
    if (pair % 2 != 0) std::swap(ours, theirs);
    for (size_t i = 0; i < candidates.size(); ++i) {
      const auto own_part = [&](const std::vector<double>& seconds) {
        double sum = 1e-12;
        for (const size_t place : tunables_.at(candidates[i].kernel).places) sum += seconds[place];
        return sum;
      };
      ratios[i].push_back(own_part(ours) / own_part(theirs));
    }
    ratios.back().push_back(total_of(ours) / total_of(theirs));
  }
  for (size_t i = 0; i < candidates.size(); ++i)
    candidates[i].ratio = candidates[i].code == tunables_.at(candidates[i].kernel).usual.code ? 1 : median(ratios[i]);
  candidates.push_back({.kernel = kWholeModel, .status = Record::kTimed, .ratio = median(ratios.back())});
  return candidates;
}

Records Bench::run(const Records& candidates) {
  for (const Record& candidate : candidates) {
    if (!tunables_.contains(candidate.kernel))
      fail("this worker's model has no kernel {}; is its Treadle the same?", quote(candidate.name));
  }
  const bool is_final = candidates.at(0).status == kFinalist;
  const double limit =
      bench_.timeout.value_or(5 + (5 * trial_seconds(false))) + (is_final ? 2 * timing_seconds(true) : 0);
  const auto poll = [&] {
    if (options_.progress) options_.progress("tuning", 0, 0);
  };
  const auto work = [&] { return to_lines(measure(candidates)); };
  // A GPU cannot be passed to a forked worker.
  const Outcome outcome = usual_->signature().device == DeviceKind::Cpu ? run_isolated(work, {limit, bench_.fork, poll})
                                                                        : run_here(work, poll);
  if (outcome.kind == Outcome::Kind::Done) return parse_records(outcome.text);
  Records failed = candidates;
  for (Record& record : failed) {
    using Kind = Outcome::Kind;
    record.status = outcome.kind == Kind::Threw  ? Record::kRefused
                    : outcome.kind == Kind::Late ? Record::kTimeout
                                                 : Record::kCrashed;
    // Of a traceback, the end says most.
    record.detail = outcome.text.substr(outcome.text.size() - std::min<size_t>(outcome.text.size(), 300));
  }
  return failed;
}

}  // namespace treadle::tune
