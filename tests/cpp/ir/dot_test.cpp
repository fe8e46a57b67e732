#include "ir/dot.h"

#include "testing.h"

namespace treadle {
namespace {

/// The instruction's result when every part of `a` is `first`, and every part of `b` is `second`.
int64_t result_of(const MatrixInstruction& instruction, double first, double second) {
  const auto word = [&](DType dtype, double part) { return pack_word(Exprs(instruction.k, number(dtype, part))); };
  const Expr sum = number(instruction.sum, 1);
  return *as_int(spelled_out(dot(instruction, sum, word(instruction.a, first), word(instruction.b, second))));
}

TEST(Dot, EachRowOfTheTableMeansItsLoop) {
  for (const MatrixInstruction& instruction : dot_instructions()) {
    if (is_float(instruction.sum) || instruction.sums_halves) continue;
    EXPECT_EQ(result_of(instruction, 100, -3), 1 - (300 * instruction.k)) << instruction.name;
  }
}

TEST(Dot, TheHalvesOfASumDoNotCarry) {
  const auto halves = [](int16_t low, int16_t high) {
    return *as_int(pack_word({number(DType::I16, low), number(DType::I16, high)}));
  };
  EXPECT_EQ(result_of(*find_instruction("dot_bytes_in_halves"), 100, -3), halves(1 - 600, -600));
}

TEST(Dot, OnlyASaturatingInstructionClamps) {
  EXPECT_EQ(result_of(*find_instruction("dot_bytes"), 255, 127), 1 + (4 * 255 * 127));
  EXPECT_EQ(result_of(*find_instruction("dot_bytes_saturating"), 255, 127), 1 + (2 * 32767));
}

}  // namespace
}  // namespace treadle
