#include <cmath>

#include "support/tensor.h"
#include "support/text.h"
#include "testing.h"

namespace treadle {
namespace {

TEST(DType, Every16BitFloatSurvivesARoundTrip) {
  for (DType dtype : {DType::F16, DType::BF16}) {
    for (uint32_t bits = 0; bits < 0x10000; ++bits) {
      const Scalar value = read_scalar(dtype, &bits, 0);
      uint32_t again = 0;
      write_scalar(dtype, &again, 0, value);
      ASSERT_TRUE(std::isnan(value.f) ? std::isnan(read_scalar(dtype, &again, 0).f) : again == bits) << bits;
    }
  }
}

TEST(DType, Float16RoundsToNearestEven) {
  EXPECT_EQ(normalize(DType::F16, {.f = 2049}).f, 2048);
  EXPECT_EQ(normalize(DType::F16, {.f = 2051}).f, 2052);
  EXPECT_EQ(normalize(DType::F16, {.f = 65519}).f, 65504);
  EXPECT_TRUE(std::isinf(normalize(DType::F16, {.f = 65520}).f));
  EXPECT_EQ(normalize(DType::F16, {.f = 0x1p-25}).f, 0);
}

TEST(Text, MessagesKeepBracesThatAreNotPlaceholders) {
  const int64_t values[] = {7};
  EXPECT_EQ(fill_message(escape_braces("a{}b{{") + " is {}", values), "a{}b{{ is 7");
}

TEST(Tensor, ShapesThatCannotExistAreErrors) {
  EXPECT_THAT(error_of([] { Tensor::allocate(DType::F32, {1LL << 40, 0, 1LL << 40}); }), HasSubstr("too large"));
  EXPECT_THAT(error_of([] { Tensor::allocate(DType::F32, {-1}); }), HasSubstr("negative"));
}

}  // namespace
}  // namespace treadle
