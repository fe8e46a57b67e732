// Each axis is resized by itself, through small tables of source positions and weights.

#include "ops/resize.h"

#include <algorithm>
#include <numbers>

#include "ops/elementwise.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

using Filter = Resampling::Filter;
using Grid = Resampling::Grid;

constexpr double kLanczosLobes = 3;

Expr real(const Expr& e) { return cast(DType::F64, e); }
Expr floor(const Expr& e) { return apply(Op::Floor, {e}); }
Expr scale_of(const ResizedAxis& to, const Expr& length) {
  return to.scale ? real(to.scale) : real(to.size) / real(length);
}

/// Where an element of the result lies on an axis of this length.
Expr source_of(const Expr& index, const ResizedAxis& to, const Expr& length, const Resampling& how) {
  // The nearest element is found in the scale's own precision, in which 3 / 0.6f is the 5 that it was meant to be.
  const auto unscaled = [&](const Expr& x) {
    if (!to.scale) return x * real(length) / real(to.size);
    return how.filter == Filter::Nearest ? real(cast(to.scale->dtype, x) / to.scale) : x / real(to.scale);
  };
  const Expr x = real(index);
  Expr centred = unscaled(x + 0.5) - 0.5;
  const Expr last = real(length - 1);
  const Expr spread = x * last / real(to.size - 1);
  switch (how.grid) {
    case Grid::HalfPixel: return centred;
    case Grid::HalfPixelSymmetric: return centred + (real(length) - real(to.size) / scale_of(to, length)) * 0.5;
    case Grid::PytorchHalfPixel: return select(to.size > 1, centred, 0.0);
    case Grid::AlignCorners: return select(to.size > 1, spread, 0.0);
    case Grid::Asymmetric: return unscaled(x);
    // An axis that keeps its scale is left alone.
    case Grid::Shifted: return select(eq(scale_of(to, length), 1.0), x, unscaled(x + 0.5));
    default: return real(to.start) * last + (real(to.end) - real(to.start)) * select(to.size > 1, spread, last * 0.5);
  }
}

Expr rounded(const Expr& x, Resampling::Rounding rounding, const Expr& scale) {
  using Rounding = Resampling::Rounding;
  if (rounding == Rounding::UpIfShrinking) return select(scale < 1.0, apply(Op::Ceil, {x}), floor(x));
  if (rounding == Rounding::Floor || rounding == Rounding::HalfUp)
    return floor(rounding == Rounding::Floor ? x : x + 0.5);
  return apply(Op::Ceil, {rounding == Rounding::Ceil ? x : x - 0.5});
}

}  // namespace

Expr filter_at(const Expr& distance, const Resampling& how) {
  const Expr d = apply(Op::Abs, {distance});
  if (how.filter == Filter::Linear) return max(1.0 - d, 0.0);
  if (how.filter == Filter::Lanczos) {
    const auto sinc = [](const Expr& x) { return apply(Op::Sin, {x * std::numbers::pi}) / (x * std::numbers::pi); };
    return select(eq(d, 0.0), 1.0, select(d < kLanczosLobes, sinc(d) * sinc(d / kLanczosLobes), 0.0));
  }
  const double a = how.cubic_slope;
  return select(d <= 1.0, (d * (a + 2) - (a + 3)) * d * d + 1.0,
                select(d < 2.0, (((d - 5.0) * d + 8.0) * d - 4.0) * a, 0.0));
}

namespace {

Expr inside(const Expr& position, const Expr& length) { return clamp(cast(DType::I64, position), 0, length - 1); }

/// For a filter that interpolates. Each table is (taps, size).
struct Taps {
  Value picks;
  Value weights;
  Value is_in_window;  ///< Whether the tap is on the axis and within the filter's support, which is open to the left.
};

Taps taps_of(GraphBuilder& g, const Expr& length, const ResizedAxis& to, const Resampling& how, DType dtype) {
  const auto source = [&](const Expr& index) { return source_of(index, to, length, how); };
  const Expr shrink = how.antialiases ? select(to.size > 0, min(scale_of(to, length), 1.0), 1.0) : 1.0;
  const Expr support = (how.filter == Filter::Linear  ? 1.0
                        : how.filter == Filter::Cubic ? 2.0
                                                      : kLanczosLobes) /
                       shrink;
  const Expr reach = g.to_index(cast(DType::I64, apply(Op::Ceil, {support})));
  const Exprs taps = {reach * 2, to.size};
  const auto position = [&](Indices i) { return floor(source(i[1])) + real(i[0] + 1 - reach); };
  const auto is_on_axis = [&](Indices i) { return (position(i) >= 0.0) & (position(i) < real(length)); };
  const auto weight = [&](Indices i) {
    const Expr is_used = how.excludes_outside ? is_on_axis(i) : true;
    return select(is_used, filter_at((position(i) - source(i[1])) * shrink, how), 0.0);
  };
  const Value totals = g.reduce("resize_table", {to.size}, Op::Add, {taps[0]},
                                [&](Indices i, Indices k) { return weight(joined(k, i)); });
  const bool normalizes = how.antialiases || how.excludes_outside;
  const Value weights = table(g, "resize_table", taps, [&](Indices i) {
    return cast(dtype, normalizes ? weight(i) / totals({i[1]}) : weight(i));
  });
  const Value picks = table(g, "resize_table", taps, [&](Indices i) { return inside(position(i), length); });
  return {picks, weights, table(g, "resize_table", taps, [&](Indices i) {
            const Expr distance = position(i) - source(i[1]);
            return is_on_axis(i) & (distance > -support) & (distance <= support);
          })};
}

/// The members of `Taps` for Pillow's filters, with float64 weights. `scale` is as in `ResizedAxis`.
Values antialiasing_taps(GraphBuilder& g, const Expr& length, const Expr& size, const Expr& scale, Filter filter) {
  const Resampling how{.filter = filter, .cubic_slope = -0.5, .excludes_outside = true, .antialiases = true};
  const Taps taps = taps_of(g, length, {.size = size, .scale = scale}, how, DType::F64);
  return {taps.picks, taps.weights, taps.is_in_window};
}

Value resize_axis(GraphBuilder& g, const Value& x, const ResizedAxis& to, const Resampling& how) {
  const Expr& length = x.shape()[to.axis];
  g.require((length > 0) | eq(to.size, 0), "cannot resize the empty axis {} of {}", {to.axis, x.shape()});
  const Exprs shape = replaced(x.shape(), to.axis, to.size);
  if (how.filter == Filter::Nearest) {
    const Value picks = table(g, "resize_table", {to.size}, [&](Indices i) {
      return inside(rounded(source_of(i[0], to, length, how), how.rounding, scale_of(to, length)), length);
    });
    return g.compute("resize", shape, [&](Indices i) { return x(replaced(i, to.axis, picks({i[to.axis]}))); });
  }

  const Taps tables = taps_of(g, length, to, how, x.dtype());
  const Exprs& taps = tables.picks.shape();
  const auto term = [&](Indices i, Indices k) {
    return tables.weights({k[0], i[to.axis]}) * x(replaced(i, to.axis, tables.picks({k[0], i[to.axis]})));
  };
  if (as_int(taps[0]).value_or(kMaxSize) > 4) return g.reduce("resize", shape, Op::Add, {taps[0]}, term);
  return g.compute("resize", shape, [&](Indices i) {
    Expr sum = term(i, {0});
    for (int64_t tap = 1; tap < *as_int(taps[0]); ++tap) sum = sum + term(i, {tap});
    return sum;
  });
}

}  // namespace

Value resize(GraphBuilder& g, const Value& x, const std::vector<ResizedAxis>& axes, const Resampling& how) {
  const bool interpolates = how.filter != Filter::Nearest;
  if (interpolates) require_numeric(x);
  const DType dtype = x.dtype();
  Value result =
      interpolates
          ? astype(g, x, size_of(dtype) == 8 || (is_integer(dtype) && size_of(dtype) == 4) ? DType::F64 : DType::F32)
          : x;
  // Along the last axis elements are picked one by one, so that goes first if the others grow.
  std::vector<ResizedAxis> in_order = axes;
  const auto shrinks = [&](const ResizedAxis& to) { return g.facts().proves(to.size < x.shape()[to.axis]); };
  if (std::ranges::none_of(axes, shrinks)) std::ranges::sort(in_order, std::greater(), &ResizedAxis::axis);
  for (const ResizedAxis& to : in_order) {
    const Expr is_same =
        eq(to.size, x.shape()[to.axis]) & (to.scale ? eq(to.scale, 1.0) : true) & eq(to.start, 0.0) & eq(to.end, 1.0);
    if (!g.facts().proves(is_same)) result = resize_axis(g, result, to, how);
  }
  if (result.dtype() == dtype && how.grid != Grid::Crop) return result;
  return g.compute("resize", result.shape(), [&](Indices i) {
    Expr value = result(i);
    if (interpolates && is_integer(dtype))
      value = clamp(apply(Op::Round, {value}), cast(value->dtype, {dtype, lowest(dtype)}),
                    cast(value->dtype, {dtype, highest(dtype)}));
    value = cast(dtype, value);
    for (const ResizedAxis& to : how.grid == Grid::Crop ? axes : std::vector<ResizedAxis>()) {
      const Expr source = source_of(i[to.axis], to, x.shape()[to.axis], how);
      value = select((source < 0.0) | (source > real(x.shape()[to.axis] - 1)), number(dtype, how.outside_value), value);
    }
    return value;
  });
}

std::span<const TableRow> resize_rows() {
  static constexpr TableRow kRows[] = {row<antialiasing_taps>("antialiasing_taps")};
  return kRows;
}

}  // namespace treadle::ops
