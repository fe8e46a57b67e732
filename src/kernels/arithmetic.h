#pragma once

// The ways in which a contraction's tiles can multiply. All but the plain one recode both factors first.

#include "ir/builder.h"
#include "kernels/constant_matrix.h"
#include "kernels/contraction.h"

namespace treadle {

enum class Method : uint8_t {
  Plain,            ///< An FMA for each product. Constant weights keep their own dtype, if that is narrower.
  RoundedWeights,   ///< The same, with constant weights rounded to bfloat16.
  Paired,           ///< float32, with some products turned into additions: see paired_arithmetic.cpp.
  BFloat16,         ///< Dot products of two.
  Bytes,            ///< Dot products of four.
  SaturatingBytes,  ///< Dot products that can overflow, by constant weights that are made safe for them.
  SplitBytes,       ///< Two of those for each step, by the halves of any weights.
};

/// What a method's tiles do.
struct Arithmetic {
  std::string name;         ///< Goes before the kernel's.
  std::vector<Loop> depth;  ///< The steps.
  Exprs a;                  ///< What a step reads of each row,
  Exprs b;                  ///< and of each column. These have one dtype, and are packed into panels.
  /// A sum after a step. `vector` is its place in the tile.
  std::function<Expr(const Expr& sum, const Exprs& a, const Exprs& b, int64_t vector)> step;
  Stmt epilogue;

  /// Buffers that are worked out from the contraction's `b`, in order, each with the code that fills it.
  std::vector<std::pair<Buffer, Stmt>> of_columns;

  /// Buffers with an entry for each of `slots` recoded rows. `recode_row` fills the entry `slot`.
  std::vector<Buffer> of_rows;
  Expr slots = variable("slots");
  Expr slot = variable("slot");
  Stmt recode_row;

  /// Steps that some panels take besides. There are none, or three tables: each panel's first, the depth that each
  /// reads of the rows, and its row of the panel.
  std::vector<std::pair<Buffer, Tensor>> extra_steps;
};

// contraction_cost.cpp
Method choose_method(const Contraction& c, const ConstantOf& constant_of, const Target& target, Precision precision);
Tiling choose_tiling(const Contraction& c, Method method, const Target& target);

// contraction_generator.cpp
Implementation generate_contraction(const StagedKernel& group, const Contraction& c, const Arithmetic& arithmetic,
                                    const Tiling& tiling);

// arithmetic.cpp
Arithmetic arithmetic_of(const Contraction& c, Method method, const Tiling& tiling, const ConstantOf& constant_of);
/// The narrowest value that `b` is only a conversion of.
Expr narrow_source(const Expr& b);
/// `e` at a position of the whole depth; zero past its end.
Expr at_depth(const Contraction& c, const Expr& e, const Expr& position);
/// Adds a buffer of 32-bit words for the rows, with room for elements of `dtype`, and makes the steps run over `group`
/// elements each. Returns a load of the word `index` of the current row.
std::function<Expr(const Expr& index)> add_rows(Arithmetic& arithmetic, const Contraction& c, DType dtype,
                                                int64_t group);
/// The current row, as elements. Its length is a multiple of `kRowUnit` bytes.
constexpr int64_t kRowUnit = 128;
Buffer view_row(Builder& b, const Arithmetic& arithmetic, const Contraction& c, DType dtype);
/// Stores `value` along the depth in `row`, and zeros after it.
void fill_row(Builder& b, const Buffer& row, const Contraction& c, const Expr& value, const Tiling& tiling);
/// A 32-bit word of these narrower values, the first lowest.
Expr word_of(const Exprs& parts);
/// Parallel code that calls `body` for each batch and each run of columns. It gets a function that loops over the run.
using ForColumns = std::function<void(const std::function<void(const Expr& lane)>&)>;
constexpr int64_t kColumnRun = 64;
Stmt for_column_runs(const Contraction& c, const std::function<void(Builder&, const ForColumns&)>& body);
/// The number of the current batch.
Expr batch_number(const Contraction& c);

// paired_arithmetic.cpp
/// Of a tile this wide, how many vectors do their products the plain way. They come first.
constexpr int64_t plain_vectors(int64_t vectors) { return vectors / 2; }
Arithmetic paired_arithmetic(const Contraction& c, const Tiling& tiling);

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
