#include "ops/attention.h"

#include "ir/builder.h"
#include "ir/visit.h"

namespace treadle::ops {

Attention::Attention(const Routine& routine)
    : heads(routine.axes.begin(), routine.axes.end() - 4),
      query(routine.axes.end()[-4]),
      key(routine.axes.end()[-3]),
      depth(routine.axes.end()[-2]),
      width(routine.axes.back()),
      q(routine.operands[0]),
      k(routine.operands[1]),
      v(routine.operands[2]),
      logit(routine.operands[3]),
      score(routine.parameters[0]),
      result(routine.results[0]),
      zeroes_nan(is_int(routine.parameters[1], 1)) {}

Expr Attention::normalized(const Expr& sum, const Expr& inverse) const {
  return select(eq(key.extent, 0) | (ne(inverse, inverse) & zeroes_nan), number(sum->dtype, 0), sum * inverse);
}

Stage attention_stage(const Routine& routine) {
  const Attention a(routine);
  Builder b;
  const auto along = [&](Loop loop, LoopMark mark, const Builder::Body& body) {
    loop.mark = mark;
    loop.kind = LoopKind::Vectorized;
    b.loop(loop, body);
  };
  const Expr zero = number(DType::F32, 0);
  const Expr weight = load(b.alloc("weights", DType::F32, {a.key.extent}), {a.key.var});
  const Expr query = load(b.alloc("query", DType::F32, {a.depth.extent}), {a.depth.var});
  const Expr sum = load(b.alloc("sums", DType::F32, {a.width.extent}), {a.width.var});
  along(a.depth, LoopMark::Independent, [&] { b.set(query, a.q); });
  b.loop(a.key, [&] {
    const Expr score = b.cell("score", zero);
    along(a.depth, LoopMark::Reduction, [&] { b.set(score, score + query * a.k); });
    b.set(weight, Substitution(a.score, score)(a.logit));
  });
  const Expr highest = b.cell("highest", identity_of(Op::Max, DType::F32));
  along(a.key, LoopMark::Reduction, [&] { b.set(highest, max(highest, weight)); });
  along(a.key, LoopMark::Independent, [&] { b.set(weight, apply(Op::Exp, {weight - highest})); });
  const Expr total = b.cell("total", zero);
  along(a.key, LoopMark::Reduction, [&] { b.set(total, total + weight); });
  along(a.width, LoopMark::Independent, [&] { b.set(sum, zero); });
  b.loop({a.key.var, a.key.extent, LoopMark::Reduction},
         [&] { along(a.width, LoopMark::Independent, [&] { b.set(sum, sum + weight * a.v); }); });
  const Expr inverse = b.let("inverse", 1.0 / total);
  along(a.width, LoopMark::Independent, [&] { b.set(a.result, a.normalized(sum, inverse)); });

  std::vector<Loop> loops = a.heads;
  loops.push_back(a.query);
  return {.name = a.result->buffer->name,
          .loops = loops,
          .body = b.finish(),
          .routine = std::make_shared<const Routine>(with_new_axes(routine))};
}

}  // namespace treadle::ops
