#include "kernels/cpu/conv/winograd_method.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/cpu/gemm/rounding.h"
#include "kernels/cpu/gemm/tile.h"

namespace treadle {
namespace {

// F(4, 3) and F(2, 5) use these points, their negatives, 0 and infinity. With them they are about as accurate as the
// plain sum.
constexpr double kNear = std::numbers::sqrt2 / 2;
constexpr double kFar = std::numbers::sqrt2;

}  // namespace

Exprs transform_input(const Exprs& d) {
  if (d.size() == 1) return d;
  if (d.size() == 4) return {d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]};
  Exprs v = {fma(d[2], -2.5, d[0] + d[4])};
  for (const auto& [point, other] : {std::pair(kNear, 2.0), std::pair(kFar, 0.5)}) {
    const Expr even = fma(d[2], -other, d[4]);
    const Expr odd = fma(d[1], -other, d[3]);
    v.insert(v.end(), {fma(odd, point, even), fma(odd, -point, even)});
  }
  v.push_back(fma(d[3], -2.5, d[1] + d[5]));
  return v;
}

Exprs transform_weight(const Exprs& g, int side) {
  if (g.size() == 1) return g;
  const auto at = [&](double point, double scale) {
    Expr sum = g[0];
    double power = 1;
    for (size_t i = 1; i < g.size(); ++i) sum = sum + g[i] * (power *= point);
    return sum * scale;
  };
  if (side == 2 && g.size() == 3) return {-g[0], at(1, 0.5), at(-1, 0.5), g[2]};
  return {g[0], at(kNear, -1 / 1.5), at(-kNear, -1 / 1.5), at(kFar, 1 / 6.0), at(-kFar, 1 / 6.0), g.back()};
}

Exprs transform_result(const Exprs& m, int side) {
  if (m.size() == 1) return m;
  if (m.size() == 4) return {m[0] + m[1] + m[2], m[1] - m[2] + m[3]};
  const Exprs sums = {m[1] + m[2], m[3] + m[4]};
  const Exprs gaps = {m[1] - m[2], m[3] - m[4]};
  if (side == 2) return {m[0] + sums[0] + sums[1], fma(gaps[0], kNear, fma(gaps[1], kFar, m[5]))};
  return {m[0] + sums[0] + sums[1], fma(gaps[0], kNear, gaps[1] * kFar), fma(sums[0], 0.5, sums[1] * 2.0),
          fma(gaps[0], kNear / 2, fma(gaps[1], kFar * 2, m[5]))};
}

Expr count_squares(const WindowAxis& axis, const Expr& pixels, int side) {
  return axis.taps() == 1 ? pixels : ceil_div(pixels, side * axis.dilation) * axis.dilation;
}

int choose_side(const Convolution& c, const MatrixInstruction& instruction, const Target& target, int64_t guess) {
  const auto inputs = static_cast<double>(c.k());
  const auto outputs = static_cast<double>(c.output.extent->value.i);
  // Along one axis it saves only half the products, and still triples the weights. Wide layers see short signals too.
  constexpr double kMostWeightsOfTap = 1 << 17;
  if (c.axes[0].taps() == 1 && inputs * outputs > kMostWeightsOfTap) return 0;
  const double speed = instruction.is_dot() ? 2.8 : 1.8;  // Vectors of multiply-adds in a cycle.
  const auto cycles = [&](int side) {
    // A single image reuses the weights least. What wins there also wins for a batch.
    double squares = 1;
    for (const Loop& loop : c.images) squares *= static_cast<double>(as_int(loop.extent).value_or(1));
    double positions = 1;
    for (const WindowAxis& axis : c.axes) {
      // A signal has as many pixels as an image.
      const int64_t pixels = as_int(axis.pixel.extent).value_or(c.axes[0].taps() == 1 ? guess * guess : guess);
      squares *= static_cast<double>(side == 0 ? pixels : *as_int(count_squares(axis, pixels, side)));
      positions *= side == 0 || axis.taps() == 1 ? axis.taps() : side + axis.taps() - 1;
    }
    const double products = std::max(squares, 4.0) * positions * inputs * outputs / (speed * target.lanes());
    const double vectors = std::ceil(inputs / target.lanes()) + std::ceil(outputs / target.lanes());
    // The weights come from memory, at about 5 bytes a cycle, partly hidden behind the products.
    const double memory = positions * inputs * outputs * size_of(instruction.b) / 5;
    return std::max(products, memory) + (0.3 * std::min(products, memory)) +
           (side == 0 ? 0 : squares * positions * vectors * 5);
  };
  const int best = c.taps() == 3 && cycles(4) < cycles(2) * 0.95 ? 4 : 2;
  return cycles(best) < cycles(0) * 0.95 ? best : 0;
}

MatrixInstruction winograd_instruction(const Convolution& c, Precision precision, const Target& target) {
  const MatrixInstruction* int16 = is_integer(precision) ? int16_instruction(target) : nullptr;
  // Measured: with fewer channels, the rounding takes longer than the products save.
  constexpr int64_t kLeast = 64;
  return int16 && c.k() >= kLeast && c.output.extent->value.i >= kLeast ? *int16 : kFma;
}

}  // namespace treadle
