#include "ops/normalization.h"

#include <cmath>

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/scalar.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

Value minus_maximum(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value wide = widened(g, x);
  return subtract(g, wide, reduce(g, Op::Max, wide, axes, true));
}

Value inverse_deviation(GraphBuilder& g, const Value& variance, double epsilon) {
  return elementwise(g, "rsqrt", {variance}, [&](const Exprs& e) { return 1.0 / apply(Op::Sqrt, {e[0] + epsilon}); });
}

// The norms work on their input times its `range_scale`, so that squares stay in range.

/// The scale for a norm that adds `epsilon` to a mean of squares.
Value scale_for(GraphBuilder& g, const Value& x, const Ints& axes, double epsilon) {
  return range_scale(g, x, axes, std::sqrt(std::abs(epsilon)));
}

/// 1 / sqrt(variance + epsilon), where the variance and the result are of scaled elements.
Expr scaled_inverse(const Expr& variance, const Expr& scale, double epsilon) {
  // Beside huge elements the epsilon underflows, but it must still keep 0 / 0 away if they are all equal.
  const Expr scaled = scale * epsilon * scale;
  return 1.0 / apply(Op::Sqrt, {variance + (epsilon > 0 ? max(scaled, 0x1p-100) : scaled)});
}

/// The same, but the result is for the elements as they were.
Value unscaled_inverse(GraphBuilder& g, const Value& variance, const Value& scale, double epsilon) {
  return elementwise(g, "rsqrt", {variance, scale}, [&](const Exprs& e) {
    return select(eq(e[0], 0.0), 1 / std::sqrt(epsilon), scaled_inverse(e[0], e[1], epsilon) * e[1]);
  });
}

/// The statistics of scaled elements over some axes, which they keep. The mean is `pivot + offset`. Measuring from a
/// pivot among the elements keeps the deviations exact when the mean is much larger than they are.
struct Moments {
  Value scale;
  Value pivot;
  Value offset;
  Value variance;
};

/// Of a short row, the first element. In a long one that could be very many deviations away from the rest, so there it
/// is the mean of a few elements from all over.
Value choose_pivot(GraphBuilder& g, const Value& x, const Value& scale, const Ints& axes) {
  constexpr int64_t kLongestShortRow = 1024;
  Expr count = 1;
  for (int64_t axis : axes) count = count * x.shape()[normalize_axis(axis, x.rank())];
  const int samples = as_int(count).value_or(kMaxSize) <= kLongestShortRow ? 1 : 8;
  return g.compute("pivot", scale.shape(), [&](Indices i) {
    Expr sum;
    for (int sample = 0; sample < samples; ++sample) {
      Exprs at = i;
      for (int64_t axis : axes) {
        const int own = normalize_axis(axis, x.rank());
        // The middle of one of as many equal parts. Each axis takes its parts in another order.
        const int part = sample * ((2 * own) + 1) % samples;
        at[own] = samples == 1 ? 0 : x.shape()[own] * ((2 * part) + 1) / (2 * samples);
      }
      sum = sum ? sum + x(at) * scale(i) : x(at) * scale(i);
    }
    return if_else(count > 0, sum * (1.0 / samples), number(x.dtype(), 0));
  });
}

Moments moments_of(GraphBuilder& g, const Value& x, const Value& scale, const Ints& axes) {
  const Value pivot = choose_pivot(g, x, scale, axes);
  const auto gap = [](const Exprs& e) { return fma(e[0], e[1], -e[2]); };
  const Value offset = mean(g, elementwise(g, "subtract", {x, scale, pivot}, gap), axes, true);
  const Value squares = elementwise(g, "square", {x, scale, pivot, offset}, [&](const Exprs& e) {
    const Expr deviation = gap(e) - e[3];
    return deviation * deviation;
  });
  return {scale, pivot, offset, mean(g, squares, axes, true)};
}

/// Each element's scaled distance from its mean, times `factor`.
Value deviations_times(GraphBuilder& g, const Value& x, const Moments& m, const Value& factor) {
  return elementwise(g, "normalize", {x, m.scale, m.pivot, m.offset, factor},
                     [](const Exprs& e) { return (fma(e[0], e[1], -e[2]) - e[3]) * e[4]; });
}

}  // namespace

Value softmax(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value powers = primitive(g, "exp", Op::Exp, {minus_maximum(g, x, axes)});
  return astype(g,
                primitive(g, {"softmax", {Trait::Softmax}}, Op::Mul,
                          {powers, reciprocal(g, reduce(g, Op::Add, powers, axes, true))}),
                x.dtype());
}

Value log_softmax(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value shifted = minus_maximum(g, x, axes);
  const auto sum_of = [&](const char* name, const std::function<Expr(const Exprs&)>& term) {
    return reduce(g, Op::Add, elementwise(g, name, {shifted}, term), axes, true);
  };
  // The maxima each add exactly 1. Counting them apart keeps a log-probability near 0 from rounding to it.
  const Value maxima = sum_of("is_max", [](const Exprs& e) { return cast(e[0]->dtype, eq(e[0], 0.0)); });
  const Value rest = sum_of("exp", [](const Exprs& e) { return select(eq(e[0], 0.0), 0.0, apply(Op::Exp, e)); });
  const Value log_total =
      elementwise(g, "log", {maxima, rest}, [](const Exprs& e) { return scalar::log1p(e[0] - 1.0 + e[1]); });
  return astype(g, subtract(g, shifted, log_total), x.dtype());
}

Values standardize(GraphBuilder& g, const Value& x, const Ints& axes, double epsilon) {
  const Value wide = widened(g, x);
  const Moments m = moments_of(g, wide, scale_for(g, x, axes, epsilon), axes);
  const auto unscaled = [&](const char* name, const std::function<Expr(const Exprs&)>& statistic) {
    return elementwise(g, name, {m.scale, m.pivot, m.offset, m.variance},
                       [&](const Exprs& e) { return statistic(e) / e[0]; });
  };
  const Value average = unscaled("mean", [](const Exprs& e) { return e[1] + e[2]; });
  const Value variance = unscaled("variance", [](const Exprs& e) { return e[3] / e[0]; });
  const Value deviation = unscaled("sqrt", [](const Exprs& e) { return apply(Op::Sqrt, {e[3]}); });
  const Value inverse = unscaled_inverse(g, m.variance, m.scale, epsilon);
  const Value factor = elementwise(g, "rsqrt", {m.variance, m.scale},
                                   [&](const Exprs& e) { return scaled_inverse(e[0], e[1], epsilon); });
  return {deviations_times(g, wide, m, factor), average, inverse, variance, deviation};
}

Value mean_variance_norm(GraphBuilder& g, const Value& x, const Ints& axes, double epsilon) {
  const Value wide = widened(g, x);
  const Moments m = moments_of(g, wide, range_scale(g, x, axes, epsilon), axes);
  const Value factor = elementwise(g, "reciprocal", {m.variance, m.scale}, [&](const Exprs& e) {
    return 1.0 / (apply(Op::Sqrt, {e[0]}) + (epsilon > 0 ? max(e[1] * epsilon, 0x1p-50) : e[1] * epsilon));
  });
  return astype(g, deviations_times(g, wide, m, factor), x.dtype());
}

Value lp_norm(GraphBuilder& g, const Value& x, int order, const Ints& axes) {
  const Value wide = widened(g, x);
  const Value scale = range_scale(g, x, axes);
  Value length = norm(g, multiply(g, wide, scale), order, false, axes, true);
  if (order == 2) length = primitive(g, "sqrt", Op::Sqrt, {length});
  return elementwise(g, "normalize", {wide, scale, length},
                     [&](const Exprs& e) { return cast(x.dtype(), select(eq(e[2], 0.0), 0.0, e[0] * e[1] / e[2])); });
}

Values layer_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, int64_t axis,
                  double epsilon) {
  require_same_dtype({x, scale, bias});
  require_broadcastable(g, scale, x.shape());
  if (bias) require_broadcastable(g, bias, x.shape());
  const Values own = standardize(g, x, axis_range(normalize_axis(axis, x.rank()), x.rank()), epsilon);
  Value result = multiply(g, own[0], widened(g, scale));
  if (bias) result = add(g, result, widened(g, bias));
  return {astype(g, result, x.dtype()), own[1], own[2]};
}

Values rms_norm(GraphBuilder& g, const Value& x, const Value& scale, int64_t axis, double epsilon) {
  require_broadcastable(g, scale, x.shape());
  const Value wide = widened(g, x);
  const Ints axes = axis_range(normalize_axis(axis, x.rank()), x.rank());
  const Value range = scale_for(g, x, axes, epsilon);
  const Value squares = elementwise(g, "square", {wide, range}, [](const Exprs& e) {
    const Expr scaled = e[0] * e[1];
    return scaled * scaled;
  });
  const Value mean_square = mean(g, squares, axes, true);
  const Value inverse = unscaled_inverse(g, mean_square, range, epsilon);
  const Value factor = elementwise(g, "rsqrt", {mean_square, range},
                                   [&](const Exprs& e) { return scaled_inverse(e[0], e[1], epsilon); });
  const Value result = elementwise(g, "normalize", {wide, range, factor},
                                   [&](const Exprs& e) { return cast(x.dtype(), e[0] * e[1] * e[2]); });
  return {multiply(g, astype(g, result, scale.dtype()), scale), inverse};
}

Values moments(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Values own = standardize(g, x, axes, 0);
  return {own[1], own[3]};
}

Value group_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, const Expr& groups,
                 double epsilon) {
  require_rank_at_least(x, 2);
  require_rank(scale, 1);
  require_shape(g, bias, scale.shape());
  const Expr& channels = x.shape()[1];
  const bool is_per_channel = same(groups, channels);
  const Expr size = is_per_channel ? 1 : g.facts().simplify(channels / groups);
  g.require(eq(size * groups, channels) & (eq(scale.shape()[0], channels) | eq(scale.shape()[0], groups)),
            "cannot normalise {} in {} groups with a scale of shape {}", {x.shape(), groups, scale.shape()});
  const DType working = accumulator_type(x.dtype());
  const Ints pixels = axis_range(2, x.rank());
  const auto plane = [&](const Expr& image, const Expr& channel) {
    return joined({image, channel}, Exprs(pixels.size(), 0));
  };
  using Term = std::function<Expr(Indices group, Indices plane)>;
  const auto by_group = [&](const char* name, Op reducer, const Term& term) {
    return g.reduce(name, {x.shape()[0], groups}, reducer, {size},
                    [&](Indices i, Indices k) { return term(i, plane(i[0], i[1] * size + k[0])); });
  };
  const auto group_mean = [&](const Term& term) {
    return elementwise(g, "mean", {by_group("sum", Op::Add, term)},
                       [&](const Exprs& e) { return e[0] / cast(working, size); });
  };
  const auto group_of = [&](Indices i) { return Exprs{i[0], i[1] / size}; };

  // Each channel's statistics come first, so that the sums can follow either layout. A group shares one range.
  const Value own_range = scale_for(g, x, pixels, epsilon);
  const Value group_range = by_group("min", Op::Min, [&](Indices, Indices at) { return own_range(at); });
  const Value range = g.compute("scale", own_range.shape(), [&](Indices i) { return group_range(group_of(i)); });
  const Moments own = moments_of(g, widened(g, x), range, pixels);
  const auto pivot = [&](Indices group) { return own.pivot(plane(group[0], group[1] * size)); };
  const auto own_offset = [&](Indices group, Indices at) { return own.pivot(at) - pivot(group) + own.offset(at); };
  const Value offset = group_mean(own_offset);
  const Value variance = group_mean([&](Indices group, Indices at) {
    const Expr gap = own_offset(group, at) - offset(group);
    return own.variance(at) + gap * gap;
  });

  const auto parameter = [&](const Value& p, const Expr& c) {
    return cast(working, p({select(eq(p.shape()[0], channels), c, c / size)}));
  };
  const Exprs planes = part(x.shape(), 0, 2);
  const Value ranges = table(g, "scale", planes, [&](Indices i) { return group_range(group_of(i)); });
  const Value centre = table(g, "centre", planes, [&](Indices i) { return pivot(group_of(i)) + offset(group_of(i)); });
  const Value factor = table(g, "factor", planes, [&](Indices i) {
    return scaled_inverse(variance(group_of(i)), ranges(i), epsilon) * parameter(scale, i[1]);
  });
  // The shift also takes off what the centre has no digits for.
  const Value shift = table(g, "shift", planes, [&](Indices i) {
    return parameter(bias, i[1]) - (pivot(group_of(i)) - centre(i) + offset(group_of(i))) * factor(i);
  });
  return g.compute("group_norm", x.shape(), [&](Indices i) {
    const Exprs at = part(i, 0, 2);
    return cast(x.dtype(), fma(cast(working, x(i)), ranges(at), -centre(at)) * factor(at) + shift(at));
  });
}

Value log_sum_exp(GraphBuilder& g, const Value& x, const Ints& axes, bool keep_dims) {
  require_numeric(x);
  const Value wide = is_float(x.dtype()) ? widened(g, x) : astype(g, x, DType::F64);
  const Value peak = elementwise(g, "finite", {reduce(g, Op::Max, wide, axes, true)},
                                 [](const Exprs& e) { return select(eq(e[0] * 0.0, 0.0), e[0], 0.0); });
  const Value total = reduce(g, Op::Add, primitive(g, "exp", Op::Exp, {subtract(g, wide, peak)}), axes, true);
  const Value result = astype(g, add(g, primitive(g, "log", Op::Log, {total}), peak), x.dtype());
  return keep_dims ? result : squeeze(g, result, axes);
}

Value batch_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, const Value& mean,
                 const Value& variance, double epsilon) {
  require_float(x);
  require_rank_at_least(x, 2);
  const DType working = accumulator_type(x.dtype());
  const auto per_channel = [&](const Value& v) {
    g.require(v.rank() == 1 ? eq(v.shape()[0], x.shape()[1]) : false, "statistics of shape {} do not fit the input {}",
              {v.shape(), x.shape()});
    return astype(g, v, working);
  };
  const Value factor = multiply(g, per_channel(scale), inverse_deviation(g, per_channel(variance), epsilon));
  const Value shift = subtract(g, per_channel(bias), multiply(g, per_channel(mean), factor));
  return g.compute("batch_norm", x.shape(),
                   [&](Indices i) { return cast(x.dtype(), cast(working, x(i)) * factor({i[1]}) + shift({i[1]})); });
}

std::span<const TableRow> normalization_rows() {
  static constexpr TableRow kRows[] = {
      row<batch_norm>("batch_norm"),   row<group_norm>("group_norm"), row<layer_norm>("layer_norm"),
      row<log_softmax>("log_softmax"), row<moments>("moments"),       row<softmax>("softmax"),
      row<standardize>("standardize"),
  };
  return kRows;
}

}  // namespace treadle::ops
