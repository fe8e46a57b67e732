#include "ops/gather.h"

#include "graph/tracking.h"
#include "ir/printer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// The element `at` of `indices`, as a position on an axis of `x`.
Expr position(const GraphBuilder& g, const Value& x, int axis, const Value& indices, Indices at) {
  if (!is_signed(indices.dtype()))
    fail("the indices {} must be signed integers, but they are {}", quote(indices.name()), str(indices.dtype()));
  const Expr known = is_int(product(indices.shape()), 1) ? known_element(indices, 0) : Expr();
  const Expr index = cast(DType::I64, known ? known : indices(at));
  const Expr& size = x.shape()[axis];
  return g.checked((index >= -size) & (index < size), select(index < 0, index + size, index),
                   "index {} in {} is out of range for axis {} of {}, whose size is {}",
                   {index, quote(indices.name()), axis, quote(x.name()), size});
}

}  // namespace

Value take(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  const int end = along + indices.rank();
  return g.compute(
      "take", joined(joined(part(x.shape(), 0, along), indices.shape()), part(x.shape(), along + 1)), [&](Indices i) {
        return x(
            joined(joined(part(i, 0, along), {position(g, x, along, indices, part(i, along, end))}), part(i, end)));
      });
}

Value gather_elements(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  Expr fits = x.rank() == indices.rank();
  for (int other = 0; other < x.rank() && !is_int(fits, 0); ++other) {
    if (other != along) fits = fits & (indices.shape()[other] <= x.shape()[other]);
  }
  g.require(fits, "indices of shape {} do not fit data of shape {}", {indices.shape(), x.shape()});
  return g.compute("gather_elements", indices.shape(),
                   [&](Indices i) { return x(replaced(i, along, position(g, x, along, indices, i))); });
}

Value gather_nd(GraphBuilder& g, const Value& x, const Value& indices, int64_t batch_rank) {
  require_rank_at_least(indices, 1);
  const auto depth = as_int(g.facts().simplify(indices.shape().back()));
  if (!depth) fail("the last dimension of the indices {} decides the rank, so it must be fixed", str(indices.shape()));
  if (batch_rank < 0 || batch_rank >= indices.rank() || batch_rank + *depth > x.rank()) {
    fail("indices of shape {} with {} batch dimensions do not fit data of shape {}", str(indices.shape()), batch_rank,
         str(x.shape()));
  }
  const int batch = static_cast<int>(batch_rank);
  const int picks = indices.rank() - 1;
  for (int axis = 0; axis < batch; ++axis) {
    g.require(eq(indices.shape()[axis], x.shape()[axis]), "the batch dimensions of {} and {} differ",
              {indices.shape(), x.shape()});
  }
  const int rest = batch + static_cast<int>(*depth);
  return g.compute("gather_nd", joined(part(indices.shape(), 0, picks), part(x.shape(), rest)), [&](Indices i) {
    Exprs at = part(i, 0, batch);
    for (int axis = batch; axis < rest; ++axis)
      at.push_back(position(g, x, axis, indices, joined(part(i, 0, picks), {axis - batch})));
    return x(joined(at, part(i, picks)));
  });
}

}  // namespace treadle::ops
