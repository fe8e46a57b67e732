#pragma once

// The ways in which a contraction's tiles can multiply. All but the plain one recode both factors first.

#include "ir/builder.h"
#include "ir/dot.h"
#include "kernels/match/constant_matrix.h"
#include "kernels/match/contraction.h"
#include "schedule/choices.h"

namespace treadle {

enum class Method : uint8_t {
  Plain,            ///< An FMA for each product. Constant weights keep their own dtype, if that is narrower.
  RoundedWeights,   ///< The same, with constant weights rounded to bfloat16.
  BFloat16,         ///< Dot products of two.
  Bytes,            ///< Dot products of four.
  SignedBytes,      ///< The same, where both factors are signed.
  SaturatingBytes,  ///< Dot products that can overflow, by constant weights that are made safe for them.
  SplitBytes,       ///< Two of those for each step, by the halves of any weights.
};

/// What a method's tiles do.
struct Arithmetic {
  std::string name;         ///< Goes before the kernel's.
  std::vector<Loop> depth;  ///< The steps.
  Expr a;                   ///< What a step reads of each row,
  Exprs b;                  ///< and of each column. These have one dtype, and are packed into panels.
  /// A sum after a step.
  std::function<Expr(const Expr& sum, const Expr& a, const Exprs& b)> step;
  Stmt epilogue;

  /// May be null: something of each column that the epilogue needs, and the code that fills it.
  Buffer of_columns;
  Stmt fill_columns;

  /// Buffers with an entry for each of `slots` recoded rows. `recode_row` fills the entry `slot`.
  std::vector<Buffer> of_rows;
  Expr slots = variable("slots");
  Expr slot = variable("slot");
  Stmt recode_row;

  /// Steps that some vectors of columns take besides. There are none, or three tables: each vector's first, the step
  /// that each reads of the rows, and its weights.
  std::vector<std::pair<Buffer, Tensor>> extra_steps;
};

// contraction_cost.cpp
Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target, Precision precision);
Tiling choose_tiling(const Contraction& c, Method method, const Target& target, Choices& choices);

// arithmetic.cpp
Arithmetic arithmetic_of(const Contraction& c, Method method, const Tiling& tiling, const ConstantOf& constant_of);
/// The narrowest value that `b` is only a conversion of, less a constant.
Expr narrow_source(const Expr& b);
/// `e` at a position of the whole depth; zero past its end.
Expr at_depth(const Contraction& c, const Expr& e, const Expr& position);
/// Adds a buffer for rows of `dtype`, of which each step reads 32 bits.
void add_rows(Arithmetic& arithmetic, const Contraction& c, DType dtype);
/// The current row, as elements, padded to whole cache lines.
Buffer view_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, DType dtype);
/// Stores `value` along the depth in `row`, and zeros after it.
void fill_row(Builder& b, const Buffer& row, const Contraction& c, const Expr& value, const Tiling& tiling);
/// The number of the current batch.
Expr batch_number(const Contraction& c);

// byte_arithmetic.cpp
/// A factor of the form `int32(bytes) - zero`, where `zero` is the same all along the depth.
struct ByteFactor {
  Expr bytes;
  Expr zero;
};
std::optional<ByteFactor> as_byte_factor(const Expr& factor, const Contraction& c);
/// The bytes of a `b` of that form.
std::optional<ConstantMatrix> constant_bytes(const Contraction& c, const ConstantOf& constant_of);
Arithmetic byte_arithmetic(const Contraction& c, Method method, const Tiling& tiling, const ConstantOf& constant_of);

}  // namespace treadle
