#include "ops/transformer.h"

#include <algorithm>

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/reduction.h"
#include "ops/table.h"

namespace treadle::ops {
namespace {

/// `scale` may be null.
Value scaled_products(GraphBuilder& g, const Value& queries, const Value& keys, const Expr& scale) {
  require_float(queries);
  require_rank_at_least(keys, 2);
  const DType working = accumulator_type(queries.dtype());
  const Value products = matmul(g, queries, move_axis(g, keys, -1, -2), working);
  const Expr factor = scale ? scale : 1.0 / apply(Op::Sqrt, {cast(DType::F64, queries.shape().back())});
  return elementwise(g, "scale", {products}, [&](const Exprs& e) { return e[0] * cast(working, factor); });
}

Value sum_values(GraphBuilder& g, const Value& probabilities, const Value& values, const Value& logits) {
  const Value wide = astype(g, values, probabilities.dtype());
  return astype(g, logits ? masked_product(g, probabilities, wide, logits) : matmul(g, probabilities, wide),
                values.dtype());
}

/// For each row of a bias, minus infinity if all of it is, and else some other entry. Most queries see the first key
/// or their own, which saves the search.
Value some_visible_entry(GraphBuilder& g, const Value& bias) {
  const int last = bias.rank() - 1;
  const Expr& keys = bias.shape().back();
  const Expr hidden = identity_of(Op::Max, bias.dtype());
  Compute search{.axes = make_loops("i", replaced(bias.shape(), last, 1)), .reducer = Op::Max};
  const Exprs i = vars_of(search.axes);
  const auto entry = [&](const Expr& key) { return bias(replaced(i, last, key)); };
  const Expr own = last == 0 ? 0 : max(i[last - 1] + keys - bias.shape()[last - 1], 0);
  search.init = if_else(keys > 0, max(entry(0), entry(own)), hidden);
  search.reduction = {{variable("k"), select(eq(search.init, hidden), keys, 0), LoopMark::Reduction}};
  search.value = entry(search.reduction[0].var);
  return g.add_compute("max", std::move(search));
}

}  // namespace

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
  require_rank_at_least(x, 3);
  const int axis = x.rank() - 3;
  const Expr& own = x.shape()[axis];
  if (g.facts().proves_equal(own, heads)) return x;
  g.require((own > 0) & eq(heads % own, 0), "{} heads cannot share those of {}", {heads, x.shape()});
  const Expr share = g.facts().simplify(heads / own);
  return g.compute("repeat_heads", replaced(x.shape(), axis, heads),
                   [&](Indices i) { return x(replaced(i, axis, i[axis] / share)); });
}

Value attention_scores(GraphBuilder& g, const Value& queries, const Value& keys, std::optional<double> scale) {
  require_rank(queries, 4);
  require_rank(keys, 4);
  return scaled_products(g, queries, repeat_heads(g, keys, queries.shape()[1]), scale ? Expr(*scale) : Expr());
}

Value weighted_values(GraphBuilder& g, const Value& probabilities, const Value& values, const Value& logits) {
  require_rank(values, 4);
  return sum_values(g, probabilities, repeat_heads(g, values, probabilities.shape()[1]), logits);
}

Value attention(GraphBuilder& g, const Value& queries, const Value& keys, const Value& values, const Value& mask,
                bool is_causal, const Expr& scale, bool has_grouped_heads) {
  require_rank_at_least(queries, has_grouped_heads ? 3 : 2);
  const auto for_each_head = [&](const Value& x) {
    return has_grouped_heads ? repeat_heads(g, x, queries.shape().end()[-3]) : x;
  };
  const Value scores = scaled_products(g, queries, for_each_head(keys), scale);
  Value bias = mask ? as_bias(g, mask, scores.dtype()) : Value();
  if (is_causal) {
    const Value causal = visibility_bias(g, scores, {-1, 0, [](const Expr&) { return Expr(0); }});
    bias = bias ? masked_scores(g, bias, causal) : causal;
  }
  const Value logits = bias ? masked_scores(g, scores, bias) : scores;
  const Value result = sum_values(g, softmax(g, logits, {-1}), for_each_head(values), bias ? logits : Value());
  // A causal mask alone leaves each query its first key.
  return zero_hidden_rows(g, result, mask ? bias : Value());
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
  Exprs own = joined(Exprs(shape.size() - 2, 1), part(shape, -2));
  if (!is_shared) own[0] = shape[0];
  return g.compute("visibility", own, [&](Indices i) {
    const Expr distance = v.first(i[0]) + i.end()[-2] - i.back();
    Expr sees = v.keys ? i.back() < v.keys(i[0]) : true;
    if (v.back >= 0) sees = sees & (distance <= std::min(v.back, kMaxSize));
    if (v.ahead >= 0) sees = sees & (distance >= -std::min(v.ahead, kMaxSize));
    return select(sees, number(scores.dtype(), 0), identity_of(Op::Max, scores.dtype()));
  });
}

Value zero_hidden_rows(GraphBuilder& g, const Value& x, const Value& bias) {
  if (!bias) return x;
  const Value peaks = bias.rank() == 0 ? bias : some_visible_entry(g, bias);
  return elementwise(g, "unless_hidden", {x, peaks},
                     [&](const Exprs& e) { return select(eq(e[1], identity_of(Op::Max, bias.dtype())), 0.0, e[0]); });
}

Value rotary_embedding(GraphBuilder& g, const Value& x, const Value& cosines, const Value& sines,
                       bool pairs_neighbours) {
  require_rank(x, 4);
  require_rank(cosines, 3);
  require_float(x);
  require_shape(g, sines, cosines.shape());
  const Expr& pairs = cosines.shape()[2];
  const Exprs angles = {x.shape()[0], x.shape()[2], pairs};
  require_broadcastable(g, cosines, angles);
  g.require(pairs * 2 <= x.shape()[3], "cannot rotate {} pairs of each head of {}", {pairs, x.shape()});
  const DType working = accumulator_type(x.dtype());
  const auto rotated = [&](Indices i, const Expr& pair, const Expr& partner, const Expr& sign) {
    const Exprs at = broadcast_indices(g, cosines.shape(), angles, {i[0], i[2], pair});
    return cast(x.dtype(),
                cast(working, x(i)) * cast(working, cosines(at)) +
                    cast(working, x(replaced(i, 3, partner))) * cast(working, sines(at)) * cast(working, sign));
  };
  return table(g, "rotate", x.shape(), [&](Indices i) {
    const Expr& d = i[3];
    const Expr value = pairs_neighbours
                           ? rotated(i, d / 2, d + 1 - d % 2 * 2, d % 2 * 2 - 1)
                           : if_else(d < pairs, rotated(i, d, d + pairs, -1), rotated(i, d - pairs, d - pairs, 1));
    return if_else(d < pairs * 2, value, x(i));
  });
}

std::span<const TableRow> transformer_rows() {
  static constexpr TableRow kRows[] = {row<attention>("attention")};
  return kRows;
}

}  // namespace treadle::ops
