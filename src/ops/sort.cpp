#include "ops/sort.h"

#include "ir/builder.h"
#include "ir/visit.h"
#include "ops/compaction.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/scan.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

DType integer_of(int size, bool has_sign) {
  const int steps = size == 1 ? 0 : size == 2 ? 1 : size == 4 ? 2 : 3;
  return static_cast<DType>(static_cast<int>(has_sign ? DType::I8 : DType::U8) + steps);
}

/// A merge sort of the positions in a row. Returns the position at a rank.
std::function<Expr(const Expr&)> sort_positions(Builder& b, const Expr& size,
                                                const std::function<Expr(const Expr&)>& key) {
  const Buffer runs = b.alloc("runs", DType::I64, {2, size});
  b.loop("k", size, LoopMark::Serial, [&](const Expr& k) { b.store(runs, {0, k}, k); });
  const Expr passes = b.cell("passes", 0);
  b.repeat_while((Expr(1) << passes) < size, [&] {
    const Expr width = b.let("width", Expr(1) << passes);
    const Expr side = b.let("side", passes % 2);
    b.loop("pair", ceil_div(size, width * 2), LoopMark::Serial, [&](const Expr& pair) {
      const Expr middle = b.let("middle", min((pair * 2 + 1) * width, size));
      const Expr end = b.let("end", min(middle + width, size));
      const Expr left = b.cell("left", pair * 2 * width);
      const Expr right = b.cell("right", middle);
      b.range("k", left, end, [&](const Expr& k) {
        const Expr left_is_less = key(load(runs, {side, left})) <= key(load(runs, {side, right}));
        const Expr takes_left =
            b.let("takes_left", if_else((left < middle) & (right < end), left_is_less, left < middle));
        b.store(runs, {1 - side, k}, load(runs, {side, select(takes_left, left, right)}));
        b.when(takes_left, [&] { b.set(left, left + 1); }, [&] { b.set(right, right + 1); });
      });
    });
    b.set(passes, passes + 1);
  });
  return [=](const Expr& rank) { return load(runs, {passes % 2, rank}); };
}

Value argsort_by(GraphBuilder& g, const Expr& size, const std::function<Expr(const Expr&)>& value) {
  return rank_keys(
      g, {size}, 0, size, [&](Indices i) { return sort_key(value(i[0]), false); }, [&](Indices) { return size; });
}

/// `x` at positions that an op made itself, and that need no check.
Value permuted(GraphBuilder& g, const Value& x, const Value& order) {
  return g.compute("take", order.shape(), [&](Indices i) { return x({order(i)}); });
}

/// Sorts by each column in turn, from the last.
Value order_of_rows(GraphBuilder& g, const Value& rows) {
  const Expr& size = rows.shape()[0];
  const Expr& width = rows.shape()[1];
  if (is_int(width, 1)) return argsort_by(g, size, [&](const Expr& row) { return rows({row, 0}); });
  return g.repeat(width, {arange(g, 0, size, 1)}, [&](GraphBuilder& inner, const Expr& step, const Values& order) {
    const Value next = argsort_by(inner, size, [&](const Expr& k) { return rows({order[0]({k}), width - 1 - step}); });
    return GraphBuilder::Iteration{{permuted(inner, order[0], next)}, {}};
  })[0];
}

/// The slices of an axis, each flattened to a row.
Value as_rows(GraphBuilder& g, const Value& x, int axis) {
  require_comparable(x);
  return reshape(g, move_axis(g, x, axis, 0), {x.shape()[axis], product(replaced(x.shape(), axis, 1))});
}

/// Of the runs of equal rows, when those are taken in some order.
struct Runs {
  Value firsts;  ///< The row that starts each.
  Value counts;
  Value groups;  ///< For each place in the order, its run.
};

/// `key` gives what is compared of an element.
Runs find_runs(GraphBuilder& g, const Value& rows, const Value& order, const std::function<Expr(const Expr&)>& key) {
  const Expr& size = rows.shape()[0];
  const Value keys = g.compute("keys", rows.shape(), [&](Indices i) { return key(rows({order({i[0]}), i[1]})); });
  const Value differs = g.reduce("differs", {size}, Op::Max, {rows.shape()[1]}, [&](Indices i, Indices k) {
    return if_else(i[0] > 0, ne(keys({i[0], k[0]}), keys({i[0] - 1, k[0]})), false);
  });
  const Value is_new = g.compute("is_new", {size}, [&](Indices i) { return differs(i) | eq(i[0], 0); });

  const Value starts = mask_indices(g, is_new, is_new, 0)[0];
  const Expr& count = starts.shape()[0];
  const auto length = [&](Indices i) { return if_else(i[0] + 1 < count, starts({i[0] + 1}), size) - starts(i); };
  return {permuted(g, order, starts), g.compute("counts", {count}, length),
          cumsum(g, astype(g, differs, DType::I64), 0, false, false)};
}

/// The results of `unique`.
Values slices_of(GraphBuilder& g, const Value& x, int axis, const Value& order, const Runs& runs) {
  return {take(g, x, runs.firsts, axis), runs.firsts, scatter_elements(g, order, order, runs.groups, 0, {}),
          runs.counts};
}

/// As `unique`, but a NaN differs from every other. Unless it `sorts` the slices first, it merges only neighbours.
Values merge_runs(GraphBuilder& g, const Value& x, int64_t axis, bool sorts) {
  const int along = normalize_axis(axis, x.rank());
  const Value rows = as_rows(g, x, along);
  const Value order = sorts ? order_of_rows(g, rows) : arange(g, 0, rows.shape()[0], 1);
  return slices_of(g, x, along, order, find_runs(g, rows, order, [](const Expr& e) { return e; }));
}

}  // namespace

Expr sort_key(const Expr& x, bool descending) {
  const int size = size_of(x->dtype);
  const DType dtype = integer_of(size, false);
  const Expr top_bit(dtype, lowest(integer_of(size, true)));
  Expr key;
  if (is_float(x->dtype)) {
    const Expr bits = bitcast(integer_of(size, true), x + 0.0);  // The sum makes -0 into 0.
    const Expr flips = cast(dtype, bits >> ((8 * size) - 1)) | top_bit;
    key = select(ne(x, x), Expr(dtype, highest(dtype)), apply(Op::Xor, {cast(dtype, bits), flips}));
  } else {
    key = is_signed(x->dtype) ? apply(Op::Xor, {cast(dtype, x), top_bit}) : cast(dtype, x);
  }
  return descending ? ~key : key;
}

Value rank_keys(GraphBuilder& g, const Exprs& shape, int axis, const Expr& length,
                const std::function<Expr(Indices)>& key, const std::function<Expr(Indices)>& count) {
  const Value order = g.declare("order", DType::I64, replaced(shape, axis, length));
  std::vector<Loop> rows = make_loops("i", shape);
  const Exprs at = vars_of(rows);
  const Loop along = rows[axis];
  rows.erase(rows.begin() + axis);
  routines::Rank routine{rows, key(at), address(order.buffer, at), count(at)};
  routine.axes.push_back({along.var, along.extent, LoopMark::Serial});

  Builder b;
  const Buffer keys = b.alloc("keys", routine.key->dtype, {along.extent});
  b.loop(along, [&] { b.store(keys, {along.var}, routine.key); });
  const auto position = sort_positions(b, along.extent, [&](const Expr& k) { return load(keys, {k}); });
  b.loop("rank", count(at), LoopMark::Serial,
         [&](const Expr& rank) { b.store(order.buffer, replaced(at, axis, rank), position(rank)); });
  add_routine(g, "sort", {order}, rows, b.finish(), {routine});
  return order;
}

Values topk(GraphBuilder& g, const Value& x, const Expr& k, int64_t axis, bool largest) {
  require_comparable(x);
  const int along = normalize_axis(axis, x.rank());
  g.require((k >= 0) & (k <= x.shape()[along]), "cannot take {} elements from axis {} of {}", {k, along, x.shape()});
  const Value order =
      rank_keys(g, x.shape(), along, k, [&](Indices i) { return sort_key(x(i), largest); }, [&](Indices) { return k; });
  return {g.compute("take", order.shape(), [&](Indices i) { return x(replaced(i, along, order(i))); }), order};
}

Values median(GraphBuilder& g, const Value& x, int64_t axis, bool averages) {
  averages ? require_float(x) : require_comparable(x);
  const int along = normalize_axis(axis, x.rank());
  const Expr& size = x.shape()[along];
  g.require(size > 0, "axis {} of {} is empty, so it has no median", {along, x.shape()});
  // Only the lower half is ranked. Here NaN is below every number, so that one is in that half if the row has any.
  Expr half = size / 2 + 1;
  const auto key = [&](Indices i) { return select(ne(x(i), x(i)), 0, sort_key(x(i), false)); };
  const Value order = rank_keys(g, x.shape(), along, half, key, [&](Indices) { return half; });
  const auto ranked = [&](Indices i, const Expr& rank) { return order(replaced(i, along, rank)); };
  const auto element = [&](Indices i, const Expr& position) { return x(replaced(i, along, position)); };

  const Value lower = g.compute("median_position", replaced(x.shape(), along, 1), [&](Indices i) {
    const Expr first = element(i, ranked(i, 0));
    return select(ne(first, first), ranked(i, 0), ranked(i, (size - 1) / 2));
  });
  const Value middle = g.compute("median", lower.shape(), [&](Indices i) {
    if (!averages) return element(i, lower(i));
    const Expr low = cast(accumulator_type(x.dtype()), element(i, lower(i)));
    const Expr high = cast(low->dtype, element(i, ranked(i, size / 2)));
    // Halving first cannot overflow.
    return cast(x.dtype(), select(eq(low, high), low, low * 0.5 + high * 0.5));
  });
  return {middle, lower};
}

Values unique(GraphBuilder& g, const Value& x, int64_t axis, bool sorted) {
  const int along = normalize_axis(axis, x.rank());
  const Value rows = as_rows(g, x, along);
  const Value order = order_of_rows(g, rows);
  Runs runs = find_runs(g, rows, order, [](const Expr& e) { return sort_key(e, false); });
  if (!sorted) {
    const Expr count = runs.firsts.shape()[0];
    const Value by_first = argsort_by(g, count, [&](const Expr& group) { return runs.firsts({group}); });
    runs.groups = permuted(g, scatter_elements(g, by_first, by_first, arange(g, 0, count, 1), 0, {}), runs.groups);
    runs.counts = permuted(g, runs.counts, by_first);
    runs.firsts = permuted(g, runs.firsts, by_first);
  }
  return slices_of(g, x, along, order, runs);
}

std::span<const TableRow> sort_rows() {
  static constexpr TableRow kRows[] = {
      row<median>("median"),
      row<merge_runs>("merge_runs"),
      row<topk>("topk"),
      row<unique>("unique"),
  };
  return kRows;
}

}  // namespace treadle::ops
