#include "kernels/match/convolution.h"

#include <algorithm>

#include "arith/facts.h"
#include "ir/visit.h"

namespace treadle {
namespace {

/// Takes the pixel loop that `tap` moves along out of `loops`.
std::optional<WindowAxis> take_axis(std::vector<Loop>& loops, const Loop& tap, const Expr& input) {
  if (!is_int(tap.extent, 3) && !is_int(tap.extent, 5)) return std::nullopt;
  int64_t dilation = 0;
  for (const Expr& read : loads_in(input)) {
    for (const Expr& index : read->args)
      dilation = std::max(dilation, as_int(linear_coefficient(index, tap.var).value_or(Expr())).value_or(0));
  }
  const Expr plain = Facts().simplify(input);
  const auto pixel = std::ranges::find_if(loops, [&](const Loop& loop) {
    const Substitution moved({loop.var, tap.var}, {loop.var + tap.var * dilation, 0});
    return dilation > 0 && same(Facts().simplify(moved(input)), plain);
  });
  if (pixel == loops.end()) return std::nullopt;
  WindowAxis axis{*pixel, tap, dilation};
  loops.erase(pixel);
  return axis;
}

}  // namespace

std::optional<Convolution> match_convolution(const StagedKernel& staged, const ConstantOf& constant_of) {
  const auto sum = match_sum_of_products(staged);
  if (!sum || sum->outer.size() < 2 || sum->reduced.size() < 2 || sum->sums->dtype != DType::F32 ||
      sum->term()->has_check || sum->term()->has_call || !as_ints(extents_of(sum->reduced)) ||
      !as_int(sum->outer.back().extent))
    return std::nullopt;
  const auto single = [](const char* name) { return Loop{variable(name), 1, LoopMark::Reduction}; };
  Convolution c{.images = {sum->outer.begin(), sum->outer.end() - 1},
                .axes = {WindowAxis{single("y"), single("tap")}},
                .output = sum->outer.back(),
                .channel = sum->reduced[0],
                .slice = single("slice"),
                .input = sum->term()[0],
                .weight = sum->term()[1],
                .sum = *sum};
  std::vector<Loop> of_weight = sum->reduced;
  of_weight.push_back(c.output);
  if (uses(c.input, c.output.var) || !is_constant_over(c.weight, of_weight, constant_of)) return std::nullopt;

  std::vector<Loop> taps(sum->reduced.begin() + 1, sum->reduced.end());
  for (const int axis : {1, 0}) {
    const bool fits = !taps.empty() && (axis == 1 || is_int(taps.back().extent, c.taps()));
    const auto found = fits ? take_axis(c.images, taps.back(), c.input) : std::nullopt;
    if (!found && axis == 1) return std::nullopt;
    if (!found) break;
    c.axes[axis] = *found;
    taps.pop_back();
  }
  if (taps.size() > 1) return std::nullopt;
  if (!taps.empty()) c.slice = taps[0];
  return c;
}

}  // namespace treadle
