#include "ops/gather.h"

#include "arith/long_sums.h"
#include "graph/tracking.h"
#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/table.h"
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

void require_fitting_elements(GraphBuilder& g, const Value& x, const Value& indices, int along) {
  Expr fits = x.rank() == indices.rank();
  for (int other = 0; other < x.rank() && !is_int(fits, 0); ++other) {
    if (other != along) fits = fits & (indices.shape()[other] <= x.shape()[other]);
  }
  g.require(fits, "indices of shape {} do not fit data of shape {}", {indices.shape(), x.shape()});
}

/// How many coordinates the last axis of `indices` holds.
int coordinate_count(const GraphBuilder& g, const Value& x, const Value& indices, int64_t batch_rank) {
  require_rank_at_least(indices, 1);
  const auto depth = as_int(g.facts().simplify(indices.shape().back()));
  if (!depth) fail("the last dimension of the indices {} decides the rank, so it must be fixed", str(indices.shape()));
  if (batch_rank < 0 || batch_rank >= indices.rank() || batch_rank + *depth > x.rank()) {
    fail("indices of shape {} with {} batch dimensions do not fit data of shape {}", str(indices.shape()), batch_rank,
         str(x.shape()));
  }
  return static_cast<int>(*depth);
}

/// Adds `term` to `sum`. `rest` keeps what the additions have rounded away, so that the error does not grow with their
/// number.
Stmt compensated_addition(const Expr& sum, const Expr& rest, const Expr& term) {
  Builder b;
  const Carried next = carry(b, sum, term + rest);
  b.set(sum, next.total);
  b.set(rest, next.rest);
  return b.finish();
}

/// The stage, with no iterations unless the condition holds.
Stage only_if(const Expr& condition, Stage stage) {
  stage.loops[0].extent = select(condition, stage.loops[0].extent, 0);
  return stage;
}

/// `loops` run over the updates, of which the one at `from` goes to `to`.
Value scatter(GraphBuilder& g, const Value& x, const Value& updates, std::optional<Op> reducer,
              const std::vector<Loop>& loops, const Exprs& from, const Exprs& to) {
  require_same_dtype({x, updates});
  if (reducer) require_comparable(x);
  if (is_half(x.dtype()) && (reducer == Op::Add || reducer == Op::Mul))
    return astype(g, scatter(g, widened(g, x), widened(g, updates), reducer, loops, from, to), x.dtype());
  const OpKind kind("scatter", {Trait::Scatter});
  const Value result = g.declare("scatter", x.dtype(), x.shape());
  if (reducer && x.dtype() == DType::Bool && reducer <= Op::Mul) reducer = reducer == Op::Add ? Op::Or : Op::And;
  const std::vector<Loop> axes = make_loops("i", x.shape());
  const Stage copy{"scatter.copy", axes, {}, store(result.buffer, vars_of(axes), x(vars_of(axes)))};
  const Expr value = reducer ? apply(*reducer, {result(to), updates(from)}) : updates(from);
  Stage update{"scatter", loops, {}, store(result.buffer, to, value)};
  const Expr most_terms = count_of(loops_marked(update, LoopMark::Serial));
  if (reducer == Op::Add && is_float(x.dtype()) && may_be_long(most_terms, kPlainRuns)) {
    const Value rests = g.declare("scatter.rest", x.dtype(), x.shape());
    update.body = compensated_addition(result(to), rests(to), updates(from));
    // Few updates clear only their own places, so that a scatter in place costs no more than they do.
    const Expr surplus = count_of(loops) - product(x.shape());
    const Stage clear_few = only_if(surplus < 0, {"scatter.clear", loops, {}, store(rests.buffer, to, 0)});
    g.add_loops(kind, {result, rests}, {{copy, clear_few, only_if(surplus >= 0, zero_stage(rests)), update}, {}});
  } else {
    g.add_loops(kind, {result}, {{copy, update}, {}});
  }
  return result;
}

}  // namespace

Value take(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis) {
  return take_at(g, x, {indices}, {axis}, normalize_axis(axis, x.rank()));
}

Value take_at(GraphBuilder& g, const Value& x, const Values& indices, const Ints& axes, int64_t place) {
  const std::vector<bool> is_indexed = axis_mask(axes, x.rank());
  Exprs picks;
  for (const Value& array : indices) picks = broadcast_shapes(g, picks, array.shape());
  Exprs others;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_indexed[axis]) others.push_back(x.shape()[axis]);
  }
  const int first = static_cast<int>(place);
  const int end = first + static_cast<int>(picks.size());
  return g.compute("take", joined(joined(part(others, 0, first), picks), part(others, first)), [&](Indices i) {
    const Exprs plain = joined(part(i, 0, first), part(i, end));
    Exprs at(x.rank());
    for (int axis = 0, next = 0; axis < x.rank(); ++axis) at[axis] = is_indexed[axis] ? Expr() : plain[next++];
    for (size_t k = 0; k < axes.size(); ++k) {
      const int axis = normalize_axis(axes[k], x.rank());
      at[axis] = position(g, x, axis, indices[k], broadcast_indices(g, indices[k].shape(), picks, part(i, first, end)));
    }
    return x(at);
  });
}

Value gather_elements(GraphBuilder& g, const Value& x, const Value& indices, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  require_fitting_elements(g, x, indices, along);
  return g.compute("gather_elements", indices.shape(),
                   [&](Indices i) { return x(replaced(i, along, position(g, x, along, indices, i))); });
}

Value gather_nd(GraphBuilder& g, const Value& x, const Value& indices, int64_t batch_rank) {
  const int depth = coordinate_count(g, x, indices, batch_rank);
  const int batch = static_cast<int>(batch_rank);
  const int picks = indices.rank() - 1;
  for (int axis = 0; axis < batch; ++axis) {
    g.require(eq(indices.shape()[axis], x.shape()[axis]), "the batch dimensions of {} and {} differ",
              {indices.shape(), x.shape()});
  }
  const int rest = batch + depth;
  return g.compute("gather_nd", joined(part(indices.shape(), 0, picks), part(x.shape(), rest)), [&](Indices i) {
    Exprs at = part(i, 0, batch);
    for (int axis = batch; axis < rest; ++axis)
      at.push_back(position(g, x, axis, indices, joined(part(i, 0, picks), {axis - batch})));
    return x(joined(at, part(i, picks)));
  });
}

Value reverse_sequences(GraphBuilder& g, const Value& x, const Value& lengths, int64_t batch_axis, int64_t time_axis) {
  axis_mask({batch_axis, time_axis}, x.rank());
  const int batch = normalize_axis(batch_axis, x.rank());
  const int time = normalize_axis(time_axis, x.rank());
  require_integer(lengths);
  require_shape(g, lengths, {x.shape()[batch]});
  return g.compute("reverse_sequences", x.shape(), [&](Indices i) {
    const Expr given = cast(DType::I64, lengths({i[batch]}));
    const Expr length = g.checked((given >= 0) & (given <= x.shape()[time]), given,
                                  "a sequence of {} steps cannot have the length {}", {x.shape()[time], given});
    return x(replaced(i, time, select(i[time] < length, length - 1 - i[time], i[time])));
  });
}

Value scatter_elements(GraphBuilder& g, const Value& x, const Value& indices, const Value& updates, int64_t axis,
                       std::optional<Op> reducer) {
  const int along = normalize_axis(axis, x.rank());
  require_fitting_elements(g, x, indices, along);
  require_shape(g, updates, indices.shape());
  std::vector<Loop> loops = make_loops("i", indices.shape());
  loops[along].mark = LoopMark::Serial;
  const Exprs i = vars_of(loops);
  return scatter(g, x, updates, reducer, loops, i, replaced(i, along, position(g, x, along, indices, i)));
}

Value scatter_nd(GraphBuilder& g, const Value& x, const Value& indices, const Value& updates,
                 std::optional<Op> reducer) {
  const int depth = coordinate_count(g, x, indices, 0);
  require_shape(g, updates, joined(part(indices.shape(), 0, -1), part(x.shape(), depth)));
  std::vector<Loop> loops = make_loops("k", part(indices.shape(), 0, -1), LoopMark::Serial);
  const Exprs pick = vars_of(loops);
  const std::vector<Loop> within = make_loops("i", part(x.shape(), depth));
  loops.insert(loops.end(), within.begin(), within.end());
  Exprs to;
  for (int axis = 0; axis < depth; ++axis) to.push_back(position(g, x, axis, indices, joined(pick, {axis})));
  return scatter(g, x, updates, reducer, loops, vars_of(loops), joined(to, vars_of(within)));
}

Value overwrite_rows(GraphBuilder& g, const Value& x, const Value& updates, int axis,
                     const std::function<Expr(Indices)>& row) {
  std::vector<Loop> loops = make_loops("i", updates.shape());
  loops[axis].mark = LoopMark::Serial;
  const Exprs i = vars_of(loops);
  return scatter(g, x, updates, std::nullopt, loops, i, replaced(i, axis, row(i)));
}

std::optional<FoldingScatter> as_folding_scatter(const Node& node) {
  if (!node.has(Trait::Scatter)) return std::nullopt;
  const Stage& copy = node.as<Loops>()->stages.front();
  const Stage& update = node.as<Loops>()->stages.back();
  if (is_empty(update.body)) return std::nullopt;
  FoldingScatter scatter{copy.loops, copy.body->args[0], update.loops, writes_of(update.body)[0].indices};
  for (Loop& loop : scatter.loops) loop.mark = LoopMark::Independent;
  // The update meets the element itself, or in a long sum, what that has rounded away.
  const bool is_long = node.outputs.size() > 1;
  visit_exprs(update.body, [&](const Expr& e) {
    if (e->op == Op::Load || e->args.size() != 2 || e[is_long ? 1 : 0]->buffer != node.outputs.back().buffer) return;
    scatter.update = e[is_long ? 0 : 1];
    scatter.reducer = e->op;
  });
  return scatter.update ? std::optional(scatter) : std::nullopt;
}

std::span<const TableRow> gather_rows() {
  static constexpr TableRow kRows[] = {
      row<gather_elements>("gather_elements"), row<gather_nd>("gather_nd"), row<scatter_elements>("scatter_elements"),
      row<scatter_nd>("scatter_nd"),           row<take_at>("take_at"),
  };
  return kRows;
}

}  // namespace treadle::ops
