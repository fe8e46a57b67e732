#include "ops/compaction.h"

#include <algorithm>

#include "ir/builder.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "ops/gather.h"
#include "ops/scan.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// Returns the words of the mask, and the counts before each chunk of them.
Values pack_mask(GraphBuilder& g, const Value& x) {
  const Expr size = product(x.shape());
  const Value bits = g.declare("bits", DType::U64, {ceil_div(size, kMaskWord)});
  const Value counts = g.declare("counts", DType::I64, {ceil_div(size, kMaskChunkBits) + 1});
  Builder b;
  const Expr total = b.cell("total", 0);
  b.loop("word", bits.shape()[0], LoopMark::Serial, [&](const Expr& word) {
    b.when(eq(word % kMaskChunk, 0), [&] { b.set(counts({word / kMaskChunk}), total); });
    b.set(bits({word}), 0);
    b.loop("bit", min(size - word * kMaskWord, kMaskWord), LoopMark::Serial, [&](const Expr& bit) {
      const Expr is_kept = b.let("is_kept", cast(DType::Bool, x(delinearize(word * kMaskWord + bit, x.shape()))));
      b.set(bits({word}), bits({word}) | (cast(DType::U64, is_kept) << cast(DType::U64, bit)));
      b.set(total, total + cast(DType::I64, is_kept));
    });
  });
  b.set(counts({counts.shape()[0] - 1}), total);

  const std::vector<Loop> axes = make_loops("i", x.shape());
  add_routine(g, "pack_mask", {bits, counts}, {}, b.finish(),
              {routines::PackMask{axes, cast(DType::Bool, x(vars_of(axes))), address(bits.buffer, {0}),
                                  address(counts.buffer, {0})}});
  return {bits, counts};
}

/// Each result of the routine has the position in its run on the axis `along`.
Stage compaction_stage(const std::string& name, const routines::Compact& routine, size_t along) {
  std::vector<Loop> loops = routine.axes;
  for (Loop& loop : loops) loop.mark = LoopMark::Serial;
  const Expr position = linearize(vars_of(loops), extents_of(loops));
  const Expr word = load(routine.words->buffer, {position / kMaskWord});
  Builder b;
  const Expr next = b.cell("next", load(routine.counts->buffer, {0}));
  b.add(nest(loops, b.capture([&] {
    b.when(ne((word >> cast(DType::U64, position % kMaskWord)) & 1, 0), [&] {
      for (size_t i = 0; i < routine.results.size(); ++i) {
        const Expr& start = routine.results[i];
        b.store(start->buffer, replaced(start->args, static_cast<int>(along), next), routine.values[i]);
      }
      b.set(next, next + 1);
    });
  })));
  return {.name = name, .body = b.finish(), .routine = std::make_shared<const Routine>(Routine{routine})};
}

int64_t count_nonzero(const Tensor& tensor) {
  int64_t count = 0;
  for (int64_t i = 0; i < tensor.count(); ++i)
    count += is_float(tensor.dtype) ? tensor.get(i).f != 0 : tensor.get(i).i != 0;
  return count;
}

}  // namespace

Value nonzero(GraphBuilder& g, const Value& x) {
  require_comparable(x);
  const Values mask = pack_mask(g, x);
  const Expr size = g.facts().simplify(product(x.shape()));
  const Expr counted = mask[1]({mask[1].shape()[0] - 1});
  const Expr count = x.constant        ? count_nonzero(*x.constant)
                     : is_int(size, 0) ? 0
                                       : g.bind_size("count", counted, size);
  if (x.constant)
    g.bind("is_valid", g.checked(eq(counted, count), 0, "a hook changed the count of a constant mask"), Sort::Data);
  const Value result = g.declare("nonzero", DType::I64, {x.rank(), count});
  routines::Compact routine{.axes = make_loops("i", x.shape()),
                            .words = address(mask[0].buffer, {0}),
                            .counts = address(mask[1].buffer, {0})};
  routine.values = vars_of(routine.axes);
  for (int axis = 0; axis < x.rank(); ++axis) routine.results.push_back(address(result.buffer, {axis, 0}));
  g.add_loops({"nonzero", {Trait::Coordinates}}, {result}, {{compaction_stage("nonzero", routine, 1)}, {}});
  return result;
}

Values mask_indices(GraphBuilder& g, const Value& x, const Value& mask, int64_t axis) {
  Expr fits = axis + mask.rank() <= x.rank();
  for (int i = 0; i < mask.rank() && !is_int(fits, 0); ++i) fits = fits & eq(mask.shape()[i], x.shape()[axis + i]);
  g.require(fits, "a mask of shape {} does not fit {} from axis {} on", {mask.shape(), x.shape(), Expr(axis)});
  const Value coordinates = nonzero(g, mask);
  Values rows;
  for (int row = 0; row < mask.rank(); ++row)
    rows.push_back(
        g.compute("coordinate", {coordinates.shape()[1]}, [&](Indices i) { return coordinates({row, i[0]}); }));
  return rows;
}

Value masked_select(GraphBuilder& g, const Value& x, const Value& mask) {
  const Exprs shape = broadcast_shapes(g, x.shape(), mask.shape());
  const Value kept = nonzero(
      g, g.compute("expand", shape, [&](Indices i) { return mask(broadcast_indices(g, mask.shape(), shape, i)); }));
  return g.compute("masked_select", {kept.shape()[1]}, [&](Indices i) {
    Exprs at;
    for (size_t axis = 0; axis < shape.size(); ++axis) at.push_back(kept({axis, i[0]}));
    return x(broadcast_indices(g, x.shape(), shape, at));
  });
}

Value compress(GraphBuilder& g, const Value& x, const Value& condition, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  g.require(condition.rank() == 1 ? condition.shape()[0] <= x.shape()[along] : false,
            "a condition of shape {} does not fit axis {} of {}", {condition.shape(), along, x.shape()});
  return take(g, x, mask_indices(g, condition, condition, 0)[0], along);
}

Value repeat_slices(GraphBuilder& g, const Value& x, const Value& counts, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  const Expr& size = x.shape()[along];
  if (!is_integer(counts.dtype())) fail("the counts must be integers, but they are {}", str(counts.dtype()));
  if (counts.rank() <= 1 && is_int(product(counts.shape()), 1)) {
    const Expr times = g.to_index(cast(DType::I64, g.element(counts, 0)));
    g.require((times >= 0) & (cast(DType::F64, times) * cast(DType::F64, size) <= static_cast<double>(kMaxSize)),
              "cannot repeat {} slices {} times", {size, times});
    return g.compute("repeat", replaced(x.shape(), along, size * times),
                     [&](Indices i) { return x(replaced(i, along, i[along] / times)); });
  }
  require_broadcastable(g, counts, {size});
  // A negative count, like a sum that is too large, makes the total too large.
  const auto saturated = [](const Expr& e) { return min(e, Expr(DType::U64, {.i = kMaxSize + 1})); };
  const Value steps = g.compute("counts", {size + 1}, [&](Indices i) {
    const Expr count = counts(broadcast_indices(g, counts.shape(), {size}, {i[0] - 1}));
    return if_else(i[0] > 0, saturated(cast(DType::U64, count)), number(DType::U64, 0));
  });
  Reducer sum = *Reducer::of(Op::Add, DType::U64);
  sum.combined[0] = saturated(sum.combined[0]);
  const Value starts = associative_scan(g, {steps}, std::make_shared<const Reducer>(sum), 0, false)[0];
  const auto start = [&](const Expr& slice) { return cast(DType::I64, starts({slice})); };
  const Expr total =
      g.bind("count", g.checked(start(size) <= kMaxSize, start(size), "a count is negative, or their sum is too large"),
             Sort::Size);

  const Value sources = g.declare("sources", DType::I64, {total});
  const Loop slice{variable("slice"), size};
  const Loop copy{variable("copy"), start(slice.var + 1) - start(slice.var), LoopMark::Serial};
  g.add_loops("repeat", {sources},
              {{{"sources", {slice, copy}, {}, store(sources.buffer, {start(slice.var) + copy.var}, slice.var)}}, {}});
  return g.compute("repeat", replaced(x.shape(), along, total),
                   [&](Indices i) { return x(replaced(i, along, sources({i[along]}))); });
}

std::optional<Stage> as_compaction(const Compute& compute, const Buffer& result, const routines::Compact& coordinates,
                                   const Facts& facts) {
  const auto is_long = [](const Loop& axis) { return !is_int(axis.extent, 1); };
  const auto along = std::ranges::find_if(compute.axes, is_long);
  if (!compute.reduction.empty() || std::ranges::count_if(compute.axes, is_long) != 1 || coordinates.results.empty())
    return std::nullopt;
  const Buffer& source = coordinates.results[0]->buffer;
  const Expr value = rewrite(compute.value, [&](const Expr& e) {
    const bool is_own = e->buffer == source && e[1].is(along->var) && as_int(e[0]) >= 0 &&
                        as_int(e[0]) < std::ssize(coordinates.values);
    return is_own ? coordinates.values[e[0]->value.i] : e;
  });
  if (uses_any(value, vars_of(compute.axes)) || reads_buffer(value, source) ||
      !facts.proves_equal(along->extent, source->shape[1]))
    return std::nullopt;
  routines::Compact routine = coordinates;
  routine.values = {value};
  routine.results = {address(result, Exprs(compute.axes.size(), 0))};
  return compaction_stage(result->name, routine, along - compute.axes.begin());
}

std::span<const TableRow> compaction_rows() {
  static constexpr TableRow kRows[] = {
      row<compress>("compress"), row<mask_indices>("mask_indices"),   row<masked_select>("masked_select"),
      row<nonzero>("nonzero"),   row<repeat_slices>("repeat_slices"),
  };
  return kRows;
}

}  // namespace treadle::ops
