#include "ops/movement.h"

#include <algorithm>

#include "ir/printer.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// The indices into `from` of the element `at` of `to`. Runs of axes with equal products map on their own, so that
/// an axis which a reshape leaves alone costs no division.
Exprs reshaped_indices(const Facts& facts, const Exprs& from, const Exprs& to, Indices at) {
  const int from_rank = static_cast<int>(from.size());
  const int to_rank = static_cast<int>(to.size());
  const auto next_run = [&](int i, int j) {
    for (int i_end = i + 1; i_end <= from_rank; ++i_end) {
      const Expr count = facts.simplify(product(part(from, i, i_end)));
      for (int j_end = j; j_end <= to_rank; ++j_end) {
        if (same(count, facts.simplify(product(part(to, j, j_end))))) return std::pair(i_end, j_end);
      }
    }
    return std::pair(from_rank, to_rank);
  };
  Exprs indices;
  for (int i = 0, j = 0; i < from_rank;) {
    const auto [i_end, j_end] = next_run(i, j);
    indices = joined(indices, delinearize(linearize(part(at, j, j_end), part(to, j, j_end)), part(from, i, i_end)));
    i = i_end;
    j = j_end;
  }
  return indices;
}

Expr piece_of_concatenation(const Values& parts, const Exprs& starts, int axis, Indices at, size_t first, size_t end) {
  if (end - first == 1) return parts[first](replaced(at, axis, at[axis] - starts[first]));
  const size_t middle = (first + end) / 2;
  return if_else(at[axis] < starts[middle], piece_of_concatenation(parts, starts, axis, at, first, middle),
                 piece_of_concatenation(parts, starts, axis, at, middle, end));
}

/// Neighbouring parts of a concatenation, and their length together.
struct Run {
  Expr length;
  Value part;             ///< If there is just one.
  std::vector<Run> runs;  ///< Otherwise.
};

Run run_of(const Facts& facts, std::span<const Run> runs) {
  Expr length = 0;
  for (const Run& run : runs) length = length + run.length;
  return {facts.simplify(length), {}, {runs.begin(), runs.end()}};
}

/// Gathers many parts into a tree of runs. Finding an element takes a test for each part of a run, and a start is a sum
/// over the parts before it, so one flat run would cost the square of their count.
Run gather_runs(GraphBuilder& g, std::vector<Run> runs) {
  constexpr size_t kShortestRun = 16;  // So that runs of single columns fill cache lines.
  constexpr uint32_t kLargestLength = 8;
  while (runs.size() >= 2 * kShortestRun) {
    std::vector<Run> longer;
    for (std::span<const Run> rest = runs; !rest.empty(); rest = rest.subspan(longer.back().runs.size())) {
      Run& run =
          longer.emplace_back(run_of(g.facts(), rest.size() < 2 * kShortestRun ? rest : rest.first(kShortestRun)));
      if (run.length->size > kLargestLength) run.length = g.bind("size", run.length, Sort::Size);
    }
    runs = std::move(longer);
  }
  return run_of(g.facts(), runs);
}

/// All lengths are bound before the first run is joined, so fusion can compute each run in its place in the whole.
Value join_run(GraphBuilder& g, const Run& whole, int axis) {
  if (whole.part) return whole.part;
  Values parts;
  Exprs starts = {0};
  for (const Run& run : whole.runs) {
    parts.push_back(join_run(g, run, axis));
    starts.push_back(g.facts().simplify(starts.back() + run.length));
  }
  return g.compute({"concatenate", {Trait::Concatenation}}, replaced(parts[0].shape(), axis, whole.length),
                   [&](Indices i) { return piece_of_concatenation(parts, starts, axis, i, 0, parts.size()); });
}

Expr padded_index(const Expr& index, const Expr& size, PadMode mode) {
  if (mode == PadMode::Edge) return clamp(index, 0, size - 1);
  if (mode == PadMode::Wrap) return index % size;
  const Expr period = max(size * 2 - 2, 1);
  return min(index % period, period - index % period);
}

}  // namespace

Value reshape(GraphBuilder& g, const Value& x, Exprs shape) {
  const std::vector<Detail> details = {x.shape(), shape};
  constexpr std::string_view kMessage = "cannot reshape {} to {}";
  const Expr count = g.facts().simplify(product(x.shape()));
  Expr known = 1;
  Expr inferred = 0;
  for (const Expr& size : shape) {
    g.require(size >= -1, kMessage, details);
    known = known * select(eq(size, -1), 1, size);
    inferred = inferred + cast(DType::I64, eq(size, -1));
  }
  g.require(inferred <= 1, "cannot reshape {} to {}: only one dimension may be -1", details);
  known = g.facts().simplify(known);
  const auto [quotient, rest] = Polynomial(count).divide(Polynomial(known));
  // A division that is exact as polynomials keeps its meaning when a symbol is 0, so an empty batch still works.
  const bool is_exact = rest.terms().empty() && !is_int(known, 0) && g.facts().proves(quotient.expr() >= 0);
  if (!is_exact)
    g.require(eq(inferred, 0) | ne(known, 0), "cannot reshape {} to {}: the -1 could be any size", details);
  for (Expr& size : shape)
    size = g.facts().simplify(select(eq(size, -1), is_exact ? quotient.expr() : count / known, size));
  g.require(eq(product(shape), count), kMessage, details);
  if (g.facts().proves_equal(shape, x.shape())) return x;
  return g.compute({"reshape", {Trait::Reshape}}, shape,
                   [&](Indices i) { return x(reshaped_indices(g.facts(), x.shape(), shape, i)); });
}

Value flatten(GraphBuilder& g, const Value& x, int64_t axis) {
  const int cut = axis == x.rank() ? x.rank() : normalize_axis(axis, x.rank());
  return reshape(g, x, {product(part(x.shape(), 0, cut)), product(part(x.shape(), cut))});
}

Value squeeze(GraphBuilder& g, const Value& x, const std::optional<Ints>& axes) {
  const std::vector<bool> named = axis_mask(axes.value_or(Ints()), x.rank());
  Exprs shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr is_one = eq(x.shape()[axis], 1);
    if (axes ? named[axis] : g.facts().proves(is_one)) {
      g.require(is_one, "cannot squeeze axis {} of {}: it is not 1", {axis, x.shape()});
      continue;
    }
    if (!axes)
      g.require(ErrorKind::DynamicRank, ~is_one,
                "axis {} of {} is 1, but ranks are fixed at compile time; pin it or name the axes", {axis, x.shape()});
    shape.push_back(x.shape()[axis]);
  }
  return reshape(g, x, shape);
}

Value expand_dims(GraphBuilder& g, const Value& x, const Ints& axes) {
  Exprs shape;
  auto next = x.shape().begin();
  for (bool is_new : axis_mask(axes, x.rank() + static_cast<int>(axes.size())))
    shape.push_back(is_new ? Expr(1) : *next++);
  return reshape(g, x, shape);
}

Value transpose(GraphBuilder& g, const Value& x, const Ints& permutation) {
  if (std::ssize(permutation) != x.rank()) fail("{} is not a permutation of {} axes", str(permutation), x.rank());
  axis_mask(permutation, x.rank());
  Exprs shape;
  for (int64_t axis : permutation) shape.push_back(x.shape()[normalize_axis(axis, x.rank())]);
  return g.compute("transpose", shape, [&](Indices i) {
    Exprs at(i.size());
    for (size_t axis = 0; axis < i.size(); ++axis) at[normalize_axis(permutation[axis], x.rank())] = i[axis];
    return x(at);
  });
}

Value move_axis(GraphBuilder& g, const Value& x, int64_t from, int64_t to) {
  const int moved = normalize_axis(from, x.rank());
  Ints order = axis_range(0, x.rank());
  order.erase(order.begin() + moved);
  order.insert(order.begin() + normalize_axis(to, x.rank()), moved);
  return std::ranges::is_sorted(order) ? x : transpose(g, x, order);
}

Value flip(GraphBuilder& g, const Value& x, int64_t axis) {
  const int along = normalize_axis(axis, x.rank());
  return g.compute("flip", x.shape(),
                   [&](Indices i) { return x(replaced(i, along, x.shape()[along] - 1 - i[along])); });
}

Value expand(GraphBuilder& g, const Value& x, const Exprs& shape) {
  for (const Expr& size : shape) g.require(size >= 0, "the shape {} has a negative dimension", {shape});
  const Exprs result = broadcast_shapes(g, x.shape(), shape);
  if (g.facts().proves_equal(result, x.shape())) return x;
  return g.compute("expand", result, [&](Indices i) { return x(broadcast_indices(g, x.shape(), result, i)); });
}

Value tile(GraphBuilder& g, const Value& x, const Exprs& repeats) {
  if (repeats.size() != x.shape().size())
    fail("{} repeats were given for the shape {}", repeats.size(), str(x.shape()));
  Exprs shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Expr size = cast(DType::F64, x.shape()[axis]) * cast(DType::F64, repeats[axis]);
    g.require((repeats[axis] >= 0) & (size <= static_cast<double>(kMaxSize)), "cannot tile {} by {}",
              {x.shape(), repeats});
    shape.push_back(x.shape()[axis] * repeats[axis]);
  }
  return g.compute("tile", shape, [&](Exprs i) {
    for (int axis = 0; axis < x.rank(); ++axis) i[axis] = i[axis] % x.shape()[axis];
    return x(i);
  });
}

Value slice(GraphBuilder& g, const Value& x, const std::vector<Span>& spans) {
  Ints axes;
  for (const Span& span : spans) axes.push_back(span.axis);
  axis_mask(axes, x.rank());
  Exprs shape = x.shape();
  Exprs firsts(shape.size(), 0);
  Exprs steps(shape.size(), 1);
  for (const Span& span : spans) {
    const int axis = normalize_axis(span.axis, x.rank());
    const Expr& size = x.shape()[axis];
    g.require(ne(span.step, 0), "the step of a slice cannot be 0");
    // An open end arrives clamped to the limit on sizes, and is kept out of the result's shape.
    const auto position = [&](const Expr& index) {
      return is_int(index, -kMaxSize) ? -1 : select(index < 0, index + size, index);
    };
    const Expr forward = span.step > 0;
    const Expr first = select(forward, clamp(position(span.start), 0, size), clamp(position(span.start), 0, size - 1));
    const Expr end = select(forward, clamp(position(span.end), 0, size), clamp(position(span.end), -1, size - 1));
    shape[axis] = max(select(forward, ceil_div(end - first, span.step), ceil_div(first - end, -span.step)), 0);
    firsts[axis] = g.facts().simplify(first);
    // A step beyond the size is never taken, and must not overflow an index.
    steps[axis] = g.facts().proves(shape[axis] <= 1) ? 1 : span.step;
  }
  if (g.facts().proves_equal(shape, x.shape()) && same(steps, Exprs(steps.size(), 1))) return x;
  return g.compute("slice", shape, [&](Exprs i) {
    for (int axis = 0; axis < x.rank(); ++axis) i[axis] = firsts[axis] + i[axis] * steps[axis];
    return x(i);
  });
}

Value slice_axis(GraphBuilder& g, const Value& x, int64_t axis, const Expr& start, const Expr& end, const Expr& step) {
  return slice(g, x, {{axis, g.to_index(start), g.to_index(end), g.to_index(step)}});
}

Value slice_at(GraphBuilder& g, const Value& x, const Expr& position) {
  return g.compute("step", part(x.shape(), 1), [&](Indices i) { return x(joined({position}, i)); });
}

Values split(GraphBuilder& g, const Value& x, int64_t axis, const Exprs& sizes) {
  const int along = normalize_axis(axis, x.rank());
  Exprs starts = {0};
  Expr valid = true;
  for (const Expr& size : sizes) {
    starts.push_back(g.facts().simplify(starts.back() + size));
    valid = valid & (size >= 0);
  }
  g.require(valid & eq(starts.back(), x.shape()[along]), "cannot split axis {} of {} into {}",
            {along, x.shape(), sizes});
  Values parts;
  for (size_t p = 0; p < sizes.size(); ++p) {
    parts.push_back(g.compute("split", replaced(x.shape(), along, sizes[p]),
                              [&](Indices i) { return x(replaced(i, along, i[along] + starts[p])); }));
  }
  return parts;
}

Value concatenate(GraphBuilder& g, const Values& parts, int64_t axis) {
  if (parts.empty()) fail("there is nothing to concatenate");
  require_same_dtype(parts);
  const Exprs& model = parts[0].shape();
  const int along = normalize_axis(axis, parts[0].rank());
  std::vector<Run> filled;
  for (const Value& x : parts) {
    Expr fits = x.shape().size() == model.size();
    for (int other = 0; other < x.rank() && !is_int(fits, 0); ++other)
      fits = fits & (eq(x.shape()[other], model[other]) | (other == along));
    g.require(ErrorKind::DegenerateSize, fits, "cannot concatenate {} and {} on axis {}", {model, x.shape(), along});
    if (!is_int(x.shape()[along], 0)) filled.push_back({x.shape()[along], x});
  }
  if (filled.size() <= 1) return filled.empty() ? parts[0] : filled[0].part;
  return join_run(g, gather_runs(g, std::move(filled)), along);
}

Value pad(GraphBuilder& g, const Value& x, const Exprs& before, const Exprs& after, const Expr& fill, PadMode mode) {
  const auto is_untouched = [&](int axis) { return g.facts().proves(eq(before[axis], 0) & eq(after[axis], 0)); };
  if (std::ranges::all_of(axis_range(0, x.rank()), is_untouched)) return x;
  // Cropping comes first, so the other modes repeat what is left of the axis.
  const auto kept = [&](int axis) { return x.shape()[axis] + min(before[axis], 0) + min(after[axis], 0); };
  Exprs shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    shape.push_back(x.shape()[axis] + before[axis] + after[axis]);
    if (mode == PadMode::Constant || is_untouched(axis)) continue;
    g.require((kept(axis) > 0) | eq(shape[axis], 0), "axis {} of {} has no elements to pad with", {axis, x.shape()});
  }
  return g.compute({"pad", {Trait::Padding}}, shape, [&](Exprs i) {
    Expr inside = true;
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (is_untouched(axis)) continue;
      if (mode == PadMode::Constant) {
        i[axis] = i[axis] - before[axis];
        inside = inside & (i[axis] >= 0) & (i[axis] < x.shape()[axis]);
      } else {
        i[axis] = padded_index(i[axis] - max(before[axis], 0), kept(axis), mode) - min(before[axis], 0);
      }
    }
    return if_else(inside, x(i), fill);
  });
}

Value triangle(GraphBuilder& g, const Value& x, const Expr& diagonal, bool upper) {
  require_rank_at_least(x, 2);
  return g.compute(upper ? "triu" : "tril", x.shape(), [&](Indices i) {
    const Expr offset = i.back() - i[i.size() - 2];
    return select(upper ? offset >= diagonal : offset <= diagonal, x(i), number(x.dtype(), 0));
  });
}

std::span<const TableRow> movement_rows() {
  static constexpr TableRow kRows[] = {
      row<concatenate>("concatenate"),
      row<expand>("expand"),
      row<expand_dims>("expand_dims"),
      row<pad>("pad"),
      row<reshape>("reshape"),
      row<slice_axis>("slice"),
      row<split>("split"),
      row<squeeze>("squeeze"),
      row<tile>("tile"),
      row<transpose>("transpose"),
      row<triangle>("triangle"),
  };
  return kRows;
}

}  // namespace treadle::ops
