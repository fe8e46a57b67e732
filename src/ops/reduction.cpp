#include "ops/reduction.h"

#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

/// How a reduction's axes map to those of its operand.
struct Split {
  std::vector<bool> is_reduced;
  bool keep_dims;
  Exprs shape;
  Exprs extents;

  Split(const Value& x, const Ints& axes, bool keep) : is_reduced(axis_mask(axes, x.rank())), keep_dims(keep) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      (is_reduced[axis] ? extents : shape).push_back(x.shape()[axis]);
      if (is_reduced[axis] && keep_dims) shape.emplace_back(1);
    }
  }

  Exprs source(Indices i, Indices k) const {
    Exprs at;
    auto kept = i.begin();
    auto reduced = k.begin();
    for (bool reduces : is_reduced) {
      at.push_back(reduces ? *reduced++ : *kept);
      if (!reduces || keep_dims) ++kept;
    }
    return at;
  }
};

/// In the accumulator's dtype.
Value accumulate(GraphBuilder& g, Op reducer, const Value& x, const Split& split,
                 const std::function<Expr(const Expr&)>& term) {
  if (reducer == Op::Add || reducer == Op::Mul || is_tiny(x.dtype())) require_numeric(x);
  const char* name = reducer == Op::Add ? "sum" : reducer == Op::Mul ? "prod" : reducer == Op::Min ? "min" : "max";
  return g.reduce(name, split.shape, reducer, split.extents,
                  [&](Indices i, Indices k) { return term(cast(accumulator_type(x.dtype()), x(split.source(i, k)))); });
}

}  // namespace

Value reduce(GraphBuilder& g, Op reducer, const Value& x, const Ints& axes, bool keep_dims) {
  return astype(g, accumulate(g, reducer, x, {x, axes, keep_dims}, std::identity()), x.dtype());
}

Value mean(GraphBuilder& g, const Value& x, const Ints& axes, bool keep_dims) {
  const Split split(x, axes, keep_dims);
  // The sum of integers may not fit their type, though their mean does.
  const DType working = is_float(x.dtype())    ? accumulator_type(x.dtype())
                        : is_signed(x.dtype()) ? DType::I64
                                               : DType::U64;
  const Value total = accumulate(g, Op::Add, x, split, [&](const Expr& e) { return cast(working, e); });
  return elementwise(g, "mean", {total}, [&](const Exprs& e) {
    return cast(x.dtype(), apply(is_float(x.dtype()) ? Op::Div : Op::TruncDiv,
                                 {e[0], cast(total.dtype(), product(split.extents))}));
  });
}

Value norm(GraphBuilder& g, const Value& x, int order, bool take_root, const Ints& axes, bool keep_dims) {
  if (take_root && is_float(x.dtype())) {
    const Value scale = range_scale(g, x, axes);
    const Value squares = norm(g, multiply(g, widened(g, x), scale), order, false, axes, keep_dims);
    const Split split(x, axes, keep_dims);
    return g.compute("sqrt", squares.shape(), [&](Indices i) {
      return cast(x.dtype(), apply(Op::Sqrt, {squares(i)}) / scale(split.source(i, Exprs(split.extents.size(), 0))));
    });
  }
  const Value total = accumulate(g, Op::Add, x, {x, axes, keep_dims},
                                 [&](const Expr& e) { return order == 1 ? apply(Op::Abs, {e}) : e * e; });
  if (!take_root) return astype(g, total, x.dtype());
  return elementwise(g, "sqrt", {total},
                     [&](const Exprs& e) { return cast(x.dtype(), apply(Op::Sqrt, {cast(DType::F64, e[0])})); });
}

Value range_scale(GraphBuilder& g, const Value& x, const Ints& axes, double floor) {
  require_float(x);
  const Split split(x, axes, true);
  const DType working = accumulator_type(x.dtype());
  // The square of any float16 is well within the range of float32.
  if (x.dtype() == DType::F16) return full(g, split.shape, number(working, 1));
  const bool is_double = working == DType::F64;
  const int fraction_bits = is_double ? 52 : 23;
  const int bias = is_double ? 1023 : 127;
  // The bits of a magnitude order as integers, whose maximum is faster than one that must mind NaN.
  const auto magnitude = [&](const Expr& e) {
    return bitcast(is_double ? DType::I64 : DType::I32, apply(Op::Abs, {e}));
  };
  const Value peak = accumulate(g, Op::Max, x, split, magnitude);
  return elementwise(g, "scale", {peak}, [&](const Exprs& e) {
    const Expr exponent = (max(e[0], magnitude(number(working, floor))) >> fraction_bits) - bias;
    return bitcast(working, (min(32 - exponent, bias) + bias) << fraction_bits);
  });
}

Value arg_extremum(GraphBuilder& g, Op which, const Value& x, int64_t axis, bool keep_dims, bool last_of_equals) {
  require_comparable(x);
  const Split split(x, {axis}, keep_dims);
  const Expr& size = split.extents[0];
  g.require(size > 0, "there is no extreme element on the empty axis {} of {}", {Expr(axis), x.shape()});
  const char* name = which == Op::Max ? "argmax" : "argmin";
  const Value position = g.declare(name, DType::I64, split.shape);
  const Buffer best = make_buffer("best", x.dtype(), position.shape());

  Stage stage{name, make_loops("i", position.shape())};
  const Exprs i = vars_of(stage.loops);
  const Expr k = stage.loops.emplace_back(make_loops("k", {size}, LoopMark::Reduction)[0]).var;
  // Ties go by position, not by who came first, so the elements may be visited in any order.
  const auto wins = [&](const Exprs& next, const Exprs& held) {
    const Expr beats =
        (which == Op::Max ? next[0] > held[0] : next[0] < held[0]) | (ne(next[0], next[0]) & eq(held[0], held[0]));
    const Expr ties = eq(next[0], held[0]) | (ne(next[0], next[0]) & ne(held[0], held[0]));
    return beats | (ties & (last_of_equals ? next[1] > held[1] : next[1] < held[1]));
  };
  const auto pair = [&] {
    return Exprs{variable("value", x.dtype(), Sort::Data), variable("at", DType::I64, Sort::Data)};
  };
  Reducer reducer{pair(), pair(), {}, {identity_of(which, x.dtype()), last_of_equals ? Expr(-1) : size}};
  for (size_t m = 0; m < 2; ++m)
    reducer.combined.push_back(select(wins(reducer.right, reducer.left), reducer.right[m], reducer.left[m]));
  const Exprs term = {x(split.source(i, {k})), k};
  stage.init = Reducer::assign({best, position.buffer}, i, reducer.identity);
  stage.body = if_then(wins(term, {load(best, i), position(i)}), Reducer::assign({best, position.buffer}, i, term));
  stage.reducer = std::make_shared<const Reducer>(std::move(reducer));
  g.add_loops(name, {position}, {{stage}, {best}});
  return position;
}

std::span<const TableRow> reduction_rows() {
  static constexpr TableRow kRows[] = {
      row<arg_extremum>("arg_extremum"),
      row<mean>("mean"),
      row<norm>("norm"),
      row<reduce>("reduce"),
  };
  return kRows;
}

}  // namespace treadle::ops
