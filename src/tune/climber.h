#pragma once

#include <optional>
#include <random>
#include <set>

#include "tune/bench.h"

namespace treadle::tune {

/// The search for one kernel. It changes a knob or two of the best picks so far, and believes a gain only once it has
/// seen it several times.
class Climber {
 public:
  /// `hint` is tried first.
  Climber(const Tunable& tunable, const Picks& hint);

  /// What to time next, until it is `release`d. Empty once this kernel has had its share of tries.
  std::optional<Picks> next(std::mt19937_64& random);
  void release(const Picks& picks) { running_.erase(picks); }
  void learn(const Record& record);

  /// Empty for the usual ones.
  Picks best() const;
  double ratio_of(const Picks& picks) const;
  size_t tried() const { return seen_.size(); }
  size_t dropped() const;

 private:
  struct Evidence {
    std::vector<double> ratios;
    std::vector<Knob> knobs;
    bool has_failed = false;
  };

  std::optional<Picks> propose(std::mt19937_64& random) const;

  const Tunable& tunable_;
  Picks hint_;
  std::map<Picks, Evidence> seen_;
  std::set<Picks> running_;
  size_t patience_;
  size_t fruitless_ = 0;
};

}  // namespace treadle::tune
