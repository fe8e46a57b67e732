#include "ir/interpreter.h"
#include "ir/verifier.h"
#include "testing.h"

namespace treadle {
namespace {

TEST(Text, EveryConstructParsesBack) {
  const std::string text =
      R"(kernel all(n: size, x: float32[n, 4] strides(1, n), "y:0": float16[n]) attrs("a": "b\x0a") {
  for i in range(n) parallel grain(8) {
    alloc sum: float32[]
    view row: float32[4] at address(x[i, 0])
    sum[] = -1.5e-07f
    for k in range(4) reduction vectorized {
      let t = x[i, check("bad {}", k < 4, k, k)] * (row[k] - float32(inf))
      sum[] = max(sum[], if_else(i % 2 == 0 & not(k == i), t, exp(t)))
    }
    if i - (n - 1) < -3 {
      "y:0"[i] = cast<float16>(sum[])
    } else {
      eval call<int32>("prefetch", address(row[0]))
      row[ramp<4>(0, 1)] = masked(row[ramp<4>(0, 1)], broadcast<4>(true)) when broadcast<4>(i < 1)
    }
  }
  invoke other(n, bitcast<int32>(x[0, 0]) >> int32(3))
}
)";
  EXPECT_EQ(reprinted(text), text);
}

TEST(Text, VariablesOfOneNamePrintApart) { EXPECT_EQ(str(variable("i") + 1 < variable("i")), "i + 1 < i_2"); }

TEST(Text, KernelsThatDifferOnlyInNamesShareAFingerprint) {
  const auto print = [](const char* text) { return fingerprint(parse_kernel(text)); };
  EXPECT_EQ(print("kernel a(x: int64[1]) { x[0] = 1 }"), print("kernel b(y: int64[1]) { y[0] = 1 }"));
  EXPECT_NE(print("kernel a(x: int64[1]) { x[0] = 1 }"), print("kernel a(x: int64[1]) { x[0] = 2 }"));
}

TEST(Text, ErrorsGiveTheLine) {
  EXPECT_EQ(error_of([] { parse_kernel("kernel k(x: int64[1]) {\n x[0] = j\n}"); }), "line 2: unknown variable \"j\"");
  EXPECT_THAT(error_of([] { parse_kernel("kernel k(n: size, x: int64[n, n < 2]) {}"); }),
              HasSubstr("must be one int64"));
  EXPECT_THAT(error_of([] { parse_kernel("kernel k(x: int64[1]) { x[0] = " + std::string(9999, '(')); }),
              HasSubstr("too deeply"));
}

TEST(Verifier, NamesWhatIsWrong) {
  const auto verdict = [](const std::string& body) {
    return error_of([&] { parse_kernel("kernel k(n: size, x: float32[n]) {" + body + "}"); });
  };
  EXPECT_THAT(verdict("x[0, 0] = 1f"), HasSubstr("has 1 dimensions, but is given 2 indices"));
  EXPECT_THAT(verdict("x[0] = n"), HasSubstr("must be float32, but n is int64"));
  EXPECT_THAT(verdict("x[0] = x[0] % 2f"), HasSubstr("\"%\" is not defined on float32"));
  EXPECT_THAT(verdict("for i in range(n) reduction parallel { x[0] = 1f }"), HasSubstr("depend on each other"));
  EXPECT_THAT(verdict("for i in range(n) unrolled { x[i] = 1f }"), HasSubstr("not a constant"));
}

TEST(Verifier, AStrangerOfTheSameNameIsNotInScope) {
  const Buffer x = make_buffer("x", DType::I64, {4});
  const Kernel kernel{"k", {}, {x}, for_loop({variable("i"), 4}, store(x, {variable("i")}, 0))};
  EXPECT_THAT(error_of([&] { verify(kernel); }),
              HasSubstr("variable \"i\" is not in scope: it is a different variable"));
}

TEST(Interpreter, RunsLoopsAndChecksEveryIndex) {
  const Kernel kernel = parse_kernel("kernel k(n: size, y: int64[4]) { for i in range(n) { y[i] = (i - 2) / 2 } }");
  Interpreter interpreter;
  const Tensor y = interpreter.allocate(kernel.buffers[0]);
  interpreter.bind(kernel.scalars[0], {.i = 5});
  EXPECT_THAT(error_of([&] { interpreter.run(kernel.body); }), HasSubstr("index 4 is outside"));
  EXPECT_EQ((std::vector{y.get(0).i, y.get(1).i, y.get(2).i, y.get(3).i}), (std::vector<int64_t>{-1, -1, 0, 0}));
}

}  // namespace
}  // namespace treadle
