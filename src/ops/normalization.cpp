#include "ops/normalization.h"

#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace treadle::ops {
namespace {

Value minus_maximum(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value wide = widened(g, x);
  return subtract(g, wide, reduce(g, Op::Max, wide, axes, true));
}

Value inverse_deviation(GraphBuilder& g, const Value& variance, double epsilon) {
  return elementwise(g, "rsqrt", {variance}, [&](const Exprs& e) { return 1.0 / apply(Op::Sqrt, {e[0] + epsilon}); });
}

}  // namespace

Value softmax(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value powers = primitive(g, "exp", Op::Exp, {minus_maximum(g, x, axes)});
  return astype(g, primitive(g, "softmax", Op::Mul, {powers, reciprocal(g, reduce(g, Op::Add, powers, axes, true))}),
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
      elementwise(g, "log", {maxima, rest}, [](const Exprs& e) { return log1p(e[0] - 1.0 + e[1]); });
  return astype(g, subtract(g, shifted, log_total), x.dtype());
}

Values layer_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, int64_t axis,
                  double epsilon) {
  require_same_dtype({x, scale, bias});
  require_broadcastable(g, scale, x.shape());
  if (bias) require_broadcastable(g, bias, x.shape());
  const Ints axes = axis_range(normalize_axis(axis, x.rank()), x.rank());
  const Value wide = widened(g, x);
  // Measuring from a row's first element keeps the deviations exact when the mean is much larger than they are.
  const auto first_of_row = [&](Exprs i) {
    for (int64_t within : axes) i[within] = 0;
    return wide(i);
  };
  const Value offsets = g.compute("subtract", x.shape(), [&](Indices i) { return wide(i) - first_of_row(i); });
  const Value mean_offset = mean(g, offsets, axes, true);
  const Value average = g.compute("add", mean_offset.shape(), [&](Indices i) {
    return if_else(product(x.shape()) > 0, first_of_row(i) + mean_offset(i), mean_offset(i));
  });
  const Value centred = subtract(g, offsets, mean_offset);
  const Value inverse = inverse_deviation(g, mean(g, multiply(g, centred, centred), axes, true), epsilon);
  Value result = multiply(g, multiply(g, centred, inverse), widened(g, scale));
  if (bias) result = add(g, result, widened(g, bias));
  return {astype(g, result, x.dtype()), average, inverse};
}

Values rms_norm(GraphBuilder& g, const Value& x, const Value& scale, int64_t axis, double epsilon) {
  require_broadcastable(g, scale, x.shape());
  const Value wide = widened(g, x);
  const Ints axes = axis_range(normalize_axis(axis, x.rank()), x.rank());
  const Value inverse = inverse_deviation(g, mean(g, multiply(g, wide, wide), axes, true), epsilon);
  return {multiply(g, astype(g, astype(g, multiply(g, wide, inverse), x.dtype()), scale.dtype()), scale), inverse};
}

Values moments(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value wide = widened(g, x);
  const Value average = mean(g, wide, axes, true);
  const Value squares =
      elementwise(g, "square", {wide, average}, [](const Exprs& e) { return (e[0] - e[1]) * (e[0] - e[1]); });
  return {average, mean(g, squares, axes, true)};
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
  // Each channel's moments come first, so that the sums can follow either layout.
  const Values own = moments(g, x, axis_range(2, x.rank()));
  const DType working = own[0].dtype();
  const auto by_group = [&](const std::function<Expr(Indices i, Indices channel)>& term) {
    const Value sums = g.reduce("sum", {x.shape()[0], groups}, Op::Add, {size}, [&](Indices i, Indices k) {
      return term(i, joined({i[0], i[1] * size + k[0]}, Exprs(x.rank() - 2, 0)));
    });
    return elementwise(g, "mean", {sums}, [&](const Exprs& e) { return e[0] / cast(working, size); });
  };
  const Value average = by_group([&](Indices, Indices channel) { return own[0](channel); });
  const Value inverse = inverse_deviation(g, by_group([&](Indices i, Indices channel) {
                                            const Expr gap = own[0](channel) - average(i);
                                            return own[1](channel) + gap * gap;
                                          }),
                                          epsilon);
  const auto parameter = [&](const Value& p, const Expr& c) {
    return cast(working, p({select(eq(p.shape()[0], channels), c, c / size)}));
  };
  const Exprs planes = part(x.shape(), 0, 2);
  const Value centre = table(g, "centre", planes, [&](Indices i) { return average({i[0], i[1] / size}); });
  const Value factor =
      table(g, "factor", planes, [&](Indices i) { return inverse({i[0], i[1] / size}) * parameter(scale, i[1]); });
  const Value shift = table(g, "shift", {channels}, [&](Indices i) { return parameter(bias, i[0]); });
  return g.compute("group_norm", x.shape(), [&](Indices i) {
    return cast(x.dtype(), (cast(working, x(i)) - centre(part(i, 0, 2))) * factor(part(i, 0, 2)) + shift({i[1]}));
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

}  // namespace treadle::ops
