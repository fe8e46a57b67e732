#include "ops/attention.h"

#include "ir/builder.h"
#include "ir/visit.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"

namespace treadle::ops {
namespace {

Expr minus_infinity(DType dtype) { return identity_of(Op::Max, dtype); }

/// A condition, free of `score`, under which `logit` is minus infinity for every finite score.
Expr masked_where(const Expr& logit, const Expr& score) {
  const auto either = [](const Expr& a, const Expr& b) { return same(a, b) ? a : a | b; };
  const auto operand = [&](size_t i) { return masked_where(logit[i], score); };
  const auto is_positive = [&](size_t i) { return logit[i]->op == Op::Const && logit[i]->value.f > 0; };
  if (!is_float(logit->dtype)) return false;
  if (!uses(logit, score)) return eq(logit, minus_infinity(logit->dtype));
  switch (logit->op) {
    case Op::Cast: return operand(0);
    case Op::Add:
    case Op::Min: return either(operand(0), operand(1));
    case Op::Sub: return uses(logit[1], score) ? operand(0) : either(operand(0), masked_where(-logit[1], score));
    case Op::Mul: return is_positive(0) ? operand(1) : is_positive(1) ? operand(0) : false;
    case Op::Div: return is_positive(1) ? operand(0) : false;
    case Op::Select:
    case Op::If:
      if (uses(logit[0], score)) return false;
      return is_int(operand(1), 1) && same(logit[0], operand(2)) ? logit[0]
                                                                 : apply(logit->op, {logit[0], operand(1), operand(2)});
    default: return false;
  }
}

void attend_to_keys(Builder& b, const MaskedAttention& a) {
  const auto along = [&](Loop loop, LoopMark mark, const Builder::Body& body) {
    loop.mark = mark;
    loop.kind = LoopKind::Vectorized;
    b.loop(loop, body);
  };
  const Expr zero = number(DType::F32, 0);
  const Expr weight = load(b.alloc("weights", DType::F32, {a.key.extent}), {a.key.var});
  const Expr query = load(b.alloc("query", DType::F32, {a.head_dim.extent}), {a.head_dim.var});
  const Expr sum = load(b.alloc("sums", DType::F32, {a.value_dim.extent}), {a.value_dim.var});
  along(a.head_dim, LoopMark::Independent, [&] { b.set(query, a.q); });
  b.loop(a.key, [&] {
    const Expr score = b.cell("score", zero);
    along(a.head_dim, LoopMark::Reduction, [&] { b.set(score, score + query * a.k); });
    b.set(weight, Substitution(a.score, score)(a.logit));
  });
  const Expr highest = b.cell("highest", identity_of(Op::Max, DType::F32));
  along(a.key, LoopMark::Reduction, [&] { b.set(highest, max(highest, weight)); });
  along(a.key, LoopMark::Independent, [&] { b.set(weight, apply(Op::Exp, {weight - highest})); });
  const Expr total = b.cell("total", zero);
  along(a.key, LoopMark::Reduction, [&] { b.set(total, total + weight); });
  const Expr inverse = b.let("inverse", 1.0 / total);
  along(a.key, LoopMark::Independent, [&] { b.set(weight, a.normalized(weight, inverse)); });
  // A row whose keys are all hidden has no terms to show that its weights are NaN.
  along(a.value_dim, LoopMark::Independent, [&] { b.set(sum, a.normalized(zero, inverse)); });
  b.loop({a.key.var, a.key.extent, LoopMark::Reduction}, [&] {
    b.when(~a.is_masked, [&] { along(a.value_dim, LoopMark::Independent, [&] { b.set(sum, sum + weight * a.v); }); });
  });
  along(a.value_dim, LoopMark::Independent, [&] { b.set(a.result, sum); });
}

}  // namespace

MaskedAttention::MaskedAttention(const routines::Attention& attention)
    : routines::Attention(attention), is_masked(masked_where(attention.logit, attention.score)) {
  logit = select(is_masked, minus_infinity(DType::F32), logit);
}

MaskedAttention MaskedAttention::over_keys(const Expr& first, const Expr& count) const {
  MaskedAttention part = *this;
  part.key = {variable(key.var->text), count};
  const Substitution shifted(key.var, first + part.key.var);
  for (Expr* operand : {&part.k, &part.v, &part.logit, &part.is_masked}) *operand = shifted(*operand);
  part.first_key = part.end_key = {};
  return part;
}

Expr MaskedAttention::normalized(const Expr& sum, const Expr& inverse) const {
  return select(eq(key.extent, 0) | (ne(inverse, inverse) & zeroes_nan), number(sum->dtype, 0), sum * inverse);
}

Expr is_ordinary_value(const Expr& v) { return apply(Op::Abs, {v}) < 0x1p80; }

Value masked_scores(GraphBuilder& g, const Value& scores, const Value& bias) {
  require_same_dtype({scores, bias});
  const Expr hidden = minus_infinity(scores.dtype());
  return elementwise(g, "add", {scores, bias},
                     [&](const Exprs& e) { return select(eq(e[1], hidden), hidden, e[0] + e[1]); });
}

Value masked_product(GraphBuilder& g, const Value& weights, const Value& values, const Value& logits) {
  require_same_dtype({weights, values});
  require_rank_at_least(weights, 2);
  require_rank_at_least(values, 2);
  const Expr& keys = weights.shape().back();
  const Expr& value_keys = values.shape().end()[-2];
  g.require(eq(keys, value_keys), "cannot multiply {} by {}: {} != {}",
            {weights.shape(), values.shape(), keys, value_keys});
  const Exprs weight_heads = part(weights.shape(), 0, -2);
  const Exprs value_heads = part(values.shape(), 0, -2);
  const Exprs heads = broadcast_shapes(g, weight_heads, value_heads);

  const auto term = [&](Indices i, Indices k) {
    const Exprs at = joined(broadcast_indices(g, weight_heads, heads, i), {i.end()[-2], k[0]});
    const Expr value = values(joined(broadcast_indices(g, value_heads, heads, i), {k[0], i.back()}));
    return weights(at) * select(eq(logits(at), minus_infinity(logits.dtype())), 0.0, value);
  };
  return g.reduce({"matmul", {Trait::MatrixProduct}}, joined(heads, {weights.shape().end()[-2], values.shape().back()}),
                  Op::Add, {keys}, term, matmul_loop_names(heads.size(), true, true));
}

Stage attention_stage(const routines::Attention& attention) {
  const MaskedAttention a(attention);
  Builder b;
  b.when(a.query_count ? a.query.var < a.query_count : true, [&] {
    if (!a.end_key) return attend_to_keys(b, a);
    const Expr first = b.index("first_key", a.first_key);
    attend_to_keys(b, a.over_keys(first, max(b.index("end_key", a.end_key) - first, 0)));
  });
  std::vector<Loop> loops = a.heads;
  loops.push_back(a.query);
  return {.name = a.result->buffer->name,
          .loops = loops,
          .body = b.finish(),
          .routine = std::make_shared<const Routine>(with_new_axes({attention}))};
}

}  // namespace treadle::ops
