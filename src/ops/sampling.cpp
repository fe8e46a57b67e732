#include "ops/sampling.h"

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

using Filter = Resampling::Filter;

Expr floor(const Expr& e) { return apply(Op::Floor, {e}); }

struct Sampler {
  Filter filter = Filter::Linear;
  Border border = Border::Zeros;
  bool aligns_corners = false;

  int taps() const { return filter == Filter::Nearest ? 1 : filter == Filter::Linear ? 2 : 4; }

  Expr within_border(const Expr& x, const Expr& length) const {
    if (border == Border::Zeros) return x;
    const Expr last = cast(x->dtype, length - 1);
    if (border == Border::Edge) return clamp(x, 0.0, last);
    const double margin = aligns_corners ? 0 : 0.5;
    const Expr period = max((last + 2 * margin) * 2.0, 1.0);
    const Expr distance = apply(Op::Abs, {x + margin});
    const Expr phase = distance - floor(distance / period) * period;
    return clamp(min(phase, period - phase) - margin, 0.0, last);
  }

  /// The result is (N, C, places...). `coordinate` takes (N, places...) and an axis, and gives it in pixels.
  Value run(GraphBuilder& g, const Value& x, const Exprs& places,
            const std::function<Expr(Indices, int)>& coordinate) const {
    const Exprs shape = joined(joined({x.shape()[0]}, places), {taps()});
    Values picks;
    Values weights;
    for (int axis = 0; axis < x.rank() - 2; ++axis) {
      const Expr& length = x.shape()[axis + 2];
      const auto centre = [&](Indices i) {
        const Expr at = coordinate(part(i, 0, -1), axis);
        return filter == Filter::Cubic ? at : within_border(at, length);
      };
      const auto position = [&](Indices i) {
        const Expr at = centre(i);
        return filter == Filter::Nearest ? apply(Op::Round, {at})
                                         : floor(at) + cast(at->dtype, i.back() + (1 - (taps() / 2)));
      };
      // What lies outside, or is not a number, is marked with -1.
      picks.push_back(table(g, "sample_table", shape, [&](Indices i) {
        const Expr at = filter == Filter::Cubic ? within_border(position(i), length) : position(i);
        return select((at >= 0.0) & (at < cast(at->dtype, length)), min(cast(DType::I64, at), length - 1), -1);
      }));
      if (filter != Filter::Nearest)
        weights.push_back(table(g, "sample_table", shape,
                                [&](Indices i) { return filter_at(position(i) - centre(i), {.filter = filter}); }));
    }
    const auto term = [&](Indices i, Indices k) {
      const auto entry = [&](size_t axis) { return joined(joined({i[0]}, part(i, 2)), {k[axis]}); };
      Exprs at = {i[0], i[1]};
      Expr inside = true;
      for (size_t axis = 0; axis < picks.size(); ++axis)
        inside = inside & (at.emplace_back(picks[axis](entry(axis))) >= 0);
      Expr value = x(at);
      for (size_t axis = 0; axis < weights.size(); ++axis)
        value = cast(weights[axis].dtype(), value) * weights[axis](entry(axis));
      return if_else(inside, value, number(value->dtype, 0));
    };
    const Exprs result = joined(part(x.shape(), 0, 2), places);
    if (filter == Filter::Nearest)
      return g.compute("sample", result, [&](Indices i) { return term(i, Exprs(picks.size(), 0)); });
    return astype(g, g.reduce("sample", result, Op::Add, Exprs(picks.size(), taps()), term), x.dtype());
  }
};

}  // namespace

Value grid_sample(GraphBuilder& g, const Value& x, const Value& grid, Filter filter, Border border,
                  bool aligns_corners) {
  require_rank_at_least(x, 3);
  require_rank(grid, x.rank());
  require_float(grid);
  const int axes = x.rank() - 2;
  const Exprs places = part(grid.shape(), 1, -1);
  require_shape(g, grid, joined(joined({x.shape()[0]}, places), {axes}));
  const DType working = x.dtype() == DType::F64 ? DType::F64 : accumulator_type(grid.dtype());
  return Sampler{filter, border, aligns_corners}.run(g, x, places, [&](Indices i, int axis) {
    const Expr share = cast(working, grid(joined(i, {axes - 1 - axis}))) + 1.0;
    const Expr length = cast(working, x.shape()[axis + 2]);
    return aligns_corners ? share / 2.0 * (length - 1.0) : (share * length - 1.0) / 2.0;
  });
}

Value affine_grid(GraphBuilder& g, const Value& theta, const Exprs& sizes, bool aligns_corners) {
  require_rank(theta, 3);
  require_float(theta);
  const int axes = static_cast<int>(sizes.size());
  require_shape(g, theta, {theta.shape()[0], axes, axes + 1});
  const DType working = accumulator_type(theta.dtype());
  return g.compute("affine_grid", joined(joined({theta.shape()[0]}, sizes), {axes}), [&](Indices i) {
    const auto entry = [&](int column) { return cast(working, theta({i[0], i.back(), column})); };
    Expr sum = entry(axes);
    for (int axis = 0; axis < axes; ++axis) {
      const Expr span = cast(working, max(sizes[axis] - (aligns_corners ? 1 : 0), 1));
      sum = sum + entry(axes - 1 - axis) * (cast(working, i[axis + 1] * 2 + 1 - sizes[axis]) / span);
    }
    return cast(theta.dtype(), sum);
  });
}

Value deform_conv(GraphBuilder& g, const Value& x, const Value& weight, const Value& offsets, const Value& bias,
                  const Value& mask, Window window, int64_t groups, int64_t offset_groups) {
  require_rank_at_least(x, 3);
  require_rank(weight, x.rank());
  require_float(x);
  require_same_dtype({x, weight, offsets, mask});
  const int axes = x.rank() - 2;
  if (offset_groups < 1 || offset_groups > kMaxSize) fail("the number of offset groups cannot be {}", offset_groups);
  window = completed(sized_by(g, window, weight.shape()), axes);
  const Exprs size = to_exprs(window.size);
  Exprs places;
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t reach = window.reach(axis);
    places.push_back(
        (x.shape()[axis + 2] + window.pads[axis] + window.pads[axis + axes] - reach) / window.strides[axis] + 1);
  }
  const Expr& images = x.shape()[0];
  const Expr taps = product(size);
  const Expr channels = g.facts().simplify(x.shape()[1] / offset_groups);
  require_shape(g, offsets, joined({images, taps * offset_groups * axes}, places));
  if (mask) require_shape(g, mask, joined({images, taps * offset_groups}, places));
  const DType working = accumulator_type(x.dtype());
  const auto tap_of = [&](const Expr& image, const Expr& tap) { return image % offset_groups * taps + tap; };
  Value samples = Sampler().run(
      g, reshape(g, x, joined({images * offset_groups, channels}, part(x.shape(), 2))), joined({taps}, places),
      [&](Indices i, int axis) {
        const Expr pixel = i[axis + 2] * window.strides[axis] - window.pads[axis] +
                           delinearize(i[1], size)[axis] * window.dilations[axis];
        return cast(working, pixel) +
               cast(working, offsets(joined({i[0] / offset_groups, tap_of(i[0], i[1]) * axes + axis}, part(i, 2))));
      });
  if (mask) {
    samples = g.compute("multiply", samples.shape(), [&](Indices i) {
      return samples(i) * mask(joined({i[0] / offset_groups, tap_of(i[0], i[2])}, part(i, 3)));
    });
  }
  const Value columns = reshape(g, samples, joined({images, x.shape()[1] * taps}, places));
  return conv(g, columns, reshape(g, weight, joined({weight.shape()[0], weight.shape()[1] * taps}, Exprs(axes, 1))),
              bias, {}, groups);
}

std::span<const TableRow> sampling_rows() {
  static constexpr TableRow kRows[] = {row<deform_conv>("deform_conv"), row<grid_sample>("grid_sample")};
  return kRows;
}

}  // namespace treadle::ops
