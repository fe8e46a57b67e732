#include "ops/compaction.h"

#include "graph/tracking.h"
#include "ir/builder.h"

namespace treadle::ops {

Value nonzero(GraphBuilder& g, const Value& x) {
  const auto is_kept = [&](Indices at) { return cast(DType::Bool, x(at)); };
  const Value total = g.reduce("count_nonzero", {}, Op::Add, x.shape(),
                               [&](Indices, Indices k) { return cast(DType::I64, is_kept(k)); });
  const Expr known = known_element(total, 0);
  const Expr count = as_int(known) ? known : g.bind_size("count", total({}), product(x.shape()));
  const Value result = g.declare("nonzero", DType::I64, {x.rank(), count});

  const std::vector<Loop> loops = make_loops("i", x.shape(), LoopMark::Serial);
  Builder b;
  const Buffer cursor = b.alloc("cursor", DType::I64, {});
  b.store(cursor, {}, 0);
  b.add(nest(loops, b.capture([&] {
    const Expr next = b.let("next", load(cursor, {}));
    // The bound matters only if another thread changes the input between the two passes.
    b.when(is_kept(vars_of(loops)) & (next < count), [&] {
      for (int axis = 0; axis < x.rank(); ++axis) b.store(result.buffer, {axis, next}, loops[axis].var);
      b.store(cursor, {}, next + 1);
    });
  })));
  g.add_loops("nonzero", {result}, {{{"nonzero", {}, {}, b.finish()}}, {}});
  return result;
}

}  // namespace treadle::ops
