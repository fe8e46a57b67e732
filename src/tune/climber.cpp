#include "tune/climber.h"

#include "tune/clock.h"

namespace treadle::tune {
namespace {

constexpr size_t kTimingsToBelieve = 3;
/// A smaller gain is lost in the noise of a trial.
constexpr double kGain = 0.985;

}  // namespace

Climber::Climber(const Tunable& tunable, const Picks& hint)
    : tunable_(tunable), hint_(hint), patience_(static_cast<size_t>(tunable.share * 4000)) {}

double Climber::ratio_of(const Picks& picks) const { return picks.empty() ? 1 : median(seen_.at(picks).ratios); }

Picks Climber::best() const {
  Picks found;
  for (const auto& [picks, evidence] : seen_) {
    if (!evidence.has_failed && evidence.ratios.size() >= kTimingsToBelieve &&
        ratio_of(picks) < std::min(ratio_of(found), kGain))
      found = picks;
  }
  return found;
}

size_t Climber::dropped() const {
  return std::ranges::count_if(seen_, [](const auto& entry) { return entry.second.has_failed; });
}

void Climber::learn(const Record& record) {
  if (record.picks.empty() || record.status == Record::kKept) return;
  const Picks before = best();
  Evidence& evidence = seen_[record.picks];
  evidence.has_failed |= record.status != Record::kTimed || record.ratio <= 0;
  evidence.ratios.push_back(record.ratio);
  evidence.knobs = record.knobs;
  fruitless_ = best() == before ? fruitless_ + 1 : 0;
}

std::optional<Picks> Climber::next(std::mt19937_64& random) {
  std::optional<Picks> picks = propose(random);
  if (picks) running_.insert(*picks);
  return picks;
}

std::optional<Picks> Climber::propose(std::mt19937_64& random) const {
  const auto is_new = [&](const Picks& picks) {
    return !picks.empty() && !seen_.contains(picks) && !running_.contains(picks);
  };
  if (is_new(hint_)) return hint_;
  const Picks base = best();
  std::optional<Picks> promising;
  for (const auto& [picks, evidence] : seen_) {
    const bool is_open =
        !evidence.has_failed && evidence.ratios.size() < kTimingsToBelieve && !running_.contains(picks);
    if (is_open && ratio_of(picks) < (promising ? ratio_of(*promising) : ratio_of(base) * kGain)) promising = picks;
  }
  if (promising || fruitless_ >= patience_) return promising;

  const std::vector<Knob>& knobs =
      base.empty() || seen_.at(base).knobs.empty() ? tunable_.usual.knobs : seen_.at(base).knobs;
  constexpr size_t kAttempts = 200;
  for (size_t attempt = 0; attempt < kAttempts * knobs.size(); ++attempt) {
    Picks picks = base;
    std::erase_if(picks, [&](const auto& pick) { return std::ranges::count(knobs, pick.first, &Knob::name) == 0; });
    // More knobs change at once as the nearer neighbours run out.
    for (size_t change = 0; change <= attempt / kAttempts; ++change) {
      const Knob& knob = knobs[random() % knobs.size()];
      if (knob.options.empty()) continue;
      picks[knob.name] = knob.options[random() % knob.options.size()];
      if (picks[knob.name] == knob.usual) picks.erase(knob.name);
    }
    if (is_new(picks)) return picks;
  }
  return std::nullopt;
}

}  // namespace treadle::tune
