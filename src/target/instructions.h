#pragma once

// The instructions that tiles of sums are multiplied with. A new one is a row in instructions.cpp, and an emitter in
// codegen/llvm/dots.cpp. The IR's text, the interpreter, the packing of operands and the cost model follow from the
// row.

#include <array>
#include <span>
#include <string_view>

#include "support/dtype.h"

namespace treadle {

/// In each lane of a vector, it means
///
///   for i in range(k): sum += a[i] * b[i]
///
/// If `k` is over 1, `a` and `b` each are `k` neighbours along K in one 32-bit word, with the first in the lowest bits.
struct MatrixInstruction {
  std::string_view name;                     ///< As the loop IR spells it.
  std::string_view architecture;             ///< The start of a target's triple. Empty for all.
  std::array<std::string_view, 2> features;  ///< Either one provides it, by LLVM's name. With none, every CPU has it.
  DType sum = DType::F32;
  DType a = DType::F32;
  DType b = DType::F32;
  int k = 1;
  int multiplies = 1;       ///< The operations on a multiplication unit that one vector takes.
  int spare_registers = 0;  ///< Those that it needs beside its operands.
  bool saturates = false;   ///< Whether the sum of each two products is clamped to int16.
  /// Whether each 16-bit half of `sum` is a sum of its own, of two of the products, which wraps.
  bool sums_halves = false;
  bool takes_columns_first = false;  ///< No part of the table: whether a tile gives its columns as `a`.

  bool is_dot() const { return k > 1; }
};

/// The multiply-add that every target has for every dtype.
constexpr MatrixInstruction multiply_add(DType dtype) { return {.name = "fma", .sum = dtype, .a = dtype, .b = dtype}; }

/// All others. Among those of equal cost, the earlier is preferred.
std::span<const MatrixInstruction> dot_instructions();
/// Null if no dot instruction has this name.
const MatrixInstruction* find_instruction(std::string_view name);

}  // namespace treadle
