#include "ops/custom.h"

#include <algorithm>

#include "arith/bounds_checks.h"
#include "ir/sharing.h"
#include "ir/verifier.h"
#include "ops/elementwise.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {

Values user_compute(GraphBuilder& g, const std::vector<Loop>& axes, std::vector<Loop> reduction, const Exprs& terms,
                    const std::variant<std::monostate, Op, std::shared_ptr<const Reducer>>& reducer, const Expr& init) {
  const OpKind kind("compute", {Trait::UserDefined});
  Stmt code = check_bounds(nest(axes, nest(reduction, invoke("", terms))), g.facts(), g.origin.place);
  const std::vector<Loop> loops = unnest(code, [](const Stmt&) { return true; });
  reduction.assign(loops.begin() + std::ssize(axes), loops.end());
  const auto* custom = std::get_if<std::shared_ptr<const Reducer>>(&reducer);
  if (custom && (*custom)->is_sum() && is_half(terms[0]->dtype))
    return {
        astype(g, g.add_compute(kind, {axes, reduction, Op::Add, cast(DType::F32, code->args[0])}), terms[0]->dtype)};
  if (terms.size() == 1) {
    Compute compute{axes, reduction, Op::Add, code->args[0], custom ? *custom : nullptr};
    if (const auto* op = std::get_if<Op>(&reducer)) compute.reducer = *op;
    if (init) {
      Stmt checked = check_bounds(nest(axes, invoke("", {init})), g.facts(), g.origin.place);
      unnest(checked, [](const Stmt&) { return true; });
      compute.init = checked->args[0];
    }
    return {g.add_compute(kind, std::move(compute))};
  }
  Values results;
  std::vector<Buffer> targets;
  for (const Expr& term : terms)
    targets.push_back(
        results.emplace_back(g.declare(fmt::format("compute.{}", results.size()), term->dtype, extents_of(axes)))
            .buffer);
  const Exprs at = vars_of(axes);
  const Stage stage{results[0].name(),
                    loops,
                    Reducer::assign(targets, at, (*custom)->identity),
                    name_shared_parts((*custom)->update(targets, at, code->args)),
                    {},
                    *custom};
  g.add_loops(kind, results, {{stage}, {}});
  return results;
}

void user_loops(GraphBuilder& g, const Values& outputs, const Stmt& body) {
  const std::vector<Buffer> outer = free_buffers(body);
  verify(make_kernel(outputs[0].name(), outer, body));
  for (const Access& write : writes_of(body)) {
    if (std::ranges::count(outer, write.buffer) > 0 && std::ranges::count(outputs, write.buffer, &Value::buffer) == 0) {
      fail("it writes to {}, which is not one of its outputs", quote(write.buffer->name));
    }
  }
  Loops loops;
  for (const Value& output : outputs) loops.stages.push_back(zero_stage(output));
  // The outer loops become the stage's own, which a schedule can reach.
  Stage& stage = loops.stages.emplace_back(
      Stage{outputs[0].name(), {}, {}, name_shared_parts(check_bounds(body, g.facts(), g.origin.place))});
  stage.loops = unnest(stage.body, [](const Stmt& s) {
    return s->mark == LoopMark::Serial && s->loop_kind == LoopKind::Plain && !s->args[0]->has_load &&
           !s->args[0]->has_call;
  });
  g.add_loops("loops", outputs, std::move(loops));
}

}  // namespace treadle::ops
