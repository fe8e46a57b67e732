#include "ops/segments.h"

#include "ir/picks.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

Value picked_in_float32(GraphBuilder& g, const Value& rows, const Value& stack, const Value& picks) {
  return picked_matmul(g, rows, stack, picks);
}

}  // namespace

Value fold_segments(GraphBuilder& g, const Value& x, const Value& offsets, Op reducer) {
  require_numeric(x);
  require_integer(offsets);
  require_rank_at_least(offsets, 1);
  require_rank_at_least(x, offsets.rank());
  const int axis = offsets.rank() - 1;
  require_shape(g, offsets, joined(part(x.shape(), 0, axis), {offsets.shape().back()}));
  const Expr& size = x.shape()[axis];
  const DType working = accumulator_type(x.dtype());
  Compute fold{.axes = make_loops("i", replaced(x.shape(), axis, offsets.shape().back() - 1)), .reducer = reducer};
  const Exprs i = vars_of(fold.axes);
  const Expr first = cast(DType::I64, offsets(part(i, 0, axis + 1)));
  const Expr end = cast(DType::I64, offsets(joined(part(i, 0, axis), {i[axis] + 1})));
  const Expr length = g.checked((first >= 0) & (first <= end) & (end <= size), end - first,
                                "a segment of {} rows cannot run from {} to {}", {size, first, end});
  fold.reduction = {{variable("k"), length, LoopMark::Reduction}};
  fold.value = cast(working, x(replaced(i, axis, first + fold.reduction[0].var)));
  return astype(g, g.add_compute("segments", std::move(fold)), x.dtype());
}

Value picked_matmul(GraphBuilder& g, const Value& rows, const Value& stack, const Value& picks, Precision precision) {
  require_numeric(rows);
  require_same_dtype({rows, stack});
  require_rank(rows, 2);
  require_rank(stack, 3);
  require_integer(picks);
  require_shape(g, picks, {rows.shape()[0]});
  g.require(eq(rows.shape()[1], stack.shape()[1]), "cannot multiply {} by {}: {} != {}",
            {rows.shape(), stack.shape(), rows.shape()[1], stack.shape()[1]});
  const Expr& count = stack.shape()[0];
  const Value valid = table(g, "picks", picks.shape(), [&](Indices i) {
    const Expr pick = cast(DType::I64, picks(i));
    return g.checked((pick >= 0) & (pick < count), pick, "there is no matrix {} among {}", {pick, count});
  });
  const DType working = accumulator_type(rows.dtype());
  OpKind kind("matmul", {Trait::MatrixProduct});
  kind.allow(precision);
  const auto term = [&](Indices i, Indices k) {
    return cast(working, rows({i[0], k[0]})) * cast(working, stack({as_pick(valid({i[0]}), count), k[0], i[1]}));
  };
  return astype(g,
                g.reduce(kind, {rows.shape()[0], stack.shape()[2]}, Op::Add, {rows.shape()[1]}, term,
                         matmul_loop_names(0, true, true)),
                rows.dtype());
}

std::span<const TableRow> segment_rows() {
  static constexpr TableRow kRows[] = {row<fold_segments>("fold_segments"), row<picked_in_float32>("picked_matmul")};
  return kRows;
}

}  // namespace treadle::ops
