#include <algorithm>
#include <cmath>

#include "cli/loading.h"
#include "support/error.h"
#include "support/text.h"
#include "tune/clock.h"

namespace treadle::cli {
namespace {

/// The error as a share of the norm, and the least cosine along the last axis.
std::string distance(const Tensor& actual, const Tensor& expected) {
  if (actual.shape != expected.shape)
    return fmt::format("its shape is {}, not {}", str(actual.shape), str(expected.shape));
  const auto value = [](const Tensor& t, int64_t i) {
    return is_float(t.dtype) ? t.get(i).f : static_cast<double>(t.get(i).i);
  };
  const int64_t width = expected.shape.empty() ? 1 : expected.shape.back();
  double errors = 0;
  double squares = 0;
  double cosine = 1;
  for (int64_t row = 0; row < expected.count(); row += width) {
    double ab = 0;
    double aa = 0;
    double bb = 0;
    for (int64_t i = row; i < row + width; ++i) {
      const double a = value(actual, i);
      const double b = value(expected, i);
      if (!std::isfinite(a) || !std::isfinite(b)) {
        if (a == b || (std::isnan(a) && std::isnan(b))) continue;
        return fmt::format("element {} is {}, not {}", i, a, b);
      }
      ab += a * b;
      aa += a * a;
      bb += b * b;
      errors += (a - b) * (a - b);
    }
    squares += bb;
    if (aa * bb > 0) cosine = std::min(cosine, ab / std::sqrt(aa * bb));
  }
  return fmt::format("error {:.1e} of its norm, least cosine {:.5f}", std::sqrt(errors / (squares > 0 ? squares : 1)),
                     cosine);
}

}  // namespace

void compare_command(const Arguments& arguments) {
  Arguments plain = arguments;
  plain.precision = "float32";
  plain.weights.clear();
  const Model narrow(open_model(arguments, true), {arguments.threads, arguments.memory_limit});
  narrow.require_runnable();
  const Model wide(open_model(plain, true), {arguments.threads, arguments.memory_limit});
  if (arguments.inputs.size() < wide.signature().inputs.size())
    print_note("the error on made-up inputs says little; give real ones with --input");
  const std::vector<Tensor> inputs = read_or_make_up_inputs(arguments, wide.signature());
  std::vector<TensorView> views;
  std::ranges::transform(inputs, std::back_inserter(views), TensorView::of);

  const std::vector<Tensor> expected = wide.run(views);
  const std::vector<Tensor> actual = narrow.run(views);
  for (size_t i = 0; i < expected.size(); ++i)
    fmt::print("output {}: {}\n", wide.signature().outputs[i].name, distance(actual[i], expected[i]));

  // The two take turns, so that a busy machine slows both alike.
  const auto milliseconds = [&](const Model& model) {
    model.run(views);  // It brings its own weights back into the caches.
    const tune::Stopwatch one;
    model.run(views);
    return one.seconds() * 1e3;
  };
  std::vector<double> before;
  std::vector<double> after;
  for (const tune::Stopwatch all; before.size() < 3 || all.seconds() < arguments.budget.value_or(2);) {
    before.push_back(milliseconds(wide));
    after.push_back(milliseconds(narrow));
  }
  const double medians[] = {tune::quantile(before, 0.5), tune::quantile(after, 0.5)};
  fmt::print("{:.2f} times as fast as float32: {:.4g} ms, from {:.4g}\n", medians[0] / medians[1], medians[1],
             medians[0]);
}

}  // namespace treadle::cli
