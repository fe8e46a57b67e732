#pragma once

// The operands that a contraction's tiles multiply. An FMA mostly reads the rows where they lie. A dot instruction
// needs them packed first, with neighbours along K in one word.

#include "ir/builder.h"
#include "kernels/cpu/gemm/tiling.h"
#include "kernels/match/constant_matrix.h"

namespace treadle {

struct Arithmetic {
  std::string name;         ///< Goes before the kernel's.
  std::vector<Loop> steps;  ///< Each iteration is one use of the instruction.
  Expr a;                   ///< What a step reads of each row,
  Expr b;                   ///< and of each column. These are packed into panels.
  /// May be empty: converts what a panel stores to the instruction's operand.
  std::function<Expr(const Expr& stored)> widen;
  Stmt epilogue;

  /// May be null: something of each column that the epilogue needs, and the code that fills it.
  Buffer of_columns;
  Stmt fill_columns;

  /// Buffers with an entry for each of `slots` packed rows. `pack_row` fills the entry `slot`.
  std::vector<Buffer> of_rows;
  Expr slots = variable("slots");
  Expr slot = variable("slot");
  Stmt pack_row;

  /// Steps that some vectors of columns take besides. There are none, or three tables: each vector's first, the step
  /// that each reads of the rows, and its weights.
  std::vector<std::pair<Buffer, Tensor>> extra_steps;
};

// arithmetic.cpp
Arithmetic arithmetic_of(const Contraction& c, const Method& method, const TileShape& tile,
                         const ConstantOf& constant_of);
/// The narrowest value that `b` is only a conversion of, less a constant.
Expr narrow_source(const Expr& b);
/// An arithmetic with one loop of steps, and a buffer for the packed rows.
Arithmetic packed_arithmetic(std::string name, const Contraction& c, const MatrixInstruction& instruction);
/// The values of `e` that one step of a dot instruction multiplies. Past the end of K they are zero.
Exprs parts_of_step(const Arithmetic& arithmetic, const Contraction& c, const Expr& e);
/// Stores `value` along K in the current packed row, and zeros after it to the end of a cache line. Returns that row.
Buffer pack_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, const Expr& value, int word_lanes);
/// The number of the current batch.
Expr batch_number(const Contraction& c);

// integer_arithmetic.cpp
/// A factor of the form `int32(codes) - zero`, where the codes are narrower, and `zero` is the same all along K.
struct IntegerFactor {
  Expr codes;
  Expr zero;
};
std::optional<IntegerFactor> as_integer_factor(const Expr& factor, const Contraction& c);
/// The codes of a `b` of that form.
std::optional<ConstantMatrix> constant_codes(const Contraction& c, const ConstantOf& constant_of);
Arithmetic integer_arithmetic(const Contraction& c, const MatrixInstruction& instruction, const TileShape& tile,
                              const ConstantOf& constant_of);

}  // namespace treadle
