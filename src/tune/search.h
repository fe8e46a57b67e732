#pragma once

#include <deque>

#include "support/hash.h"
#include "tune/climber.h"
#include "tune/clock.h"

namespace treadle::tune {

/// Seconds, from a number with "s", "m", "h" or nothing after it.
double parse_duration(const std::string& what, const std::string& text);

/// Hands out trials for `Bench::run`, here or on other machines, and appends what comes back to a file of records. It
/// goes on from what that holds already.
class Search {
 public:
  /// The bench must outlive it.
  Search(const Bench& bench, std::string path, double seconds, const Note& note);

  /// Empty while there is nothing to start. If no trial is out either, the search is over.
  Records next();
  /// With no results, as when a worker was lost, the trial counts as never run.
  void report(const Records& trial, Records results);

  /// Of the whole model with the kept picks, in the last paired run.
  double speed_up() const { return speed_up_; }
  /// One line on how it is going, or went.
  std::string status() const;

 private:
  Records explore();
  Records finalists() const;
  Record candidate(const std::string& kernel, const Picks& picks, const char* status) const;
  Records judge(const Records& results, double whole_ratio);

  const Bench& bench_;
  std::string path_;
  double seconds_;
  Stopwatch watch_;
  std::map<std::string, Climber> climbers_;
  std::map<std::string, Record> winners_;
  std::deque<Records> retries_;
  std::mt19937_64 random_{random_bits()};
  size_t running_ = 0;
  size_t trials_ = 0;
  size_t next_final_ = 20;  ///< Winners are kept now and then, so that an interrupted run leaves some.
  size_t finals_left_ = 3;
  bool is_judged_ = false;  ///< Whether nothing has been timed since the finalists were.
  double speed_up_ = 1;
};

}  // namespace treadle::tune
