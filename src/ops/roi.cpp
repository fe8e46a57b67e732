#include "ops/roi.h"

#include <array>

#include "ir/printer.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

Expr real(const Expr& e) { return cast(DType::F32, e); }

/// By way of int32, so that even a wild coordinate cannot overflow what is computed from it.
Expr whole(const Expr& e) { return cast(DType::I64, cast(DType::I32, clamp(e, -0x1p30, 0x1p30))); }

Expr round_ties_away(const Expr& x) {
  const Expr size = apply(Op::Abs, {x});
  const Expr below = apply(Op::Floor, {size});
  const Expr rounded = select(size - below >= 0.5, below + 1.0, below);
  return select(x < 0.0, -rounded, rounded);
}

/// The loops and operands that both ops have. Index 0 of a pair is the vertical axis.
class Regions {
 public:
  Regions(GraphBuilder& g, const Value& x, const Value& rois, const Value& images, const RoiBins& bins)
      : bins_(bins), rois_(rois), first_(images ? 0 : 1), x_(x) {
    require_float(x);
    require_float(rois);
    if (x.rank() != 4) fail("the input must have 4 dimensions, but its shape is {}", str(x.shape()));
    if (std::min(bins.height, bins.width) < 1)
      fail("the output size must be positive, but it is {} by {}", bins.height, bins.width);
    g.require(rois.rank() == 2 ? eq(rois.shape()[1], first_ + 4) : false,
              "the regions must have the shape (count, {}), not {}", {first_ + 4, rois.shape()});
    if (images)
      g.require(images.rank() == 1 ? eq(images.shape()[0], rois.shape()[0]) : false,
                "{} images are named for {} regions", {images.shape(), rois.shape()});
    // Vectors run along the channels, so those have to be innermost.
    if (!bins.channels_last) {
      const std::vector<Loop> axes = make_loops("i", x.shape());
      x_ = g.add_compute("channels_last", {.axes = axes, .value = x(vars_of(axes)), .order = channels_last_order(4)});
    }
    const int rows = bins.channels_last ? 1 : 2;
    sizes = {x.shape()[rows], x.shape()[rows + 1]};
    const Loop roi{variable("roi"), rois.shape()[0]};
    bin = {Loop{variable("ph"), bins.height}, Loop{variable("pw"), bins.width}};
    channel_ = {variable("c"), x.shape()[bins.channels_last ? 3 : 1]};
    compute.axes =
        bins.channels_last ? std::vector{roi, bin[0], bin[1], channel_} : std::vector{roi, channel_, bin[0], bin[1]};
    if (!bins.channels_last) compute.order = channels_last_order(4);
    const Expr image = cast(DType::I64, images ? images({roi.var}) : rois({roi.var, 0}));
    image_ = g.checked((image >= 0) & (image < x.shape()[0]), image,
                       "region {} is in image {}, but there are {} images", {roi.var, image, x.shape()[0]});
  }

  /// The near (0) or far (1) edge of the region, in pixels.
  Expr edge(int axis, int side) const {
    return real(rois_({compute.axes[0].var, first_ + (2 * side) + 1 - axis})) * bins_.scale;
  }
  Expr pixel(const Expr& y, const Expr& x) const {
    return x_(bins_.channels_last ? Exprs{image_, y, x, channel_.var} : Exprs{image_, channel_.var, y, x});
  }

  Compute compute;
  std::array<Expr, 2> sizes;
  std::array<Loop, 2> bin;

 private:
  RoiBins bins_;
  Value rois_;
  int first_;
  Value x_;
  Loop channel_;
  Expr image_;
};

}  // namespace

Value roi_pool(GraphBuilder& g, const Value& x, const Value& rois, const RoiBins& bins) {
  Regions r(g, x, rois, {}, bins);
  Exprs at;
  Expr is_empty = false;
  for (int axis : {0, 1}) {
    const Expr start = whole(round_ties_away(r.edge(axis, 0)));
    const Expr step = real(max(whole(round_ties_away(r.edge(axis, 1))) - start + 1, 1)) / real(r.bin[axis].extent);
    const auto bound = [&](Op rounding, const Expr& bin) {
      return clamp(whole(apply(rounding, {real(bin) * step})) + start, 0, r.sizes[axis]);
    };
    const Expr first = bound(Op::Floor, r.bin[axis].var);
    const Expr count = max(bound(Op::Ceil, r.bin[axis].var + 1) - first, 0);
    at.push_back(
        first +
        r.compute.reduction.emplace_back(Loop{variable(axis == 0 ? "rh" : "rw"), count, LoopMark::Reduction}).var);
    is_empty = is_empty | eq(count, 0);
  }
  r.compute.reducer = Op::Max;
  r.compute.value = r.pixel(at[0], at[1]);
  r.compute.init = select(is_empty, number(x.dtype(), 0), number(x.dtype(), std::numeric_limits<float>::lowest()));
  return g.add_compute("roi_pool", r.compute);
}

Value roi_align(GraphBuilder& g, const Value& x, const Value& rois, const Value& images, const RoiBins& bins,
                const RoiSampling& sampling) {
  Regions r(g, x, rois, images, bins);
  g.require((r.sizes[0] > 0) & (r.sizes[1] > 0), "the images of shape {} are empty", {x.shape()});
  // For each axis, the two pixels around a sample and their weights.
  std::array<std::array<Expr, 2>, 2> pixels;
  std::array<std::array<Expr, 2>, 2> weights;
  Expr is_inside = true;
  for (int axis : {0, 1}) {
    const Expr start = r.edge(axis, 0) - (sampling.is_aligned ? 0.5 : 0.0);
    const Expr length = r.edge(axis, 1) - (sampling.is_aligned ? 0.5 : 0.0) - start;
    const Expr step = (sampling.is_aligned ? length : max(length, 1.0)) / real(r.bin[axis].extent);
    const Expr count = sampling.ratio > 0 ? Expr(sampling.ratio) : max(whole(apply(Op::Ceil, {step})), 0);
    const Expr sample =
        r.compute.reduction.emplace_back(Loop{variable(axis == 0 ? "sy" : "sx"), count, LoopMark::Reduction}).var;
    const Expr position = start + real(r.bin[axis].var) * step + (real(sample) + 0.5) * step / real(count);
    is_inside = is_inside & (position >= -1.0) & (position <= real(r.sizes[axis]));
    const Expr last = r.sizes[axis] - 1;
    const Expr clamped = clamp(position, 0.0, real(last));
    const Expr low = clamp(cast(DType::I64, clamped), 0, last);
    pixels[axis] = {low, min(low + 1, last)};
    weights[axis] = {1.0 - (clamped - real(low)), clamped - real(low)};
  }
  const DType working = accumulator_type(x.dtype());
  Expr sample;
  for (int corner = 0; corner < 4; ++corner) {
    const Expr weight = cast(working, weights[0][corner / 2] * weights[1][corner % 2]);
    const Expr value = cast(working, r.pixel(pixels[0][corner / 2], pixels[1][corner % 2]));
    sample = !sample ? weight * value : sampling.takes_max ? max(sample, weight * value) : fma(weight, value, sample);
  }
  r.compute.reducer = sampling.takes_max ? Op::Max : Op::Add;
  r.compute.value = if_else(is_inside, sample, number(working, 0));
  const Expr samples = count_of(r.compute.reduction);
  const Value total = g.add_compute("roi_align", r.compute);
  return g.compute("roi_mean", total.shape(), [&](Indices i) {
    const Expr count = Substitution(vars_of(r.compute.axes), i)(samples);
    return cast(x.dtype(), sampling.takes_max ? select(eq(count, 0), number(working, 0), total(i))
                                              : total(i) * (1.0 / cast(working, max(count, 1))));
  });
}

std::span<const TableRow> roi_rows() {
  static constexpr TableRow kRows[] = {
      row<roi_align>("roi_align"),
      row<roi_pool>("roi_pool"),
  };
  return kRows;
}

}  // namespace treadle::ops
