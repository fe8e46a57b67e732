#include "ops/signal.h"

#include <algorithm>
#include <numbers>

#include "ir/printer.h"
#include "ops/fft.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

Expr real(const Expr& e) { return cast(DType::F64, e); }

}  // namespace

Value dft(GraphBuilder& g, const Value& x, int64_t axis, const Expr& length, bool is_inverse, bool is_one_sided,
          DType working) {
  require_float(x);
  require_rank_at_least(x, 2);
  const int along = normalize_axis(axis, x.rank());
  if (along == x.rank() - 1) fail("the last axis holds the parts of a number, so it cannot be transformed");
  const Expr& parts = x.shape().back();
  const Expr n = g.facts().simplify(length);
  g.require((eq(parts, 1) | eq(parts, 2)) & (n > 0), "cannot transform {} with the length {}", {x.shape(), n});
  Exprs others = part(x.shape(), 0, -1);
  others.erase(others.begin() + along);
  const bool is_real = is_inverse && is_one_sided;
  const auto element = [&](const Expr& row, const Expr& k) {
    // The missing half of a one-sided spectrum mirrors the other.
    const Expr is_mirrored = (k * 2 > n) & is_real;
    const auto read = [&](int part) {
      Exprs at = joined(delinearize(row, others), {part});
      at.insert(at.begin() + along, select(is_mirrored, n - k, k));
      return if_else((at[along] < x.shape()[along]) & (part < parts), cast(working, x(at)), number(working, 0));
    };
    return ComplexExpr{read(0), select(is_mirrored, -read(1), read(1))};
  };
  const Expr kept = is_one_sided && !is_inverse ? n / 2 + 1 : n;
  const Value result = fft(g, {g.facts().simplify(product(others)), n, working, element}, kept, is_inverse);
  return g.compute("dft", replaced(replaced(x.shape(), along, kept), x.rank() - 1, is_real ? 1 : 2), [&](Indices i) {
    const Expr& k = i[along];
    Exprs row = part(i, 0, -1);
    row.erase(row.begin() + along);
    const Expr value = result({linearize(row, others), i.back(), k});
    // A real signal's lowest and highest frequencies are real. Rounding errors there could turn their phase around.
    const Expr is_zero = eq(parts, 1) & eq(i.back(), 1) & (eq(k, 0) | eq(k * 2, n));
    return cast(x.dtype(), select(is_zero, number(working, 0), is_inverse ? value / cast(working, n) : value));
  });
}

Value cosine_window(GraphBuilder& g, const Expr& size, bool is_periodic, const std::vector<double>& coefficients,
                    DType dtype) {
  return g.compute("window", {size}, [&](Indices i) {
    const Expr angle = real(i[0]) * (2 * std::numbers::pi) / real(is_periodic ? size : size - 1);
    Expr sum = coefficients[0];
    for (size_t k = 1; k < coefficients.size(); ++k)
      sum = sum + apply(Op::Cos, {angle * static_cast<double>(k)}) * coefficients[k];
    return cast(dtype, sum);
  });
}

Value mel_weights(GraphBuilder& g, const Expr& bands, const Expr& length, const Expr& rate, const Expr& low,
                  const Expr& high, DType dtype) {
  const auto mel = [](const Expr& hertz) { return apply(Op::Log1p, {real(hertz) / 700.0}); };
  const Value corners = table(g, "corners", {bands + 2}, [&](Indices i) {
    const Expr hertz = apply(Op::Expm1, {real(i[0]) * ((mel(high) - mel(low)) / real(bands + 2)) + mel(low)}) * 700.0;
    return apply(Op::Floor, {real(length + 1) * hertz / real(rate)});
  });
  return g.compute("mel_weights", {length / 2 + 1, bands}, [&](Indices i) {
    const Expr bin = real(i[0]);
    const Expr peak = corners({i[1] + 1});
    const Expr foot = select(bin < peak, corners({i[1]}), corners({i[1] + 2}));
    return cast(dtype, select(eq(bin, peak), 1.0, select(eq(foot, peak), 0.0, max((bin - foot) / (peak - foot), 0.0))));
  });
}

std::span<const TableRow> signal_rows() {
  static constexpr TableRow kRows[] = {row<cosine_window>("cosine_window"), row<dft>("dft")};
  return kRows;
}

}  // namespace treadle::ops
