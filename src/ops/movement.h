#pragma once

// Ops that only rearrange elements. Most are views: fusion turns them into index arithmetic in their consumers.

#include "ops/common.h"

namespace treadle::ops {

/// One dimension may be -1, which stands for what is left.
Value reshape(GraphBuilder& g, const Value& x, Exprs shape);
inline Value ravel(GraphBuilder& g, const Value& x) { return reshape(g, x, {product(x.shape())}); }
/// A matrix whose rows are the dimensions before `axis`.
Value flatten(GraphBuilder& g, const Value& x, int64_t axis);
/// With no axes, drops the dimensions that are known to be 1, and checks that no other is.
Value squeeze(GraphBuilder& g, const Value& x, const std::optional<Ints>& axes);
Value expand_dims(GraphBuilder& g, const Value& x, const Ints& axes);
Value transpose(GraphBuilder& g, const Value& x, const Ints& permutation);
Value move_axis(GraphBuilder& g, const Value& x, int64_t from, int64_t to);
Value flip(GraphBuilder& g, const Value& x, int64_t axis);

/// Broadcasts `x` and `shape` against each other.
Value expand(GraphBuilder& g, const Value& x, const Exprs& shape);
Value tile(GraphBuilder& g, const Value& x, const Exprs& repeats);

/// `start:end:step` on one axis, clamped as in ONNX.
struct Span {
  int64_t axis = 0;
  Expr start;
  Expr end;
  Expr step = 1;
};
Value slice(GraphBuilder& g, const Value& x, const std::vector<Span>& spans);
/// One span, whose bounds may be any integers.
Value slice_axis(GraphBuilder& g, const Value& x, int64_t axis, const Expr& start, const Expr& end, const Expr& step);
/// `x[position]`, for a position that is known to be in range.
Value slice_at(GraphBuilder& g, const Value& x, const Expr& position);
Values split(GraphBuilder& g, const Value& x, int64_t axis, const Exprs& sizes);
Value concatenate(GraphBuilder& g, const Values& parts, int64_t axis);

enum class PadMode : uint8_t { Constant, Edge, Reflect, Wrap };
/// `before` and `after` have an entry per axis; a negative one crops. `fill` is a scalar of the dtype of `x`.
Value pad(GraphBuilder& g, const Value& x, const Exprs& before, const Exprs& after, const Expr& fill,
          PadMode mode = PadMode::Constant);

/// Zeroes what is below (if `upper`) or above the given diagonal of the last two axes.
Value triangle(GraphBuilder& g, const Value& x, const Expr& diagonal, bool upper);

}  // namespace treadle::ops
