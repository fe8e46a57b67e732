#include "runtime/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace treadle {
namespace {

/// The memory of an array, as runs of equal length. All numbers are in bytes.
struct Footprint {
  int64_t start = 0;
  int64_t end = 0;
  int64_t run = 0;
  std::vector<std::pair<int64_t, int64_t>> steps;  ///< A distance between runs and their count, the shortest first.
  bool is_nested = true;                           ///< Whether each step clears all that the shorter ones span.

  explicit Footprint(const TensorView& view)
      : start(view.device.kind == DeviceKind::OpenCl ? view.byte_offset : reinterpret_cast<intptr_t>(view.data)),
        run(view.strides.empty() || view.bytes() == 0 ? view.bytes() : size_of(view.dtype)) {
    std::vector<std::pair<int64_t, int64_t>> axes;
    for (size_t axis = 0; run > 0 && axis < view.strides.size(); ++axis) {
      const int64_t step = view.strides[axis] * size_of(view.dtype);
      start += std::min<int64_t>(step, 0) * (view.shape[axis] - 1);
      if (view.shape[axis] > 1) axes.emplace_back(std::abs(step), view.shape[axis]);
    }
    std::ranges::sort(axes);
    int64_t span = run;
    for (const auto& [step, count] : axes) {
      is_nested &= step >= span;
      span += step * (count - 1);
      if (steps.empty() && step == run) {
        run = span;
      } else {
        steps.emplace_back(step, count);
      }
    }
    end = start + span;
  }

  /// In rising order.
  std::vector<int64_t> starts_of_runs() const {
    std::vector<int64_t> starts = {start};
    for (const auto& [step, count] : steps) {
      const size_t inner = starts.size();
      starts.resize(inner * count);
      for (size_t i = inner; i < starts.size(); ++i) starts[i] = starts[i - inner] + step;
    }
    if (!is_nested) std::ranges::sort(starts);
    return starts;
  }
};

}  // namespace

bool ranges_meet(const TensorView& a, const TensorView& b) {
  if (a.device != b.device || (a.device.kind == DeviceKind::OpenCl && a.data != b.data)) return false;
  const Footprint first(a);
  const Footprint second(b);
  return std::max(first.start, second.start) < std::min(first.end, second.end);
}

bool overlaps_itself(const TensorView& array) {
  if (array.is_plain()) return false;
  const Footprint footprint(array);
  if (footprint.is_nested) return false;
  if (array.bytes() > footprint.end - footprint.start) return true;
  const std::vector<int64_t> starts = footprint.starts_of_runs();
  return std::ranges::adjacent_find(starts, [&](int64_t a, int64_t b) { return b - a < footprint.run; }) !=
         starts.end();
}

bool overlap(const TensorView& a, const TensorView& b) {
  if (!ranges_meet(a, b)) return false;
  const Footprint first(a);
  const Footprint second(b);
  const std::vector<int64_t> others = second.starts_of_runs();
  auto other = others.begin();
  for (const int64_t start : first.starts_of_runs()) {
    while (other != others.end() && *other + second.run <= start) ++other;
    if (other != others.end() && *other < start + first.run) return true;
  }
  return false;
}

}  // namespace treadle
