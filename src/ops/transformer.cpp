#include "ops/transformer.h"

#include <algorithm>

#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace treadle::ops {

Value split_heads(GraphBuilder& g, const Value& x, const Expr& heads) {
  require_rank(x, 3);
  g.require((heads > 0) & eq(x.shape()[2] % heads, 0), "cannot split {} into {} heads", {x.shape(), heads});
  return transpose(g, reshape(g, x, {x.shape()[0], x.shape()[1], heads, x.shape()[2] / heads}), {0, 2, 1, 3});
}

Value join_heads(GraphBuilder& g, const Value& x) {
  const Exprs& shape = x.shape();
  return reshape(g, transpose(g, x, {0, 2, 1, 3}), {shape[0], shape[2], shape[1] * shape[3]});
}

Value repeat_heads(GraphBuilder& g, const Value& x, const Expr& heads) {
  require_rank(x, 4);
  const Expr& own = x.shape()[1];
  if (g.facts().proves_equal(own, heads)) return x;
  g.require((own > 0) & eq(heads % own, 0), "{} heads cannot share those of {}", {heads, x.shape()});
  const Expr share = g.facts().simplify(heads / own);
  return g.compute("repeat_heads", replaced(x.shape(), 1, heads),
                   [&](Indices i) { return x(replaced(i, 1, i[1] / share)); });
}

Value attention_scores(GraphBuilder& g, const Value& queries, const Value& keys, std::optional<double> scale) {
  require_rank(queries, 4);
  require_float(queries);
  const DType working = accumulator_type(queries.dtype());
  const Value products =
      matmul(g, queries, transpose(g, repeat_heads(g, keys, queries.shape()[1]), {0, 1, 3, 2}), working);
  const Expr factor = scale ? Expr(*scale) : 1.0 / apply(Op::Sqrt, {cast(DType::F64, queries.shape()[3])});
  return elementwise(g, "scale", {products}, [&](const Exprs& e) { return e[0] * cast(working, factor); });
}

Value soft_cap(GraphBuilder& g, const Value& x, double cap) {
  return cap <= 0 ? x
                  : float_function(g, "soft_cap", x, [&](const Expr& e) { return apply(Op::Tanh, {e / cap}) * cap; });
}

Value as_bias(GraphBuilder& g, const Value& mask, DType dtype) {
  if (mask.dtype() != DType::Bool) return astype(g, mask, dtype);
  return elementwise(g, "mask", {mask},
                     [&](const Exprs& e) { return select(e[0], number(dtype, 0), identity_of(Op::Max, dtype)); });
}

Value visibility_bias(GraphBuilder& g, const Value& scores, const Visibility& v) {
  if (v.back < 0 && v.ahead < 0 && !v.keys) return {};
  const Exprs& shape = scores.shape();
  const bool is_shared = !v.keys && !v.first(variable("batch"))->has_load;
  return g.compute("visibility", {is_shared ? 1 : shape[0], 1, shape[2], shape[3]}, [&](Indices i) {
    const Expr distance = v.first(i[0]) + i[2] - i[3];
    Expr sees = v.keys ? i[3] < v.keys(i[0]) : true;
    if (v.back >= 0) sees = sees & (distance <= std::min(v.back, kMaxSize));
    if (v.ahead >= 0) sees = sees & (distance >= -std::min(v.ahead, kMaxSize));
    return select(sees, number(scores.dtype(), 0), identity_of(Op::Max, scores.dtype()));
  });
}

Value zero_hidden_rows(GraphBuilder& g, const Value& x, const Value& bias) {
  if (!bias) return x;
  const Value peaks = bias.rank() == 0 ? bias : reduce(g, Op::Max, bias, {-1}, true);
  return elementwise(g, "unless_hidden", {x, peaks},
                     [&](const Exprs& e) { return select(eq(e[1], identity_of(Op::Max, bias.dtype())), 0.0, e[0]); });
}

Value rotate(GraphBuilder& g, const Value& x, const Value& cosines, const Value& sines, bool pairs_neighbours) {
  require_rank(x, 4);
  require_rank(cosines, 3);
  require_float(x);
  require_shape(g, sines, cosines.shape());
  const Expr& pairs = cosines.shape()[2];
  const Exprs angles = {x.shape()[0], x.shape()[2], pairs};
  require_broadcastable(g, cosines, angles);
  g.require(pairs * 2 <= x.shape()[3], "cannot turn {} pairs of each head of {}", {pairs, x.shape()});
  const DType working = accumulator_type(x.dtype());
  const auto turned = [&](Indices i, const Expr& pair, const Expr& partner, const Expr& sign) {
    const Exprs at = broadcast_indices(g, cosines.shape(), angles, {i[0], i[2], pair});
    return cast(x.dtype(),
                cast(working, x(i)) * cast(working, cosines(at)) +
                    cast(working, x(replaced(i, 3, partner))) * cast(working, sines(at)) * cast(working, sign));
  };
  return table(g, "rotate", x.shape(), [&](Indices i) {
    const Expr& d = i[3];
    const Expr value = pairs_neighbours
                           ? turned(i, d / 2, d + 1 - d % 2 * 2, d % 2 * 2 - 1)
                           : if_else(d < pairs, turned(i, d, d + pairs, -1), turned(i, d - pairs, d - pairs, 1));
    return if_else(d < pairs * 2, value, x(i));
  });
}

}  // namespace treadle::ops
