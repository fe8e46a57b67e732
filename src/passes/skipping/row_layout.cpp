#include "passes/skipping/row_layout.h"

#include <algorithm>

#include "ir/visit.h"

namespace treadle {

std::optional<Digit> digit_among(const Expr& e, std::span<const Loop> loops, const Expr& extent, const Facts& facts) {
  if (is_int(extent, 1)) return is_int(e, 0) ? std::optional(Digit()) : std::nullopt;
  const auto loop = std::ranges::find_if(loops, [&](const Loop& each) { return uses(e, each.var); });
  if (loop == loops.end() || e->may_wrap) return std::nullopt;
  Exprs strides = {1};
  visit(e, [&](const Expr& part) {
    if (part->op == Op::Div) strides.push_back(part[1]);
  });
  for (const Expr& stride : strides) {
    if (same(facts.simplify(loop->var / stride % extent), e))
      return Digit{static_cast<int>(loop - loops.begin()), stride, extent};
  }
  return std::nullopt;
}

std::optional<Digit> digit_moved_by(const Loop& loop, const Exprs& indices) {
  if (is_int(loop.extent, 1)) return Digit();
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (indices[axis]->may_wrap || !uses(indices[axis], loop.var)) continue;
    if (const auto stride = linear_coefficient(indices[axis], loop.var)) return Digit{axis, *stride, loop.extent};
  }
  return std::nullopt;
}

std::optional<RowLayout> RowLayout::of(const Exprs& shape, const Digit& group, const Digit& row, const Facts& facts) {
  RowLayout layout;
  layout.shape_ = facts.simplify(shape);
  layout.group_ = group;
  layout.row_ = row;
  const auto divides = [&](const Digit& digit, const Expr& size) {
    return facts.proves((digit.stride > 0) & eq(size % (digit.stride * digit.extent), 0));
  };
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    std::vector<Digit> taken = {group, row};
    std::erase_if(taken, [&](const Digit& digit) { return digit.axis != axis; });
    if (taken.size() == 2 && divides(group, row.stride)) std::swap(taken[0], taken[1]);
    // What is left of the axis, below the digits so far.
    Expr size = layout.shape_[axis];
    const auto add_rest = [&](const Expr& stride) {
      const Expr extent = facts.simplify(size / stride);
      if (!is_int(extent, 1)) layout.rest_.push_back({axis, facts.simplify(stride), extent});
    };
    for (const Digit& digit : taken) {
      if (!divides(digit, size)) return std::nullopt;
      add_rest(digit.stride * digit.extent);
      size = digit.stride;
    }
    add_rest(1);
  }
  return layout;
}

RowLayout::Place RowLayout::locate(const Exprs& indices, const Facts& facts) const {
  const auto value_of = [&](const Digit& digit) -> Expr {
    if (digit.axis < 0) return 0;
    const Expr& index = indices[digit.axis];
    return same(digit.extent, shape_[digit.axis]) ? index : facts.simplify(index / digit.stride % digit.extent);
  };
  Place place{value_of(group_), value_of(row_), {}};
  for (const Digit& digit : rest_) place.rest.push_back(value_of(digit));
  return place;
}

Exprs RowLayout::indices_at(const Place& place) const {
  Exprs indices(shape_.size(), 0);
  const auto add = [&](const Digit& digit, const Expr& value) {
    if (digit.axis >= 0) indices[digit.axis] = indices[digit.axis] + value * digit.stride;
  };
  add(group_, place.group);
  add(row_, place.row);
  for (size_t i = 0; i < rest_.size(); ++i) add(rest_[i], place.rest[i]);
  return indices;
}

Exprs RowLayout::rest_shape() const {
  Exprs shape;
  for (const Digit& digit : rest_) shape.push_back(digit.extent);
  return shape;
}

}  // namespace treadle
