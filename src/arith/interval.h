#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace treadle {

/// The integers from `low` to `high`. The extremes of int64 stand for "unbounded", and arithmetic saturates to them.
struct Interval {
  static constexpr int64_t kBottom = std::numeric_limits<int64_t>::min();
  static constexpr int64_t kTop = std::numeric_limits<int64_t>::max();

  int64_t low = kBottom;
  int64_t high = kTop;

  static Interval point(int64_t value) { return {value, value}; }
  bool is_finite() const { return low != kBottom && high != kTop; }
  Interval intersect(Interval other) const { return {std::max(low, other.low), std::min(high, other.high)}; }
  Interval unite(Interval other) const { return {std::min(low, other.low), std::max(high, other.high)}; }
};

Interval operator+(Interval a, Interval b);
Interval operator*(Interval a, Interval b);
/// Rounding down, by a divisor that is not negative.
Interval floor_divide(Interval a, Interval b);

/// Rounding down, by a positive divisor.
constexpr int64_t floor_divide(int64_t a, int64_t b) { return (a / b) - (a % b < 0 ? 1 : 0); }

}  // namespace treadle
