#pragma once
// A tile of sums in registers, for attention, Winograd and sparse products.

#include "ir/builder.h"
#include "target/target.h"

namespace treadle {

struct TileShape {
  int rows = 1;
  int vectors = 1;
  int lanes = 1;

  int64_t columns() const { return int64_t{vectors} * lanes; }
};

/// The float32 tile that suits a product with this many columns.
TileShape tile_for(int64_t columns, const Target& target);

class SumTile {
 public:
  /// Gives a vector, or the place of one, from its row and its first column.
  using Vectors = std::function<Expr(int row, int column)>;

  /// The sums start from zero, or from `start`.
  SumTile(Builder& b, DType dtype, const TileShape& shape, const Vectors& start = {});

  /// Adds the outer product of a scalar for each row, and the run of elements that starts at the pointer `columns`.
  void add(const std::function<Expr(int row)>& scalar, const Expr& columns) const;
  void store(const Vectors& place) const;

 private:
  Builder& b_;
  TileShape shape_;
  Exprs sums_;
};

/// Covers `count` rows with tiles of nearly equal height. `body` gets a tile's number, its first row, and a fixed
/// height that may reach up to `most - 1` rows past its own.
void for_each_tile(Builder& b, const Expr& count, int most,
                   const std::function<void(const Expr& tile, const Expr& first, int height)>& body);

}  // namespace treadle
