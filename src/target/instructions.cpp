#include "target/instructions.h"

#include <algorithm>

namespace treadle {
namespace {

using enum DType;

// clang-format off
constexpr MatrixInstruction kDots[] = {
  // name                  architecture  features                   sum  a     b     k, and so on
  {"dot_bytes",            "x86_64",     {"avx512vnni", "avxvnni"}, I32, U8,   I8,   4},
  {"dot_signed_bytes",     "aarch64",    {"dotprod"},               I32, I8,   I8,   4},
  {"dot_bytes_in_halves",  "x86_64",     {},                        I32, U8,   I8,   4, 1, 1, true, true},
  {"dot_bytes_saturating", "x86_64",     {},                        I32, U8,   I8,   4, 2, 2, true},
  {"dot_int16_fused",      "x86_64",     {"avx512vnni", "avxvnni"}, I32, I16,  I16,  2},
  {"dot_int16",            "x86_64",     {},                        I32, I16,  I16,  2, 1, 1},
  // It may take subnormal numbers as zero.
  {"dot_bfloat16",         "x86_64",     {"avx512bf16"},            F32, BF16, BF16, 2},
};
// clang-format on

}  // namespace

std::span<const MatrixInstruction> dot_instructions() { return kDots; }

const MatrixInstruction* find_instruction(std::string_view name) {
  const auto* found = std::ranges::find(kDots, name, &MatrixInstruction::name);
  return found == std::end(kDots) ? nullptr : found;
}

}  // namespace treadle
