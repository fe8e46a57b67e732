#include "onnx/pieces.h"

#include "ops/creation.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/scan.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// How an axis is cut.
struct Cuts {
  Expr count;
  Expr total;
  std::function<Expr(const Expr& piece)> start;
  std::function<Expr(const Expr& piece)> length;
  std::function<Expr(const Expr& position)> piece_at;
};

/// No length may be negative.
Cuts cuts_of(GraphBuilder& g, const Value& lengths) {
  const Expr total = g.bind_size("size", clamp(reduce(g, Op::Add, lengths, {0}, false)({}), 0, kMaxSize), kMaxSize);
  const Value ends = cumsum(g, lengths, 0, false, false);
  // A position is in the piece whose number is the count of the ends up to it.
  const Value marks = scatter_elements(g, full(g, {total + 1}, 0), ends, full(g, ends.shape(), 1), 0, Op::Add);
  const Value pieces = cumsum(g, marks, 0, false, false);
  return {lengths.shape()[0], total, [=](const Expr& piece) { return ends({piece}) - lengths({piece}); },
          [=](const Expr& piece) { return lengths({piece}); },
          [=](const Expr& position) { return pieces({position}); }};
}

/// `size` is that of every piece, or null.
Container pieces_of(GraphBuilder& g, const Value& x, int axis, const Cuts& cuts, const Expr& size, bool drops_axis) {
  const Expr outer = product(part(x.shape(), 0, axis));
  const Expr inner = product(part(x.shape(), axis + 1));
  const auto shape_with = [&](const Expr& length) {
    return drops_axis ? joined(part(x.shape(), 0, axis), part(x.shape(), axis + 1)) : replaced(x.shape(), axis, length);
  };
  Container result{.dtype = x.dtype(), .rank = x.rank() - (drops_axis ? 1 : 0), .sizes = shape_with(size)};
  result.layout = g.compute("layout", {cuts.count, kLayoutWidth}, [&](Indices i) {
    Expr entry = 0;
    for (int column = 0; const Expr& e : layout_row(cuts.start(i[0]) * outer * inner, shape_with(cuts.length(i[0]))))
      entry = select(eq(i[1], column++), e, entry);
    return entry;
  });
  if (g.facts().proves_equal(outer, 1) || (size && is_int(size, 1))) {
    result.data = ravel(g, move_axis(g, x, axis, 0));
    return result;
  }
  const Value folded = reshape(g, x, {outer, x.shape()[axis], inner});
  result.data = ravel(g, g.compute("split", {x.shape()[axis], outer, inner}, [&](Indices i) {
    const Expr piece = cuts.piece_at(i[0]);
    const Expr line = (i[0] - cuts.start(piece)) * outer + i[1];
    const Expr length = max(cuts.length(piece), 1);
    return folded({line / length, cuts.start(piece) + line % length, i[2]});
  }));
  return result;
}

/// A column of a layout with no unused rows. Each item must have `shape`, but for its size on `free_axis`.
Value checked_column(GraphBuilder& g, const Container& s, int column, const Exprs& shape, int free_axis) {
  return table(g, "layout", {s.length()}, [&](Indices i) {
    const auto entry = [&](int own) { return s.layout({i[0], own}); };
    Expr matches = eq(entry(1), shape.size());
    Expr is_valid = entry(0) >= 0;
    Expr elements = 1.0;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (axis != free_axis) matches = matches & eq(entry(axis + 2), shape[axis]);
      is_valid = is_valid & (entry(axis + 2) >= 0) & (entry(axis + 2) <= kMaxSize);
      elements = elements * cast(DType::F64, entry(axis + 2));
    }
    is_valid = is_valid & (cast(DType::F64, entry(0)) + elements <= cast(DType::F64, s.data.shape()[0]));
    const Expr value = g.checked(is_valid, entry(column), "the layout of the sequence does not fit its data");
    return g.checked(matches, value, "item {} of the sequence does not fit the first, whose shape is {}",
                     {i[0], shape});
  });
}

}  // namespace

Container split_evenly(GraphBuilder& g, const Value& x, int axis, const Expr& size, const Expr& count,
                       bool drops_axis) {
  const Expr& total = x.shape()[axis];
  const bool is_even = g.facts().proves_equal(size * count, total);
  const Cuts cuts{count, total, [&](const Expr& piece) { return piece * size; },
                  [&](const Expr& piece) { return is_even ? size : min(size, total - piece * size); },
                  [&](const Expr& position) { return position / max(size, 1); }};
  return pieces_of(g, x, axis, cuts, is_even ? size : Expr(), drops_axis);
}

Container split_by(GraphBuilder& g, const Value& x, int axis, const Value& lengths) {
  const Expr& total = x.shape()[axis];
  const Cuts cuts =
      cuts_of(g, table(g, "lengths", lengths.shape(), [&](Indices i) {
                const Expr length = cast(DType::I64, lengths(i));
                return g.checked((length >= 0) & (length <= total), length,
                                 "a part of axis {} of {} cannot have the size {}", {axis, x.shape(), length});
              }));
  g.require(eq(cuts.total, total), "cannot split axis {} of {} into sizes that add up to {}",
            {axis, x.shape(), cuts.total});
  return pieces_of(g, x, axis, cuts, {}, false);
}

Value concatenate_items(GraphBuilder& g, const Container& sequence, int64_t axis) {
  const Container s = sequence.compacted(g);
  const Exprs shape = s.at(g, 0).shape();
  const int along = normalize_axis(axis, s.rank);
  const Cuts cuts = cuts_of(g, checked_column(g, s, along + 2, shape, along));
  return g.compute("concatenate_items", replaced(shape, along, cuts.total), [&](Indices i) {
    const Expr item = cuts.piece_at(i[along]);
    const Exprs within = replaced(i, along, i[along] - cuts.start(item));
    return s.data({s.layout({item, 0}) + linearize(within, replaced(shape, along, cuts.length(item)))});
  });
}

Value stack_items(GraphBuilder& g, const Container& sequence) {
  const Container s = sequence.compacted(g);
  const Exprs shape = s.at(g, 0).shape();
  const Value offsets = checked_column(g, s, 0, shape, -1);
  return g.compute("stack_items", joined({s.length()}, shape),
                   [&](Indices i) { return s.data({offsets({i[0]}) + linearize(part(i, 1), shape)}); });
}

}  // namespace treadle::onnx
