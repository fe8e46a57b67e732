#include "ops/normalization.h"

#include "ops/elementwise.h"
#include "ops/reduction.h"

namespace treadle::ops {
namespace {

Value widened(GraphBuilder& g, const Value& x) {
  require_float(x);
  return astype(g, x, accumulator_type(x.dtype()));
}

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
  return astype(g, multiply(g, powers, reciprocal(g, reduce(g, Op::Add, powers, axes, true))), x.dtype());
}

Value log_softmax(GraphBuilder& g, const Value& x, const Ints& axes) {
  const Value shifted = minus_maximum(g, x, axes);
  const Value total = reduce(g, Op::Add, primitive(g, "exp", Op::Exp, {shifted}), axes, true);
  return astype(g, subtract(g, shifted, primitive(g, "log", Op::Log, {total})), x.dtype());
}

Values layer_norm(GraphBuilder& g, const Value& x, const Value& scale, const Value& bias, int64_t axis,
                  double epsilon) {
  require_same_dtype({x, scale, bias});
  require_broadcastable(g, scale, x.shape());
  if (bias) require_broadcastable(g, bias, x.shape());
  const Ints axes = axis_range(normalize_axis(axis, x.rank()), x.rank());
  const Value wide = widened(g, x);
  const Value average = mean(g, wide, axes, true);
  const Value centred = subtract(g, wide, average);
  const Value inverse = inverse_deviation(g, mean(g, multiply(g, centred, centred), axes, true), epsilon);
  Value result = multiply(g, multiply(g, centred, inverse), widened(g, scale));
  if (bias) result = add(g, result, widened(g, bias));
  return {astype(g, result, x.dtype()), average, inverse};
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
