#pragma once

// The operands that a contraction's tiles multiply. An FMA mostly reads the rows where they lie. A dot instruction
// needs them packed first, with neighbours along K in one word.

#include "ir/builder.h"
#include "kernels/cpu/gemm/tiling.h"

namespace treadle {

/// How the integer sum over one group along K becomes its share of a sum of floats:
///
///   ((start + the products of the codes) * column_scale + row_sum * column_offset) * row_scale
struct Scaling {
  Expr start;
  Expr row_scale;
  Expr column_scale;
  Expr row_sum;  ///< This and the next may both be null.
  Expr column_offset;

  /// A constant `b` as a float, over the loops along K. It may read what its panel stores for `step_of_weight`.
  Expr weight;
  Expr step_of_weight;
  bool is_sign_only = false;  ///< Then `weight` is good only for a row that is not finite.
};

/// What can be had again, exactly, from the panels of a constant `b`.
struct Recovery {
  Expr original;  ///< A part of `b`.
  Expr step;      ///< Whose stored element holds it.
  Expr value;     ///< In terms of `stored`, if that is not null. Else it is the stored element.
};

struct Arithmetic {
  std::string name;  ///< Goes before the kernel's.
  /// Each iteration reads one stored element of each column. With groups along K, there are two loops.
  std::vector<Loop> steps;
  bool has_groups = false;
  /// A step uses the instruction this many times, if a stored element holds that many operands.
  int uses = 1;
  Expr use = variable("use");
  Expr a;        ///< What a use reads of each row.
  Expr b;        ///< What a panel stores of each column, for a step.
  Expr stored;   ///< A variable that stands for that.
  Expr operand;  ///< What a use makes of `stored`. Null if it is the instruction's operand already.
  /// May be null: declares and fills what `b` reads, for one group of the panel that starts at `first_column`.
  Stmt open_group;
  Expr first_column = variable("first_column");
  std::optional<Scaling> scaling;
  std::optional<Recovery> recovery;
  Stmt epilogue;

  /// Tables with something of each column, and the code that fills each.
  std::vector<std::pair<Buffer, Stmt>> of_columns;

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
/// Adds the buffer for packed rows of this many bytes.
void add_packed_rows(Arithmetic& arithmetic, const Expr& bytes);
/// The values of `e` that one step of a dot instruction multiplies. Past the end of K they are zero.
Exprs parts_of_step(const Arithmetic& arithmetic, const Contraction& c, const Expr& e);
/// Stores `value` along K in the current packed row, and zeros after it to the end of a cache line. Returns that row.
Buffer pack_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, const Expr& value, int word_lanes);
/// Stores `value` along K in `row`, and zeros after it. The length of `row` is a whole number of cache lines.
void copy_row(Builder& b, const Buffer& row, const Contraction& c, const Expr& value, int word_lanes);
/// The number of the current batch.
Expr batch_number(const Contraction& c);

// grouped_arithmetic.cpp
/// For a method that has groups along K.
Arithmetic grouped_arithmetic(const Contraction& c, const Method& method, const TileShape& tile);

// integer_arithmetic.cpp
/// A factor of the form `int32(codes) - zero`, where the codes are narrower, and `zero` is the same all along K.
struct IntegerFactor {
  Expr codes;
  Expr zero;
};
std::optional<IntegerFactor> as_integer_factor(const Expr& factor, const Contraction& c);
/// Whether such a `b` is a constant, and few of its weights would need extra steps with an instruction that saturates.
bool seldom_saturates(const Contraction& c, const ConstantOf& constant_of, int lanes);
Arithmetic integer_arithmetic(const Contraction& c, const MatrixInstruction& instruction, const TileShape& tile,
                              const ConstantOf& constant_of);

}  // namespace treadle
