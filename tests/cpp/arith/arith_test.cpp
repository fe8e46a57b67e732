#include <cmath>
#include <random>

#include "arith/facts.h"
#include "ir/interpreter.h"
#include "ir/visit.h"
#include "testing.h"

namespace treadle {
namespace {

/// n and m are sizes, i < n, j < m and k < 8 are loop variables, and d is data.
struct Scope {
  Expr n = variable("n", DType::I64, Sort::Size);
  Expr m = variable("m", DType::I64, Sort::Size);
  Expr i = variable("i");
  Expr j = variable("j");
  Expr k = variable("k");
  Expr d = variable("d", DType::I64, Sort::Data);
  Expr x = variable("x", DType::F32, Sort::Data);
  std::vector<Loop> loops = {{i, n}, {j, m}, {k, 8}};

  Expr parse(std::string_view text) const { return parse_expr(text, {n, m, i, j, k, d, x}); }
};

std::string simplified(std::string_view text, std::string_view assumption = "true") {
  const Scope scope;
  Facts facts = Facts().inside(scope.loops);
  facts.assume(scope.parse(assumption));
  return str(facts.simplify(scope.parse(text)));
}

TEST(Simplify, IndicesComeApartAndGoBackTogether) {
  EXPECT_EQ(simplified("(i * m + j) / m"), "i");
  EXPECT_EQ(simplified("(i * m + j) % m"), "j");
  EXPECT_EQ(simplified("(i * 8 + k) / 32"), "i / 4");
  EXPECT_EQ(simplified("i / m / 6 * m * 6 + i / m % 6 * m + i % m"), "i");
  EXPECT_EQ(simplified("i / (m * 6) * m * 6 + i % (m * 6) / 6 * 6 + i % 6", "0 < m"), "i");
  EXPECT_EQ(simplified("i * m + j < n * m"), "true");
}

TEST(Simplify, UsesWhatWasAssumed) {
  EXPECT_EQ(simplified("min(m, 512) == m"), "m < 513");
  EXPECT_EQ(simplified("min(m, 512)", "min(m, 512) == m"), "m");
  EXPECT_EQ(simplified("m * 2 - n", "m == n"), "n");
  EXPECT_EQ(simplified("m / 4 * 4", "m % 4 == 0"), "m");
}

TEST(Simplify, LeavesAloneWhatCanWrapOrRound) {
  for (const char* text :
       {"d * 4 / 4", "d < d + 1", "x + 0f", "x * 0f", "x - x", "x == x", "cast<float32>(cast<float16>(x))"}) {
    EXPECT_EQ(simplified(text), text);
  }
}

TEST(Simplify, ProvesNothingFromCoefficientsThatOverflow) {
  // The length of a slice whose bound is far out, in bytes and in chunks. Comparing them multiplies 2^47 by 2^18.
  const std::string length = "(n - max(n - 140737488355328, -1))";
  EXPECT_NE(simplified(length + " * 32 <= (" + length + " + 8191) / 8192 * 8 + 8"), "true");
  EXPECT_EQ(simplified("n * m / 4294967296 / 4294967297"), "n * m / 4294967296 / 4294967297");
}

TEST(Simplify, StatementsLoseDeadLoopsBranchesAndNames) {
  const Kernel kernel = parse_kernel(R"(kernel k(n: size, y: int64[n]) {
    for one in range(1) { for i in range(n) {
      let unused = i * i
      let alias = i + one
      if alias < n { y[alias] = min(i, n) } else { y[0] = 0 }
    } } })");
  EXPECT_EQ(str(simplify(kernel.body)), "for i in range(n) {\n  y[i] = i\n}\n");
}

class RandomExprs {
 public:
  RandomExprs(const Scope& scope, uint32_t seed) : s_(scope), random_(seed) {}

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }

  template <class T>
  T pick(std::initializer_list<T> items) {
    return items.begin()[below(std::ssize(items))];
  }

  Expr integer(int depth) {
    if (depth == 0 || below(8) == 0) {
      if (below(30) == 0)
        return pick<Expr>(
            {s_.d, s_.d, std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min(), int64_t{1} << 62});
      // What the far bounds of slices leave in shapes.
      if (below(10) == 0)
        return pick<Expr>({s_.n - max(s_.n - far(), -1), min(s_.m, far()), max(s_.m - far(), 0), s_.i + far() - s_.n});
      return pick<Expr>({s_.n, s_.m, s_.i, s_.j, s_.k, s_.i * s_.m + s_.j, s_.i * 8 + s_.k, constant(), constant()});
    }
    const Expr a = integer(depth - 1);
    if (below(3) == 0)
      return apply(pick({Op::Mul, Op::Div, Op::Mod}),
                   {a, pick<Expr>({constant(), constant(), s_.m, s_.m * 2, s_.n + 1})});
    if (below(20) == 0) return apply(pick({Op::Neg, Op::Abs}), {a});
    if (below(30) == 0) return cast(DType::I64, cast(pick({DType::I8, DType::U8, DType::Bool, DType::F32}), a));
    const Expr b = below(6) == 0 ? a : integer(depth - 1);
    if (below(10) == 0) return select(condition(depth - 1), a, b);
    return apply(pick({Op::Add, Op::Add, Op::Sub, Op::Sub, Op::Mul, Op::Div, Op::Mod, Op::Min, Op::Max, Op::TruncDiv,
                       Op::TruncMod}),
                 {a, b});
  }

  Expr condition(int depth) {
    if (depth > 0 && below(5) == 0) {
      const Expr a = condition(depth - 1);
      return below(3) == 0 ? ~a : apply(pick({Op::And, Op::Or}), {a, condition(depth - 1)});
    }
    return apply(pick({Op::Eq, Op::Ne, Op::Lt, Op::Le}), {integer(depth), integer(static_cast<int>(below(depth + 1)))});
  }

  Expr real(int depth) {
    if (depth == 0) return below(2) ? s_.x : number(DType::F32, pick({0.0, -0.0, 1.0, 0.1, 3.0}));
    const Expr a = real(depth - 1);
    if (below(4) == 0) return cast(DType::F32, cast(pick({DType::F16, DType::F64, DType::I32}), a));
    return apply(pick({Op::Add, Op::Sub, Op::Mul, Op::Div, Op::Min, Op::Max}), {a, real(depth - 1)});
  }

 private:
  Expr constant() { return pick({0, 1, 1, 2, 2, 3, 4, 4, 6, 8, 16, 20, -1, -2, -5, 64, 8192, 1 << 20}); }
  Expr far() { return pick<int64_t>({kMaxSize, kMaxSize - 1, kMaxSize / 2, int64_t{1} << 31}); }

  const Scope& s_;
  std::mt19937 random_;
};

TEST(Simplify, AgreesWithPlainEvaluationOnRandomExpressions) {
  const Scope s;
  const char* wanted = std::getenv("TREADLE_RANDOM_EXPRESSIONS");
  int compared = 0;
  for (uint32_t seed = 0; seed < (wanted ? std::stoul(wanted) : 30000); ++seed) {
    RandomExprs random(s, seed);
    const Expr assumption = seed % 2 ? random.condition(1) : true;
    const Expr e = seed % 16 == 0 ? random.real(3) : seed % 3 == 0 ? random.condition(3) : random.integer(4);
    Facts facts = Facts().inside(s.loops);
    facts.assume(assumption);
    const Expr simple = facts.simplify(e);
    const Interval range = facts.range(e);
    for (int trial = 0; trial < 20; ++trial) {
      Interpreter values;
      const int64_t n = 1 + random.below(trial < 10 ? 4 : 40);
      const int64_t m = 1 + random.below(trial < 10 ? 4 : 40);
      const int64_t d = random.pick<int64_t>({0, -1, 5, -7, Interval::kTop, Interval::kBottom, (int64_t{1} << 62) + 1});
      const std::pair<Expr, int64_t> integers[] = {
          {s.n, n}, {s.m, m}, {s.i, random.below(n)}, {s.j, random.below(m)}, {s.k, random.below(8)}, {s.d, d}};
      for (const auto& [var, value] : integers) values.bind(var, {.i = value});
      values.bind(s.x, normalize(DType::F32, {.f = random.pick({0.0, -0.0, 0.3, -7.0, 1e30, HUGE_VAL, std::nan("")})}));
      // The simplifier may assume that what is computed from sizes alone is itself no larger than a size can be.
      bool is_too_large = false;
      const auto magnitude = [&](const Expr& part) { return std::abs(static_cast<double>(values.evaluate(part).i)); };
      for (const Expr& whole : {e, assumption}) {
        visit(whole, [&](const Expr& part) {
          if (part->may_wrap) return;
          is_too_large |= (part->op == Op::Mul ? magnitude(part[0]) * magnitude(part[1]) : magnitude(part)) >
                          static_cast<double>(kMaxSize);
        });
      }
      if (is_too_large || !values.evaluate(assumption).i) continue;
      const Scalar expected = values.evaluate(e);
      const Scalar actual = values.evaluate(simple);
      const bool floats_agree = std::isnan(expected.f)
                                    ? std::isnan(actual.f)
                                    : actual.f == expected.f && std::signbit(actual.f) == std::signbit(expected.f);
      ASSERT_TRUE(actual.i == expected.i && floats_agree && range.low <= expected.i && expected.i <= range.high)
          << "seed " << seed << ": given " << str(assumption) << ", " << str(e) << " is " << expected.i
          << " but became " << str(simple) << ", in [" << range.low << ", " << range.high << "]";
      ++compared;
    }
  }
  EXPECT_GT(compared, 100000);
}

}  // namespace
}  // namespace treadle
