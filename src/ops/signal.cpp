#include "ops/signal.h"

#include <algorithm>
#include <numbers>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

/// A transform up to this length is one matrix product.
constexpr int64_t kLongestDirect = 32;

Expr real(const Expr& e) { return cast(DType::F64, e); }

/// (n, 2): the powers of the n-th root of unity. Those on the axes are exact.
Value roots(GraphBuilder& g, const Expr& n, bool is_inverse) {
  const auto part_of = [&](const Expr& k, const Expr& imaginary) {
    const Expr quarters = k * 4 + imaginary * n * (is_inverse ? 3 : 1);
    return select(eq(quarters % (n * 2), n), 0.0, apply(Op::Cos, {real(quarters) * (std::numbers::pi / 2) / real(n)}));
  };
  const auto known = as_int(n);
  if (!known) return table(g, "roots", {n, 2}, [&](Indices i) { return part_of(i[0], i[1]); });
  const Tensor tensor = Tensor::allocate(DType::F64, {*known, 2});
  for (int64_t i = 0; i < *known * 2; ++i) tensor.set(i, part_of(i / 2, i % 2)->value);
  return g.constant(tensor, "roots");
}

/// The real or imaginary part of a product by `from`'s part of a number, as a factor of the root.
Expr rotation(const Value& roots, const Expr& power, const Expr& from, const Expr& to) {
  return select(from > to, -roots({power, 1}), roots({power, (from + to) % 2}));
}

/// Of float64 rows, (count, n, 2). A length with fixed factors is split as Cooley and Tukey did.
Value transform_rows(GraphBuilder& g, const Value& x, bool is_inverse) {
  const Expr& count = x.shape()[0];
  const Expr& n = x.shape()[1];
  const Value w = roots(g, n, is_inverse);
  int64_t first = as_int(n) > kLongestDirect ? kLongestDirect : 1;
  while (first > 1 && *as_int(n) % first != 0) --first;
  if (first == 1) {
    const Value matrix = g.compute("fourier_matrix", {n * 2, n * 2}, [&](Indices i) {
      return rotation(w, i[0] / 2 * (i[1] / 2) % n, i[0] % 2, i[1] % 2);
    });
    return reshape(g, matmul(g, reshape(g, x, {count, n * 2}), matrix), x.shape());
  }
  const Expr second = n / first;
  const Value columns = transpose(g, reshape(g, x, {count, first, second, 2}), {0, 2, 1, 3});
  const Value inner = transform_rows(g, reshape(g, columns, {count * second, first, 2}), is_inverse);
  const Value turned = table(g, "twiddle", {count, first, second, 2}, [&](Indices i) {
    const auto term = [&](int from) {
      return inner({i[0] * second + i[2], i[1], from}) * rotation(w, i[1] * i[2], from, i[3]);
    };
    return term(0) + term(1);
  });
  const Value outer = transform_rows(g, reshape(g, turned, {count * first, second, 2}), is_inverse);
  return reshape(g, transpose(g, reshape(g, outer, {count, first, second, 2}), {0, 2, 1, 3}), x.shape());
}

}  // namespace

Value dft(GraphBuilder& g, const Value& x, int64_t axis, const Expr& length, bool is_inverse, bool is_one_sided) {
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
  const Value rows = table(g, "signal", joined(others, {n, 2}), [&](Indices i) {
    const Expr& k = i.end()[-2];
    // The missing half of a one-sided spectrum mirrors the other.
    const Expr is_mirrored = (k * 2 > n) & is_real;
    Exprs at = joined(part(i, 0, -2), {i.back()});
    at.insert(at.begin() + along, select(is_mirrored, n - k, k));
    const Expr value = if_else((at[along] < x.shape()[along]) & (i.back() < parts), real(x(at)), 0.0);
    return select(is_mirrored & eq(i.back(), 1), -value, value);
  });
  const Value result =
      reshape(g, transform_rows(g, reshape(g, rows, {product(others), n, 2}), is_inverse), rows.shape());
  const Exprs shape =
      replaced(replaced(x.shape(), along, is_one_sided && !is_inverse ? n / 2 + 1 : n), x.rank() - 1, is_real ? 1 : 2);
  return g.compute("dft", shape, [&](Exprs i) {
    std::rotate(i.begin() + along, i.begin() + along + 1, i.end() - 1);
    return cast(x.dtype(), is_inverse ? result(i) / real(n) : result(i));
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

}  // namespace treadle::ops
