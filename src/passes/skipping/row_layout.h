#pragma once

// Where the rows of a batch lie in a tensor. A token is a row of a sequence, and the sequence is its group. Exporters
// give them axes of their own, as in (batch, tokens, width), or merge them with others, as in (batch * heads, tokens,
// 64).

#include <optional>

#include "arith/facts.h"
#include "ir/stage.h"

namespace treadle {

/// The part `index / stride % extent` of the index on an axis. With an extent of 1 it needs no axis.
struct Digit {
  int axis = -1;
  Expr stride = 1;
  Expr extent = 1;
};

/// The digit of one of `loops` that `e` is, if it is one with this extent.
std::optional<Digit> digit_among(const Expr& e, std::span<const Loop> loops, const Expr& extent, const Facts& facts);
/// The digit of `indices` that moves with `loop`.
std::optional<Digit> digit_moved_by(const Loop& loop, const Exprs& indices);

/// A shape, with each axis cut into digits: the group, the row, and the rest.
class RowLayout {
 public:
  /// Nothing if the digits do not fit the shape.
  static std::optional<RowLayout> of(const Exprs& shape, const Digit& group, const Digit& row, const Facts& facts);

  struct Place {
    Expr group;
    Expr row;
    Exprs rest;
  };
  Place locate(const Exprs& indices, const Facts& facts) const;
  Exprs indices_at(const Place& place) const;
  Exprs rest_shape() const;
  int row_axis() const { return row_.axis; }

 private:
  Exprs shape_;
  Digit group_;
  Digit row_;
  std::vector<Digit> rest_;
};

}  // namespace treadle
