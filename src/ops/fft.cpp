// Stockham's method, which needs no reordering. A task copies a few rows side by side into memory of its own, so that
// they fill the vectors, and makes a pass over them for each factor of the length. The factors are found at run time.
// A length with a large prime factor goes through Bluestein's method first.

#include "ops/fft.h"

#include <cmath>
#include <numbers>

#include "ir/builder.h"

namespace treadle::ops {
namespace {

/// These factors have code of their own, and are taken in this order.
constexpr std::array<int64_t, 4> kUnrolledRadices = {4, 2, 3, 5};
/// A pass costs as much as its factor is large. Beyond this one, Bluestein's method is cheaper.
constexpr int64_t kLargestRadix = 47;
/// A task takes as many rows as fill a cache line, but fewer if they would then have more bytes than this in all.
constexpr int64_t kCacheLine = 64;
constexpr int64_t kMostBytesOfRows = 1 << 19;

ComplexExpr operator+(const ComplexExpr& a, const ComplexExpr& b) { return {a.real + b.real, a.imag + b.imag}; }
ComplexExpr operator-(const ComplexExpr& a, const ComplexExpr& b) { return {a.real - b.real, a.imag - b.imag}; }
ComplexExpr operator*(const ComplexExpr& a, const ComplexExpr& b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}
ComplexExpr scaled(const ComplexExpr& z, const Expr& factor) { return {z.real * factor, z.imag * factor}; }
ComplexExpr or_zero(const Expr& condition, const ComplexExpr& z) {
  const Expr zero = number(z.real->dtype, 0);
  return {if_else(condition, z.real, zero), if_else(condition, z.imag, zero)};
}
ComplexExpr named(Builder& b, const ComplexExpr& z) { return {b.let("real", z.real), b.let("imag", z.imag)}; }

/// (2, count): the n-th root of unity, to the power `exponent(k)`, which is less than n. Those on the axes are exact.
Value roots(GraphBuilder& g, const Expr& count, const Expr& n, const std::function<Expr(const Expr&)>& exponent,
            bool is_inverse, DType dtype) {
  return table(g, "roots", {2, count}, [&](Indices i) {
    const Expr quarters = exponent(i[1]) * 4 + i[0] * n * (is_inverse ? 3 : 1);
    const Expr angle = cast(DType::F64, quarters) * (std::numbers::pi / 2) / cast(DType::F64, n);
    return cast(dtype, select(eq(quarters % (n * 2), n), 0.0, apply(Op::Cos, {angle})));
  });
}

ComplexExpr root_at(const Value& roots, const Expr& k) { return {roots({0, k}), roots({1, k})}; }
ComplexExpr element_of(const Value& rows, const Expr& row, const Expr& k) {
  return {rows({row, 0, k}), rows({row, 1, k})};
}

/// The transform of a few numbers. Two at opposite places share their cosines, and have opposite sines.
std::vector<ComplexExpr> butterfly(Builder& b, const std::vector<ComplexExpr>& x, bool is_inverse) {
  const size_t radix = x.size();
  std::vector<ComplexExpr> sums;
  std::vector<ComplexExpr> differences;
  for (size_t t = 1; t * 2 < radix; ++t) {
    sums.push_back(named(b, x[t] + x[radix - t]));
    differences.push_back(named(b, x[t] - x[radix - t]));
  }
  const auto add_multiple = [](std::optional<ComplexExpr>& sum, const ComplexExpr& z, double factor) {
    constexpr double kExact = 1e-9;  // A cosine that is this close to 0, 1 or -1 stands for that.
    if (std::abs(factor) < kExact) return;
    const ComplexExpr term = 1 - std::abs(factor) < kExact ? z : scaled(z, std::abs(factor));
    sum = !sum ? (factor > 0 ? term : ComplexExpr{-term.real, -term.imag}) : factor > 0 ? *sum + term : *sum - term;
  };
  std::vector<ComplexExpr> result(radix);
  for (size_t u = 0; u * 2 <= radix; ++u) {
    std::optional<ComplexExpr> even = x[0];
    std::optional<ComplexExpr> odd;
    if (radix % 2 == 0) add_multiple(even, x[radix / 2], u % 2 == 0 ? 1 : -1);
    for (size_t t = 1; t * 2 < radix; ++t) {
      const double angle = 2 * std::numbers::pi * static_cast<double>(u * t % radix) / static_cast<double>(radix);
      add_multiple(even, sums[t - 1], std::cos(angle));
      add_multiple(odd, differences[t - 1], is_inverse ? std::sin(angle) : -std::sin(angle));
    }
    result[u] = named(b, even.value());
    if (!odd) continue;
    const ComplexExpr turned = named(b, {-odd->imag, odd->real});
    result[radix - u] = result[u] - turned;
    result[u] = result[u] + turned;
  }
  return result;
}

/// The code of one task. Position p of its row r lies at `p * rows + r`. Before a pass, p is `time * found +
/// frequency`. The pass takes away the highest digit of the time, and puts a digit of the frequency above those found
/// so far.
class Task : public Builder {
 public:
  Task(Value roots, const Expr& length, const Expr& rows, bool is_inverse)
      : roots_(std::move(roots)),
        length_(length),
        rows_(index("rows", rows)),
        is_inverse_(is_inverse),
        // The gap keeps the four planes out of each other's cache sets.
        memory_(alloc("rows", roots_.dtype(), {2, 2, length * rows_ + kCacheLine})),
        side_(cell("side", 0)),
        found_(cell("found", 1)) {}

  /// Calls `body` with each row, each of its first positions, and the memory that holds that element now.
  void for_each(const Expr& positions, const std::function<void(const Expr&, const Expr&, const ComplexExpr&)>& body) {
    const Expr side = index("side", side_);
    range("row", 0, rows_, [&](const Expr& row) {
      loop("position", positions, LoopKind::Vectorized,
           [&](const Expr& p) { body(row, p, at(side, p * rows_ + row)); });
    });
  }

  void assign(const ComplexExpr& place, const ComplexExpr& value) {
    set(place.real, value.real);
    set(place.imag, value.imag);
  }

  void transform() {
    std::optional<int64_t> rest = as_int(length_);
    for (const int64_t radix : kUnrolledRadices) {
      if (rest && *rest % radix != 0) continue;
      while (rest && *rest % radix == 0) *rest /= radix;
      passes_of(radix, [&](const Pass& pass) { unrolled_pass(pass, radix); });
    }
    if (rest == 1) return;
    range("radix", kUnrolledRadices.back() + 1, kLargestRadix + 1,
          [&](const Expr& radix) { passes_of(radix, [&](const Pass& pass) { general_pass(pass, radix); }); });
  }

 private:
  /// What a pass does for one value of the time's lower digits. Each of its terms and results is a run of memory.
  struct Pass {
    Expr run;
    Expr power;  ///< Result u is turned by the root to u times this.
    std::function<ComplexExpr(const Expr& digit, const Expr& i)> term;
    std::function<ComplexExpr(const Expr& digit, const Expr& i)> result;
  };

  ComplexExpr at(const Expr& side, const Expr& place) const {
    return {load(memory_, {side, 0, place}), load(memory_, {side, 1, place})};
  }

  void passes_of(const Expr& radix, const std::function<void(const Pass&)>& body) {
    repeat_while(eq(length_ / found_ % radix, 0), [&] {
      const Expr side = index("side", side_);
      const Expr found = index("found", found_);
      const Expr times = index("times", length_ / found_ / radix);
      const Expr run = index("run", found * rows_);
      range("time", 0, times, [&](const Expr& time) {
        body({run, time * found,
              [&](const Expr& digit, const Expr& i) { return at(side, (digit * times + time) * run + i); },
              [&](const Expr& digit, const Expr& i) { return at(1 - side, (time * radix + digit) * run + i); }});
      });
      set(side_, 1 - side);
      set(found_, found * radix);
    });
  }

  void unrolled_pass(const Pass& pass, int64_t radix) {
    std::vector<ComplexExpr> turns(radix);
    for (int64_t u = 1; u < radix; ++u) turns[u] = named(*this, root_at(roots_, pass.power * u));
    loop("i", pass.run, LoopKind::Vectorized, [&](const Expr& i) {
      std::vector<ComplexExpr> terms(radix);
      for (int64_t t = 0; t < radix; ++t) terms[t] = named(*this, pass.term(t, i));
      const std::vector<ComplexExpr> sums = butterfly(*this, terms, is_inverse_);
      assign(pass.result(0, i), sums[0]);
      for (int64_t u = 1; u < radix; ++u) assign(pass.result(u, i), named(*this, sums[u]) * turns[u]);
    });
  }

  void general_pass(const Pass& pass, const Expr& radix) {
    range("result", 0, radix, [&](const Expr& u) {
      range("term", 0, radix, [&](const Expr& t) {
        const Expr power = index("power", (u * t % radix * (length_ / radix) + u * pass.power) % length_);
        const ComplexExpr turn = named(*this, root_at(roots_, power));
        loop("i", pass.run, LoopKind::Vectorized, [&](const Expr& i) {
          assign(pass.result(u, i), named(*this, or_zero(t > 0, pass.result(u, i)) + pass.term(t, i) * turn));
        });
      });
    });
  }

  Value roots_;
  Expr length_;
  Expr rows_;
  bool is_inverse_;
  Buffer memory_;
  Expr side_;   ///< Which half of the memory holds the rows.
  Expr found_;  ///< The product of the factors that have had their passes.
};

/// For a length with no prime factor above `kLargestRadix`.
Value by_factors(GraphBuilder& g, const ComplexRows& x, const Expr& kept, bool is_inverse) {
  const Value w = roots(g, x.length, x.length, [](const Expr& k) { return k; }, is_inverse, x.dtype);
  const Value result = g.declare("spectrum", x.dtype, {x.count, 2, kept});
  const int64_t size = size_of(x.dtype);
  const Expr most_rows = g.facts().simplify(clamp(kMostBytesOfRows / (x.length * (size * 2)), 1, kCacheLine / size));
  const Loop task{variable("task"), ceil_div(x.count, most_rows)};
  const Expr first = task.var * most_rows;

  Task b(w, x.length, min(x.count - first, most_rows), is_inverse);
  b.for_each(x.length, [&](const Expr& row, const Expr& p, const ComplexExpr& place) {
    b.assign(place, x.element(first + row, p));
  });
  b.transform();
  b.for_each(kept, [&](const Expr& row, const Expr& p, const ComplexExpr& place) {
    b.assign(element_of(result, first + row, p), place);
  });
  g.add_loops("fft", {result}, {{{"fft", {task}, {}, b.finish()}}, {}});
  return result;
}

/// The least length from `least` on that is at most 6 times a power of two.
Expr smooth_length(GraphBuilder& g, const Expr& least) {
  constexpr int64_t kMost = 6;
  Expr doublings = 0;
  for (int64_t limit = kMost; limit <= kMaxSize; limit *= 2) doublings = doublings + cast(DType::I64, least > limit);
  const auto size = [&](const std::string& name, const Expr& value) {
    const Expr simple = g.facts().simplify(value);
    return as_int(simple) ? simple : g.bind(name, simple, Sort::Size);
  };
  doublings = size("doublings", doublings);
  return size("length", (((least - 1) >> doublings) + 1) << doublings);
}

/// Bluestein's method, for any length. Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp,
/// between two products by its conjugate. Transforms of a longer length, which has small factors, do the convolution.
Value by_convolution(GraphBuilder& g, const ComplexRows& x, const Expr& kept, bool is_inverse) {
  const Expr& n = x.length;
  const Expr length = smooth_length(g, n * 2 - 1);
  const Value chirp = roots(g, n, n * 2, [&](const Expr& k) { return k * k % (n * 2); }, is_inverse, x.dtype);
  const auto filter = [&](const Expr&, const Expr& k) {
    const Expr distance = min(k, length - k);
    const ComplexExpr z = scaled(root_at(chirp, distance), 1.0 / cast(x.dtype, length));
    return or_zero(distance < n, {z.real, -z.imag});
  };
  const Value response = by_factors(g, {1, length, x.dtype, filter}, length, false);

  const auto padded = [&](const Expr& row, const Expr& k) {
    return or_zero(k < n, x.element(row, k) * root_at(chirp, k));
  };
  const Value spectrum = by_factors(g, {x.count, length, x.dtype, padded}, length, false);
  const auto filtered = [&](const Expr& row, const Expr& k) {
    return element_of(spectrum, row, k) * element_of(response, 0, k);
  };
  const Value sums = by_factors(g, {x.count, length, x.dtype, filtered}, kept, true);
  return table(g, "spectrum", sums.shape(), [&](Indices i) {
    const ComplexExpr z = element_of(sums, i[0], i[2]) * root_at(chirp, i[2]);
    return select(eq(i[1], 0), z.real, z.imag);
  });
}

/// Whether a length has no prime factor above `kLargestRadix`.
Expr has_small_factors(GraphBuilder& g, const Expr& length) {
  if (auto rest = as_int(length)) {
    for (int64_t factor = 2; factor <= kLargestRadix; ++factor) {
      while (*rest % factor == 0) *rest /= factor;
    }
    return *rest == 1;
  }
  const Value rest = g.declare("rest", DType::I64, {});
  Builder b;
  const Expr left = b.cell("left", length);
  b.range("factor", 2, kLargestRadix + 1,
          [&](const Expr& factor) { b.repeat_while(eq(left % factor, 0), [&] { b.set(left, left / factor); }); });
  b.set(rest(Exprs()), left);
  g.add_loops("factors", {rest}, {{{"factors", {}, {}, b.finish()}}, {}});
  return eq(g.element(rest, 0), 1);
}

}  // namespace

Value fft(GraphBuilder& g, const ComplexRows& x, const Expr& kept, bool is_inverse) {
  g.require(x.length > 0, "cannot transform rows of the length {}", {x.length});
  return g.branch(
      has_small_factors(g, x.length), [&](GraphBuilder& arm) { return Values{by_factors(arm, x, kept, is_inverse)}; },
      [&](GraphBuilder& arm) { return Values{by_convolution(arm, x, kept, is_inverse)}; })[0];
}

}  // namespace treadle::ops
