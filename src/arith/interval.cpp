#include "arith/interval.h"

namespace treadle {
namespace {

constexpr int64_t kBottom = Interval::kBottom;
constexpr int64_t kTop = Interval::kTop;

bool is_unbounded(int64_t end) { return end == kBottom || end == kTop; }

/// Adds two ends of the side whose unbounded value is `open`.
int64_t add_ends(int64_t a, int64_t b, int64_t open) {
  int64_t sum = 0;
  return a == open || b == open || __builtin_add_overflow(a, b, &sum) ? open : sum;
}

int64_t multiply_ends(int64_t a, int64_t b) {
  int64_t result = 0;
  if (a == 0 || b == 0) return 0;
  if (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &result))
    return (a < 0) == (b < 0) ? kTop : kBottom;
  return result;
}

}  // namespace

Interval operator+(Interval a, Interval b) { return {add_ends(a.low, b.low, kBottom), add_ends(a.high, b.high, kTop)}; }

Interval operator*(Interval a, Interval b) {
  const auto [low, high] = std::minmax({multiply_ends(a.low, b.low), multiply_ends(a.low, b.high),
                                        multiply_ends(a.high, b.low), multiply_ends(a.high, b.high)});
  return {low, high};
}

Interval floor_divide(Interval a, Interval b) {
  if (b.low < 0 || b.high < 1) return {};
  const int64_t least = std::max<int64_t>(b.low, 1);
  const Interval result = {a.low == kBottom ? kBottom : floor_divide(a.low, a.low < 0 ? least : b.high),
                           a.high == kTop ? kTop : floor_divide(a.high, a.high < 0 ? b.high : least)};
  return b.low == 0 ? result.unite(Interval::point(0)) : result;
}

}  // namespace treadle
