#include "ir/dot.h"

#include <algorithm>

namespace treadle {
namespace {

/// Part number `i` of a word of `dtype`s, as an int32 or a float32.
Expr unpack(const Expr& word, DType dtype, int i) {
  const int bits = 8 * size_of(dtype);
  const Expr at_top = bitcast(DType::I32, word) << (32 - (bits * (i + 1)));
  if (dtype == DType::BF16) return bitcast(DType::F32, at_top & -65536);
  return is_signed(dtype) ? at_top >> (32 - bits) : (at_top >> (32 - bits)) & ((1 << bits) - 1);
}

}  // namespace

Expr dot(const MatrixInstruction& instruction, const Expr& sum, const Expr& a, const Expr& b) {
  const int lanes = std::max({sum->lanes, a->lanes, b->lanes});
  return make_expr({.op = Op::Dot,
                    .dtype = sum->dtype,
                    .lanes = lanes,
                    .args = {broadcast(sum, lanes), broadcast(a, lanes), broadcast(b, lanes)},
                    .text = std::string(instruction.name)});
}

const MatrixInstruction& instruction_of(const Expr& e) { return *find_instruction(e->text); }

Expr spelled_out(const Expr& e) {
  const MatrixInstruction& instruction = instruction_of(e);
  const auto a = [&](int i) { return unpack(e[1], instruction.a, i); };
  const auto b = [&](int i) { return unpack(e[2], instruction.b, i); };
  const auto pair = [&](int i) { return clamp(a(i) * b(i) + a(i + 1) * b(i + 1), -32768, 32767); };
  if (instruction.sums_halves) return ((e[0] + pair(0)) & 0xffff) | (((e[0] >> 16) + pair(2)) << 16);
  Expr sum = e[0];
  // From the last part, which is the order in which the hardware rounds a sum of floats.
  for (int i = instruction.k - 1; i >= 0; i -= instruction.saturates ? 2 : 1) {
    sum = instruction.saturates ? sum + pair(i - 1) : fma(a(i), b(i), sum);
  }
  return sum;
}

Expr pack_word(const Exprs& parts) {
  const int bits = 8 * size_of(parts[0]->dtype);
  Expr word = number(DType::I32, 0);
  for (int i = 0; i < std::ssize(parts); ++i)
    word = word | (cast(DType::I32, bitcast(bits == 8 ? DType::U8 : DType::U16, parts[i])) << (i * bits));
  return word;
}

}  // namespace treadle
