#include "plan/border.h"

#include "ops/common.h"

namespace treadle {

std::optional<Border> border_of(const Node& padding, const std::vector<int>& order, const Facts& facts) {
  const Compute& compute = *padding.as<Compute>();
  const Expr& value = compute.value;
  if (value->op != Op::If || value[1]->op != Op::Load || value[2]->op != Op::Const) return std::nullopt;

  Border border{{"border", {}, {}, Loops(), padding.origin, padding.attributes}, {{}}};
  // From the outermost axis, a slab is cut off each end of what is left.
  Exprs corner(order.size(), 0);
  Exprs left = facts.simplify(padding.outputs[0].shape());
  const auto add_slab = [&](int axis, const Expr& start, int64_t width) {
    if (width == 0) return;
    const Value slab{make_buffer("border", value->dtype, ops::replaced(left, axis, width))};
    const std::vector<Loop> axes = make_loops("i", slab.shape());
    Stage stage{"border", {}, {}, store(slab.buffer, vars_of(axes), value[2])};
    for (const int each : order) stage.loops.push_back(axes[each]);
    std::get<Loops>(border.fill.definition).stages.push_back(stage);
    border.fill.outputs.push_back(slab);
    border.corners.push_back(ops::replaced(corner, axis, start));
  };
  for (const int axis : order) {
    const Expr length = facts.simplify(padding.inputs[0].shape()[axis]);
    const int64_t before = as_int(facts.simplify(compute.axes[axis].var - value[1][axis])).value_or(-1);
    const int64_t after = as_int(facts.simplify(left[axis] - length - before)).value_or(-1);
    if (before < 0 || after < 0 || (axis == order.back() && before + after > 0)) return std::nullopt;
    add_slab(axis, 0, before);
    add_slab(axis, length + before, after);
    corner[axis] = before;
    left[axis] = length;
  }
  border.corners[0] = corner;
  return border.fill.outputs.empty() ? std::nullopt : std::optional(border);
}

}  // namespace treadle
