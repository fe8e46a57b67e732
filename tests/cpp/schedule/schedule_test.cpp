#include "schedule/schedule.h"

#include "testing.h"

namespace treadle {
namespace {

/// y[i] = 2 * sum over k of x[i, k], by way of a temporary.
struct RowSums {
  Expr n = variable("n", DType::I64, Sort::Size);
  Expr i = variable("i");
  Expr k = variable("k");
  Expr j = variable("j");
  Buffer x = make_buffer("x", DType::I64, {n, 10});
  Buffer sum = make_buffer("sum", DType::I64, {n});
  Buffer y = make_buffer("y", DType::I64, {n});

  Schedule schedule(const Expr& read_at) const {
    const Stage first{"sum",
                      {{i, n}, {k, 10, LoopMark::Reduction}},
                      store(sum, {i}, 0),
                      store(sum, {i}, load(sum, {i}) + load(x, {i, k}))};
    return Schedule({"rows", {x, y}, {sum}, {first, {"y", {{j, n}}, {}, store(y, {j}, load(sum, {read_at}) * 2)}}});
  }
};

TEST(Schedule, SharedLoopsShrinkTheTemporary) {
  const RowSums r;
  Schedule s = r.schedule(r.j);
  s.share_loops(1, r.i);
  const auto [outer, inner] = s.split(r.i, 4);
  s.reorder({r.k, inner});
  s.vectorize(inner);
  EXPECT_EQ(reprinted(str(s.build())), reprinted(R"(kernel rows(n: size, x: int64[n, 10], y: int64[n]) {
    for i.outer in range((n + 3) / 4) {
      alloc sum: int64[4]
      for i.inner.init in range(min(n - i.outer * 4, 4)) vectorized { sum[i.inner.init] = 0 }
      for k in range(10) reduction {
        for i.inner in range(min(n - i.outer * 4, 4)) vectorized { sum[i.inner] = sum[i.inner] + x[i.outer * 4 + i.inner, k] }
      }
      for i.inner in range(min(n - i.outer * 4, 4)) vectorized { y[i.outer * 4 + i.inner] = sum[i.inner] * 2 }
    } })"));
}

TEST(Schedule, IllegalStepsSayWhy) {
  const RowSums r;
  Schedule s = r.schedule(r.n - 1 - r.j);
  EXPECT_THAT(error_of([&] { s.parallel(r.k); }), HasSubstr("loop \"k\" is a reduction"));
  EXPECT_THAT(error_of([&] { s.fuse(r.i, r.k); }), HasSubstr("only one of the loops is a reduction"));
  EXPECT_THAT(error_of([&] { s.unroll(r.i); }), HasSubstr("not a constant"));
  EXPECT_THAT(error_of([&] { s.reorder({r.i, r.j}); }), HasSubstr("different stages"));
  EXPECT_THAT(error_of([&] { s.share_loops(1, r.i); }), HasSubstr("that other iterations write"));
  EXPECT_THAT(error_of([&] { s.split(variable("h"), 2); }), HasSubstr("has no loop \"h\"; its loops are i, k, j"));
}

}  // namespace
}  // namespace treadle
