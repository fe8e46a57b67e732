// A scatter's steps run at once. Where several store to one element, they first agree on the last, by an atomic maximum
// of their numbers. Updates whose order cannot matter are atomic themselves. Sums of floats keep their order.

#include <algorithm>

#include "arith/facts.h"
#include "kernels/gpu/blocks.h"

namespace treadle::gpu {

std::optional<Stmt> generate_scatter(const Stage& stage) {
  const Stmt& body = stage.body;
  if (body->kind != StmtKind::Store || stage.init || !is_box(stage.loops) || count_of(stage.loops)->has_load)
    return std::nullopt;
  const Buffer& result = body->buffer;
  const Exprs at = indices_of(body);
  const Expr& value = body->args[0];
  if (std::ranges::any_of(at, [&](const Expr& index) { return reads_buffer(index, result); })) return std::nullopt;
  if (reads_buffer(value, result)) {
    const bool is_exact = has_atomic(value->op, value->dtype) && (value->op != Op::Add || !is_float(value->dtype));
    if (!is_exact || !same(value[0], load(result, at)) || reads_buffer(value[1], result)) return std::nullopt;
    return spread(stage.loops, atomic(value->op, result, at, value[1]));
  }
  const DType dtype = Facts().range(count_of(stage.loops)).high <= INT32_MAX ? DType::I32 : DType::I64;
  const Buffer last = make_buffer("last", dtype, result->shape);
  const Expr number = cast(dtype, linearize(vars_of(stage.loops), extents_of(stage.loops)));
  // Every step's value is worked out, so that its checks run.
  const Expr held = variable_for("value", value);
  return block(
      {alloc(last), spread(stage.loops, store(last, at, 0)), spread(stage.loops, atomic(Op::Max, last, at, number)),
       spread(stage.loops, block({let(held, value), if_then(eq(load(last, at), number), store(result, at, held))}))});
}

}  // namespace treadle::gpu
