#include "tune/search.h"

#include <charconv>

#include "support/error.h"
#include "support/text.h"

namespace treadle::tune {
namespace {

/// What a finalist's time must be under, as a share of the usual one's.
constexpr double kKeptBelow = 0.99;

}  // namespace

double parse_duration(const std::string& what, const std::string& text) {
  const std::map<std::string, double> units = {{"", 1}, {"s", 1}, {"m", 60}, {"h", 3600}};
  double count = 0;
  const std::string unit = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  if (!units.contains(unit) || !std::isfinite(count) || count <= 0)
    fail("{} must be a time such as 90s, 5m or 1h, not {}", what, quote(text));
  return count * units.at(unit);
}

Search::Search(const Bench& bench, std::string path, double seconds, const Note& note)
    : bench_(bench), path_(std::move(path)), seconds_(seconds) {
  append_records(path_, {});
  const Records records = read_records(path_, note);
  winners_ = find_winners(records, true);
  for (const auto& [key, tunable] : bench.tunables())
    climbers_.try_emplace(key, tunable, winners_.contains(key) ? winners_.at(key).picks : Picks());
  const std::string setting = bench.setting();
  for (const Record& record : records) {
    if (record.cpu == this_cpu() && record.setting == setting && climbers_.contains(record.kernel))
      climbers_.at(record.kernel).learn(record);
  }
  if (!note) return;
  if (climbers_.empty()) {
    note("the model has no kernel with choices to tune");
  } else if (const double least = (3 * bench.trial_seconds(false)) + bench.trial_seconds(true); seconds < least) {
    note(fmt::format("the budget is too short to find anything; this model needs over {:.0f} s more",
                     std::ceil(least - seconds)));
  }
}

Record Search::candidate(const std::string& kernel, const Picks& picks, const char* status) const {
  return {kernel, picks, status, bench_.tunables().at(kernel).name, this_cpu(), bench_.setting()};
}

Records Search::explore() {
  Records trial;
  if (!retries_.empty()) {
    trial = retries_.front();
    retries_.pop_front();
    return trial;
  }
  for (auto& [key, climber] : climbers_) {
    if (const auto picks = climber.next(random_)) trial.push_back(candidate(key, *picks, Record::kTimed));
  }
  return trial;
}

Records Search::finalists() const {
  Records trial;
  for (const auto& [key, climber] : climbers_) {
    Picks picks = climber.best();
    // An earlier winner has to prove itself again.
    if (picks.empty() && winners_.contains(key)) picks = winners_.at(key).picks;
    if (!picks.empty()) trial.push_back(candidate(key, picks, kFinalist));
  }
  return trial;
}

Records Search::next() {
  const double left = seconds_ - watch_.seconds() - bench_.trial_seconds(true);
  Records trial;
  if (trials_ >= next_final_ && left > 2 * bench_.trial_seconds(true)) {
    next_final_ *= 3;
    trial = finalists();
  }
  if (trial.empty() && left > bench_.trial_seconds(false)) trial = explore();
  if (trial.empty() && running_ == 0 && !is_judged_ && finals_left_ > 0) {
    --finals_left_;
    trial = finalists();
  }
  running_ += trial.empty() ? 0 : 1;
  return trial;
}

/// A kernel's gain may be its neighbour's loss, so the whole model has to gain too.
Records Search::judge(const Records& results, double whole_ratio) {
  Records verdicts;
  bool keeps_any = false;
  for (Record verdict : results) {
    const bool wins = verdict.status == Record::kTimed && verdict.ratio < kKeptBelow && whole_ratio < 1;
    if (!wins)
      verdict = {.kernel = verdict.kernel,
                 .name = verdict.name,
                 .cpu = verdict.cpu,
                 .setting = verdict.setting,
                 .code = bench_.tunables().at(verdict.kernel).usual.code,
                 .ratio = 1,
                 .time = verdict.time};
    verdict.status = Record::kKept;
    verdict.knobs.clear();
    verdicts.push_back(winners_[verdict.kernel] = verdict);
    keeps_any |= wins;
  }
  speed_up_ = keeps_any ? 1 / whole_ratio : 1;
  return verdicts;
}

void Search::report(const Records& trial, Records results) {
  --running_;
  const bool is_final = trial.at(0).status == kFinalist;
  const bool is_timed = !results.empty() && results.back().kernel == kWholeModel;
  const double whole_ratio = is_timed ? results.back().ratio : 1;
  if (is_timed) results.pop_back();
  if (!is_timed && results.size() > 1 && results[0].status != Record::kWrong) {
    // One of them ended the worker. Halving finds which.
    Records suspects = trial;
    for (Record& suspect : suspects) suspect.status = Record::kTimed;
    const auto middle = suspects.begin() + (std::ssize(suspects) / 2);
    retries_.insert(retries_.begin(), {Records(suspects.begin(), middle), Records(middle, suspects.end())});
    return;
  }
  for (const Record& candidate : trial) climbers_.at(candidate.kernel).release(candidate.picks);
  if (results.empty()) return;
  ++trials_;
  is_judged_ = is_final && is_timed;
  for (Record& result : results) {
    result.time = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
    climbers_.at(result.kernel).learn(result);
  }
  if (is_final) std::ranges::copy(judge(results, whole_ratio), std::back_inserter(results));
  append_records(path_, results);
}

std::string Search::status() const {
  size_t tried = 0;
  size_t dropped = 0;
  size_t kept = 0;
  double saved = 0;
  for (const auto& [key, climber] : climbers_) {
    tried += climber.tried();
    dropped += climber.dropped();
    kept += winners_.contains(key) && !winners_.at(key).picks.empty() ? 1 : 0;
    saved += bench_.tunables().at(key).share * (1 - climber.ratio_of(climber.best()));
  }
  const std::string counts = fmt::format("{:.0f} s: {} candidates for {} kernels, {} dropped", watch_.seconds(), tried,
                                         climbers_.size(), dropped);
  if (!is_judged_) return fmt::format("{}; about {:.2f}x so far", counts, 1 / (1 - saved));
  return fmt::format("{}, {} kept; {:.2f}x in a paired run", counts, kept, speed_up_);
}

}  // namespace treadle::tune
