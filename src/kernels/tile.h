#pragma once
// The innermost loops of every product: a tile of sums in registers.

#include "ir/builder.h"
#include "support/target.h"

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

/// Covers `count` rows with tiles of nearly equal height. `body` gets a tile's number, its first row, the rows that are
/// its own, and a fixed height that may reach up to `most - 1` rows further.
void for_each_tile(Builder& b, const Expr& count, int most,
                   const std::function<void(const Expr& tile, const Expr& first, const Expr& own, int height)>& body);

/// Fetches the cache line at a pointer toward L2.
void prefetch(Builder& b, const Expr& pointer);

/// As few blocks of at most `largest` items as there can be, in a number that the threads can share if there are
/// enough.
Expr count_blocks(const Expr& items, const Expr& largest, const Expr& threads);

}  // namespace treadle
