#pragma once

// The tile engine: sums that stay in registers while a matrix instruction adds to them. Matrix products,
// convolutions, Winograd, attention and sparse blocks all multiply through it.

#include <optional>

#include "ir/builder.h"
#include "ir/stage.h"
#include "target/target.h"

namespace treadle {

constexpr MatrixInstruction kFma = multiply_add(DType::F32);

struct TileShape {
  int rows = 1;
  int vectors = 1;
  int lanes = 1;

  int64_t columns() const { return int64_t{vectors} * lanes; }
};

/// A shape that fits the registers, and the cycles that it takes for one step along K of a whole product.
struct TileCost {
  TileShape shape;
  double cycles = 0;
};

/// All shapes for a product of this size. A size that is not known is taken to fill every tile.
std::vector<TileCost> tile_costs(const MatrixInstruction& instruction, std::optional<int64_t> rows,
                                 std::optional<int64_t> columns, const Target& target);
/// The fastest shape for rows that `for_each_tile` covers.
TileShape tile_for(const MatrixInstruction& instruction, std::optional<int64_t> columns, const Target& target);

class RegisterTile {
 public:
  /// Gives a vector, or the place of one, from its row and its first column.
  using Vectors = std::function<Expr(int row, int column)>;
  /// Gives a row's operand of the instruction, which is a scalar.
  using Rows = std::function<Expr(int row)>;

  /// The sums start from zero, or from `start`.
  RegisterTile(Builder& b, const MatrixInstruction& instruction, const TileShape& shape, const Vectors& start = {});

  void set(const Vectors& values) const;
  /// One step along K: adds the outer product of `rows` and the operands that start at the pointer `columns`.
  void add(const Rows& rows, const Expr& columns) const;
  /// The same, with a function that gives the vector of operands from its first column.
  void add_computed(const Rows& rows, const std::function<Expr(int column)>& columns) const;
  /// The same for the one vector that starts at `column`.
  void add_to_vector(int column, const Rows& rows, const Expr& operands) const;

  void store(const Vectors& place) const;
  /// Stores integer sums as floats, times their rows' scales and those of their columns, which start at a pointer.
  void store_scaled(const Vectors& place, const Rows& row_scale, const Expr& column_scales) const;
  /// A vector of integer sums, as float32.
  Expr as_floats(int row, int column) const;
  /// Calls `body` for each sum. Rows and vectors are unrolled, and `column` runs in a vectorized loop.
  void for_each_sum(const std::function<void(int row, const Expr& column, const Expr& sum)>& body) const;

 private:
  Expr vector_at(int row, int column) const;
  void accumulate(int row, int column, const Expr& a, const Expr& b) const;

  Builder& b_;
  MatrixInstruction instruction_;
  TileShape shape_;
  Buffer sums_;
};

/// The loops along K around `step`. The innermost is unrolled as far as repays its code.
Stmt steps_along_k(std::vector<Loop> loops, const TileShape& tile, const Stmt& step);

/// Covers `count` rows with tiles of nearly equal height. `body` gets a tile's number, its first row, and a fixed
/// height that may reach up to `most - 1` rows past its own.
void for_each_tile(Builder& b, const Expr& count, int most,
                   const std::function<void(const Expr& tile, const Expr& first, int height)>& body);

}  // namespace treadle
