// A scatter's steps run at once. Where several store to one element, they first agree on the last, by an atomic maximum
// of their numbers. Updates whose order cannot matter are atomic themselves. Sums of floats keep their order.

#include <algorithm>

#include "arith/facts.h"
#include "kernels/gpu/blocks.h"

namespace treadle::gpu {

std::optional<Stmt> generate_scatter(const Stage& stage, const Target& target) {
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
    // Many OpenCL devices have only 32-bit atomics. Two of those make a sum, but not a maximum.
    if (target.device == DeviceKind::OpenCl && size_of(value->dtype) == 8 && value->op != Op::Add) return std::nullopt;
    return spread(stage.loops, atomic(value->op, result, at, value[1]));
  }
  // Steps are numbered in 32 bits, so a longer scatter takes several turns.
  constexpr int64_t kTurn = int64_t{1} << 30;
  const Expr count = Facts().simplify(count_of(stage.loops));
  Builder b;
  const Buffer last = b.alloc("last", DType::I32, result->shape);
  b.loop("turn", ceil_div(count, kTurn), LoopMark::Serial, [&](const Expr& turn) {
    const Loop step{variable("step"),
                    Facts().proves(count <= kTurn) ? count : b.let("steps", min(count - turn * kTurn, kTurn))};
    const Expr number = cast(DType::I32, step.var);
    // Every step's value is worked out, so that its checks run.
    const Expr held = variable_for("value", value);
    for (const Stmt& work : {store(last, at, 0), atomic(Op::Max, last, at, number),
                             block({let(held, value), if_then(eq(load(last, at), number), store(result, at, held))})})
      b.add(spread({&step, 1}, at_position(stage.loops, turn * kTurn + step.var)(work)));
  });
  return b.finish();
}

}  // namespace treadle::gpu
