#include "ops/signal.h"

#include <algorithm>
#include <numbers>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

/// A transform up to this length is one matrix product.
constexpr int64_t kLongestDirect = 32;
/// So is one up to this length that has no small factors. It costs about as much as Bluestein's method there.
constexpr int64_t kLongestUnsplit = 256;
/// The same for a symbolic length, whose matrix each call has to compute.
constexpr int64_t kLongestUnsplitSymbolic = 64;
/// A symbolic length is split by factors of 16, in a loop.
constexpr int64_t kRadixBits = 4;
constexpr int64_t kRadix = 1 << kRadixBits;
/// Longer tables of roots are left to a kernel, which is faster than evaluating expressions.
constexpr int64_t kMostEvaluatedRoots = 4096;

Expr real(const Expr& e) { return cast(DType::F64, e); }

/// (n, 2): the powers of the n-th root of unity. Those on the axes are exact.
Value roots(GraphBuilder& g, const Expr& n, bool is_inverse) {
  const auto part_of = [&](const Expr& k, const Expr& imaginary) {
    const Expr quarters = k * 4 + imaginary * n * (is_inverse ? 3 : 1);
    return select(eq(quarters % (n * 2), n), 0.0, apply(Op::Cos, {real(quarters) * (std::numbers::pi / 2) / real(n)}));
  };
  const auto known = as_int(n);
  if (!known || *known > kMostEvaluatedRoots)
    return table(g, "roots", {n, 2}, [&](Indices i) { return part_of(i[0], i[1]); });
  const Tensor tensor = Tensor::allocate(DType::F64, {*known, 2});
  for (int64_t i = 0; i < *known * 2; ++i) tensor.set(i, part_of(i / 2, i % 2)->value);
  return g.constant(tensor, "roots");
}

/// The real or imaginary part of a product by `from`'s part of a number, as a factor of the root.
Expr rotation(const Value& roots, const Expr& power, const Expr& from, const Expr& to) {
  return select(from > to, -roots({power, 1}), roots({power, (from + to) % 2}));
}

/// One part of the product of a number, whose parts `number` gives, and a row of `factors`.
Expr times(const std::function<Expr(int)>& number, const Value& factors, const Expr& row, const Expr& to) {
  return number(0) * rotation(factors, row, 0, to) + number(1) * rotation(factors, row, 1, to);
}

/// (2n, 2n): the transform of a row whose parts are interleaved.
Value fourier_matrix(GraphBuilder& g, const Expr& n, bool is_inverse) {
  const Value w = roots(g, n, is_inverse);
  return g.compute("fourier_matrix", {n * 2, n * 2},
                   [&](Indices i) { return rotation(w, i[0] / 2 * (i[1] / 2) % n, i[0] % 2, i[1] % 2); });
}

// The functions below transform float64 rows, (count, n, 2).

Value transform_rows(GraphBuilder& g, const Value& x, bool is_inverse);

Value by_matrix(GraphBuilder& g, const Value& x, bool is_inverse) {
  const Expr& n = x.shape()[1];
  return reshape(g, matmul(g, reshape(g, x, {x.shape()[0], n * 2}), fourier_matrix(g, n, is_inverse)), x.shape());
}

/// Splits a fixed length that `first` divides, as Cooley and Tukey did.
Value by_factors(GraphBuilder& g, const Value& x, int64_t first, bool is_inverse) {
  const Expr& count = x.shape()[0];
  const Expr second = x.shape()[1] / first;
  const Value w = roots(g, x.shape()[1], is_inverse);
  const Value columns = transpose(g, reshape(g, x, {count, first, second, 2}), {0, 2, 1, 3});
  const Value inner = transform_rows(g, reshape(g, columns, {count * second, first, 2}), is_inverse);
  const Value turned = table(g, "twiddle", {count, first, second, 2}, [&](Indices i) {
    return times([&](int from) { return inner({i[0] * second + i[2], i[1], from}); }, w, i[1] * i[2], i[3]);
  });
  const Value outer = transform_rows(g, reshape(g, turned, {count * first, second, 2}), is_inverse);
  return reshape(g, transpose(g, reshape(g, outer, {count, first, second, 2}), {0, 2, 1, 3}), x.shape());
}

/// Stockham's method, for a symbolic length that is `rest * kRadix^passes`. Each pass takes the highest digit of the
/// time, and puts the next digit of the frequency above those found so far. A matrix then transforms what is left.
Value by_passes(GraphBuilder& g, const Value& x, const Expr& passes, const Expr& rest, bool is_inverse) {
  const Expr& count = x.shape()[0];
  const Expr& n = x.shape()[1];
  const auto transform_highest_digit = [&](GraphBuilder& builder, const Value& rows, const Value& matrix,
                                           const Expr& stride) {
    const Value columns = table(builder, "columns", {count, stride, matrix.shape()[0]}, [&](Indices i) {
      return rows({i[0], i[2] / 2 * stride + i[1], i[2] % 2});
    });
    return matmul(builder, columns, matrix);
  };
  const auto low_bits = [](const Expr& e, const Expr& bits) { return e & ((Expr(1) << bits) - 1); };
  const Value w = roots(g, n, is_inverse);
  const Value matrix = fourier_matrix(g, kRadix, is_inverse);
  const Value passed = g.repeat(passes, {x}, [&](GraphBuilder& inner, const Expr& pass, const Values& rows) {
    const Value sums = transform_highest_digit(inner, rows[0], matrix, n / kRadix);
    const Expr found = pass * kRadixBits;
    const Value turned = table(inner, "twiddle", x.shape(), [&](Indices i) {
      const Expr digit = (i[1] >> found) & (kRadix - 1);
      const Expr time = (i[1] >> (found + kRadixBits)) << found;
      return times(
          [&](int from) {
            return sums({i[0], time + low_bits(i[1], found), digit * 2 + from});
          },
          w, digit * time, i[2]);
    });
    return GraphBuilder::Iteration{{turned}, {}};
  })[0];
  const Expr found = passes * kRadixBits;
  const Expr stride = g.bind("stride", Expr(1) << found, Sort::Size);
  const Value sums = transform_highest_digit(g, passed, fourier_matrix(g, rest, is_inverse), stride);
  return table(g, "spectrum", x.shape(), [&](Indices i) {
    return sums({i[0], low_bits(i[1], found), (i[1] >> found) * 2 + i[2]});
  });
}

/// For how many of the powers of `kRadix`, from the first on, a condition holds.
Expr count_powers(const std::function<Expr(int64_t)>& holds) {
  Expr count = 0;
  for (int64_t power = kRadix; power <= kMaxSize; power *= kRadix) count = count + cast(DType::I64, holds(power));
  return count;
}

/// Bluestein's method, for any length. Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp,
/// between two products by its conjugate. Transforms of a longer length, which has small factors, do the convolution.
Value by_convolution(GraphBuilder& g, const Value& x, bool is_inverse) {
  const Expr& n = x.shape()[1];
  const auto size = [&](const std::string& name, const Expr& value) {
    const Expr simple = g.facts().simplify(value);
    return as_int(simple) ? simple : g.bind(name, simple, Sort::Size);
  };
  const Expr least = n * 2 - 1;
  const Expr passes =
      size("passes", count_powers([&](int64_t power) { return least > power / kRadix * kLongestDirect; }));
  const Expr rest = size("rest", ((least - 1) >> (passes * kRadixBits)) + 1);
  const Expr length = size("length", rest << (passes * kRadixBits));
  const auto transform = [&](const Value& rows, bool goes_back) {
    return as_int(length) ? transform_rows(g, rows, goes_back) : by_passes(g, rows, passes, rest, goes_back);
  };

  const Value w = roots(g, n * 2, is_inverse);
  const Value chirp = table(g, "chirp", {n, 2}, [&](Indices i) { return w({i[0] * i[0] % (n * 2), i[1]}); });
  const Value filter = table(g, "chirp", {1, length, 2}, [&](Indices i) {
    const Expr distance = min(i[1], length - i[1]);
    return if_else(distance < n, chirp({distance, i[2]}) * real(1 - i[2] * 2) / real(length), 0.0);
  });
  const Value response = reshape(g, transform(filter, false), {length, 2});
  const auto product_with = [&](const Value& rows, const Value& factors, const Expr& size_of_result) {
    return table(g, "twiddle", replaced(x.shape(), 1, size_of_result), [&](Indices i) {
      const Expr product = times([&](int from) { return rows({i[0], i[1], from}); }, factors, i[1], i[2]);
      return if_else(i[1] < factors.shape()[0], product, 0.0);
    });
  };
  const Value spectrum = transform(product_with(x, chirp, length), false);
  return product_with(transform(product_with(spectrum, response, length), true), chirp, n);
}

Value transform_rows(GraphBuilder& g, const Value& x, bool is_inverse) {
  const Expr& n = x.shape()[1];
  if (const auto known = as_int(n)) {
    int64_t first = *known > kLongestDirect ? kLongestDirect : 1;
    while (*known % first != 0) --first;
    if (first > 1) return by_factors(g, x, first, is_inverse);
    return *known <= kLongestUnsplit ? by_matrix(g, x, is_inverse) : by_convolution(g, x, is_inverse);
  }
  const Expr passes = g.bind("passes", count_powers([&](int64_t power) { return eq(n % power, 0); }), Sort::Size);
  const Expr rest = g.bind("rest", n >> (passes * kRadixBits), Sort::Size);
  return g.branch(
      rest <= kLongestUnsplitSymbolic,
      [&](GraphBuilder& arm) { return Values{by_passes(arm, x, passes, rest, is_inverse)}; },
      [&](GraphBuilder& arm) { return Values{by_convolution(arm, x, is_inverse)}; })[0];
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
    // A real signal's lowest and highest frequencies are real. Rounding errors there could turn their phase around.
    const Expr is_zero = eq(parts, 1) & eq(i.back(), 1) & (eq(i.end()[-2], 0) | eq(i.end()[-2] * 2, n));
    return cast(x.dtype(), select(is_zero, 0.0, is_inverse ? result(i) / real(n) : result(i)));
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
