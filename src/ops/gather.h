#pragma once

// Ops that read or write at indices given by data. A negative index counts from the end; one out of range is an error.

#include "ops/common.h"

namespace treadle::ops {

/// NumPy's `take`: the axis is replaced by the dimensions of `indices`.
Value take(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis);
/// NumPy's indexing with an array for each of `axes`. The arrays broadcast, and their shape goes before the result's
/// axis number `place`.
Value take_at(GraphBuilder& g, const Value& x, const Values& indices, const Ints& axes, int64_t place);
/// The result has the shape of `indices`, each element of which replaces one coordinate.
Value gather_elements(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis);
/// The last axis of `indices` holds coordinates, which follow `batch_rank` shared dimensions.
Value gather_nd(GraphBuilder& g, const Value& x, const Value& indices, int64_t batch_rank);

/// Reverses the first `lengths[b]` steps of each batch.
Value reverse_sequences(GraphBuilder& g, const Value& x, const Value& lengths, int64_t batch_axis, int64_t time_axis);

/// A copy of `x`, with `updates` at the places that the gather of the same name would read. With a `reducer` they are
/// folded in; without one, the last of those for one place stays.
Value scatter_elements(GraphBuilder& g, const Value& x, const Value& indices, const Value& updates, int64_t axis,
                       std::optional<Op> reducer);
Value scatter_nd(GraphBuilder& g, const Value& x, const Value& indices, const Value& updates,
                 std::optional<Op> reducer);

/// A copy of `x`, with each of `updates` at its own indices, but for `row` of those on one axis. That must be in range,
/// and differ along the axis.
Value overwrite_rows(GraphBuilder& g, const Value& x, const Value& updates, int axis,
                     const std::function<Expr(Indices)>& row);

/// A scatter with a reducer, taken apart.
struct FoldingScatter {
  std::vector<Loop> axes;   ///< Of the result.
  Expr start;               ///< What an element holds before any update.
  std::vector<Loop> loops;  ///< Over the updates.
  Exprs place;
  Expr update;
  Op reducer = Op::Add;
};
std::optional<FoldingScatter> as_folding_scatter(const Node& node);

}  // namespace treadle::ops
