#include "tune/reference.h"

#include <algorithm>
#include <cmath>

#include "runtime/machine.h"

namespace treadle::tune {
namespace {

/// So many results of each kernel are kept even if memory is short.
constexpr size_t kAlwaysKept = 2;

/// Within `tolerance` of the largest finite magnitude that is expected. NaN and infinities must be in their places.
template <class Actual, class Expected>
bool are_close(int64_t count, Actual actual, Expected expected, double tolerance) {
  double largest = 0;
  for (int64_t i = 0; i < count; ++i)
    largest = std::isfinite(expected(i)) ? std::max(largest, std::abs(expected(i))) : largest;
  for (int64_t i = 0; i < count; ++i) {
    const double a = actual(i);
    const double b = expected(i);
    if (!(std::abs(a - b) <= tolerance * largest || a == b || (std::isnan(a) && std::isnan(b)))) return false;
  }
  return true;
}

/// The tolerances leave room for another order of a sum.
bool agree(const Tensor& actual, const Tensor& expected) {
  if (actual.bytes.view() == expected.bytes.view()) return true;
  if (!is_float(actual.dtype) || is_tiny(actual.dtype)) return false;
  const auto floats = [](const Tensor& t) {
    return [values = reinterpret_cast<const float*>(t.bytes.data())](int64_t i) -> double { return values[i]; };
  };
  if (actual.dtype == DType::F32) return are_close(actual.count(), floats(actual), floats(expected), 1e-4);
  const auto any = [](const Tensor& t) { return [&t](int64_t i) { return t.get(i).f; }; };
  return are_close(actual.count(), any(actual), any(expected),
                   actual.dtype == DType::F64   ? 1e-10
                   : actual.dtype == DType::F16 ? 2e-3
                                                : 1e-2);
}

/// With its axes in their order in memory, which makes copies fast.
TensorView as_stored(const TensorView& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < view.strides.size(); ++axis) axes.emplace_back(view.strides[axis], view.shape[axis]);
  std::ranges::sort(axes, std::greater());
  TensorView sorted = view;
  for (size_t axis = 0; axis < axes.size(); ++axis) std::tie(sorted.strides[axis], sorted.shape[axis]) = axes[axis];
  return sorted;
}

}  // namespace

void Reference::set_mode(Mode mode) {
  mode_ = mode;
  seen_.clear();
  if (mode == Mode::Compare) wrong_.clear();
}

uint64_t Reference::watch(std::span<const CallbackArgument> arguments, DType /*returned*/) {
  if (mode_ == Mode::Off) return 0;
  if (arguments.empty()) return 1;
  const auto place = static_cast<size_t>(copy_to_tensor(arguments[0].view).get(0).i);
  const TensorView result = as_stored(arguments[1].view);
  std::vector<Tensor>& known = results_[place];
  const size_t turn = seen_[place]++;
  if (mode_ == Mode::Remember) {
    static const int64_t room = usable_memory() / 8;
    bytes_ += result.bytes();
    if (turn < kAlwaysKept || bytes_ < room) known.push_back(copy_to_tensor(result));
  } else if (turn < known.size()) {
    const bool fits = result.shape == known[turn].shape;
    if (!fits || !agree(copy_to_tensor(result), known[turn])) wrong_.insert(place);
    if (fits) copy_to_view(known[turn], result);
  }
  return 0;
}

}  // namespace treadle::tune
