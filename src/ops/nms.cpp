#include "ops/nms.h"

#include <cmath>

#include "ir/builder.h"
#include "ir/visit.h"
#include "ops/compaction.h"
#include "ops/sort.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

// Like C++'s, these give the first operand if either is NaN. Each is one instruction.
Expr lesser(const Expr& a, const Expr& b) { return select(b < a, b, a); }
Expr greater(const Expr& a, const Expr& b) { return select(a < b, b, a); }

Exprs with_area(const Exprs& corners) {
  return joined(corners, {(corners[2] - corners[0]) * (corners[3] - corners[1])});
}

/// Which boxes are kept. `axes` runs over the groups and then the ranks in each, of which `count` hold a box.
Value suppress(GraphBuilder& g, std::vector<Loop> axes, const Exprs& box, const Expr& threshold, const Expr& most,
               const Expr& count) {
  const Value kept = g.declare("kept", DType::Bool, extents_of(axes));
  const Exprs at = vars_of(axes);
  axes.back().mark = LoopMark::Serial;
  const Loop& rank = axes.back();
  Builder b;
  const Expr total = b.cell("total", 0);
  b.loop(rank, [&] {
    b.set(kept(at), (rank.var < count) & (total < most));
    b.loop("earlier", rank.var, LoopMark::Serial, [&](const Expr& earlier) {
      const Substitution other(rank.var, earlier);
      b.when(kept(at) & other(kept(at)), [&] { b.set(kept(at), ~suppresses(other(box), box, threshold)); });
    });
    b.set(total, total + cast(DType::I64, kept(at)));
  });
  add_routine(g, "nms", {kept}, {axes.begin(), axes.end() - 1}, b.finish(),
              {routines::Suppress{axes, box, address(kept.buffer, at), threshold, most, count}});
  return kept;
}

}  // namespace

Expr suppresses(const Exprs& kept, const Exprs& candidate, const Expr& threshold) {
  const auto shared = [&](int axis) {
    return greater(number(threshold->dtype, 0),
                   lesser(kept[axis + 2], candidate[axis + 2]) - greater(kept[axis], candidate[axis]));
  };
  const Expr overlap = shared(0) * shared(1);
  const Expr is_close = overlap / (kept[4] + candidate[4] - overlap) > threshold;
  return kept.size() > 5 ? is_close & eq(kept[5], candidate[5]) : is_close;
}

Value nms(GraphBuilder& g, const Value& boxes, const Value& scores, const Value& labels, double threshold) {
  require_float(boxes);
  g.require(boxes.rank() == 2 ? eq(boxes.shape()[1], 4) : false, "the boxes must have the shape (count, 4), not {}",
            {boxes.shape()});
  const Expr& size = boxes.shape()[0];
  for (const Value& each : labels ? Values{scores, labels} : Values{scores}) {
    g.require(each.rank() == 1 ? eq(each.shape()[0], size) : false, "{} boxes cannot have scores or labels of shape {}",
              {size, each.shape()});
  }
  const Value order = topk(g, scores, size, 0, true)[1];
  const std::vector<Loop> axes = make_loops("i", {size});
  const Expr position = order(vars_of(axes));
  const DType working = accumulator_type(boxes.dtype());
  Exprs corners;
  for (int i = 0; i < 4; ++i) corners.push_back(cast(working, boxes({position, i})));
  // A float32 exceeds the threshold exactly if it exceeds the threshold rounded down.
  if (const auto near = static_cast<float>(threshold); working == DType::F32)
    threshold = near > threshold ? std::nextafter(near, -INFINITY) : near;
  const Value kept = suppress(g, axes, joined(with_area(corners), labels ? Exprs{labels({position})} : Exprs()),
                              number(working, threshold), size, size);
  const Value ranks = mask_indices(g, kept, kept, 0)[0];
  return g.compute("nms", ranks.shape(), [&](Indices i) { return order({ranks(i)}); });
}

Value nms_by_class(GraphBuilder& g, const Value& boxes, const Value& scores, const ClassNms& options) {
  require_float(boxes);
  const Exprs& shape = scores.shape();
  g.require(boxes.rank() == 3 && scores.rank() == 3
                ? eq(boxes.shape()[0], shape[0]) & eq(boxes.shape()[1], shape[2]) & eq(boxes.shape()[2], 4)
                : false,
            "the boxes and scores must be (batch, count, 4) and (batch, classes, count), not {} and {}",
            {boxes.shape(), shape});
  g.require((options.overlap_threshold >= 0.0) & (options.overlap_threshold <= 1.0),
            "the overlap threshold must be from 0 to 1");
  const auto qualifies = [&](Indices i) {
    return options.score_threshold ? scores(i) > cast(scores.dtype(), options.score_threshold) : true;
  };
  const Value counts = g.reduce("count", part(shape, 0, 2), Op::Add, {shape[2]},
                                [&](Indices i, Indices k) { return cast(DType::I64, qualifies(joined(i, k))); });
  const auto count = [&](Indices i) { return counts(part(i, 0, 2)); };
  const auto key = [&](Indices i) {
    const Expr of_score = sort_key(scores(i), true);
    return select(qualifies(i), of_score, identity_of(Op::Min, of_score->dtype));
  };
  const Value order = rank_keys(g, shape, 2, shape[2], key, count);

  const std::vector<Loop> axes = make_loops("i", shape);
  const Exprs at = vars_of(axes);
  const DType working = accumulator_type(boxes.dtype());
  Exprs corners(4);
  for (int axis : {0, 1}) {
    const Expr a = cast(working, boxes({at[0], order(at), axis}));
    const Expr b = cast(working, boxes({at[0], order(at), axis + 2}));
    corners[axis] = options.has_centres ? a - b * 0.5 : lesser(a, b);
    corners[axis + 2] = options.has_centres ? a + b * 0.5 : greater(a, b);
  }
  const Value kept = nonzero(
      g, suppress(g, axes, with_area(corners), cast(working, options.overlap_threshold), options.most, count(at)));
  return g.compute("nms", {kept.shape()[1], 3}, [&](Indices i) {
    return if_else(i[1] < 2, kept({i[1], i[0]}), order({kept({0, i[0]}), kept({1, i[0]}), kept({2, i[0]})}));
  });
}

std::span<const TableRow> nms_rows() {
  static constexpr TableRow kRows[] = {row<nms>("nms")};
  return kRows;
}

}  // namespace treadle::ops
