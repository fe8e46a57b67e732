#include "lower/lower.h"

#include "testing.h"

namespace treadle {
namespace {

TEST(Flatten, FollowsTheStrides) {
  EXPECT_EQ(str(flatten_buffers(parse_kernel("kernel k(n: size, x: int64[n, 4] strides(1, n)) { x[2, 3] = 0 }"))),
            reprinted("kernel k(n: size, x: int64[n * 4]) { x[2 + 3 * n] = 0 }"));
}

TEST(Unroll, CopiesTheBody) {
  EXPECT_EQ(str(unroll_loops(parse_kernel("kernel k(x: int64[2]) { for i in range(2) unrolled { x[i] = i } }"))),
            reprinted("kernel k(x: int64[2]) { x[0] = 0  x[1] = 1 }"));
}

TEST(Vectorize, MasksTheTail) {
  EXPECT_EQ(
      str(vectorize_loops(parse_kernel("kernel k(x: float32[6]) { for i in range(6) vectorized { x[i] = 1f } }"), 4)),
      reprinted(R"(kernel k(x: float32[6]) {
              x[ramp<4>(0, 1)] = broadcast<4>(1f)
              x[ramp<4>(4, 1)] = broadcast<4>(1f) when ramp<4>(int32(0), int32(1)) < broadcast<4>(int32(2)) })"));
}

TEST(Vectorize, KeepsPartialResultsOfAReduction) {
  const Kernel kernel = parse_kernel(
      "kernel k(x: float32[4], y: float32[1]) { for i in range(4) reduction vectorized { y[0] = y[0] + x[i] } }");
  EXPECT_EQ(str(vectorize_loops(kernel, 4)), reprinted(R"(kernel k(x: float32[4], y: float32[1]) {
    alloc partials: float32[4]
    partials[ramp<4>(0, 1)] = broadcast<4>(0f)
    partials[ramp<4>(0, 1)] = partials[ramp<4>(0, 1)] + x[ramp<4>(0, 1)]
    y[0] = y[0] + reduce_add(partials[ramp<4>(0, 1)]) })"));
}

TEST(Vectorize, LeavesALoopWithACheckOnEachLane) {
  const std::string body = R"({ x[i] = check("bad", x[i] < 9, 0) } })";
  EXPECT_EQ(str(vectorize_loops(parse_kernel("kernel k(x: int64[8]) { for i in range(8) vectorized " + body), 4)),
            reprinted("kernel k(x: int64[8]) { for i in range(8) " + body));
}

TEST(HalfFloats, ComputeInFloat32AndRoundEachStep) {
  EXPECT_EQ(str(widen_half_floats(parse_kernel("kernel k(x: float16[1]) { x[0] = x[0] + float16(1) }"))),
            reprinted("kernel k(x: float16[1]) { x[0] = cast<float16>(cast<float32>(x[0]) + 1f) }"));
}

}  // namespace
}  // namespace treadle
