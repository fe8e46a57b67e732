#include "ops/scan.h"

#include "ir/builder.h"

namespace treadle::ops {

Value cumsum(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse) {
  require_numeric(x);
  const int along = normalize_axis(axis, x.rank());
  const Value result = g.declare("cumsum", x.dtype(), x.shape());
  const Expr& size = result.shape()[along];
  const DType working = is_float(x.dtype()) ? DType::F64 : x.dtype();

  Stage stage{"cumsum", make_loops("i", replaced(result.shape(), along, 1))};
  Builder b;
  const Buffer total = b.alloc("total", working, {});
  b.store(total, {}, 0);
  b.loop("k", size, LoopMark::Serial, [&](const Expr& k) {
    const Exprs at = replaced(vars_of(stage.loops), along, reverse ? size - 1 - k : k);
    const Expr before = b.let("before", load(total, {}));
    b.store(total, {}, before + cast(working, x(at)));
    b.store(result.buffer, at, cast(x.dtype(), exclusive ? before : load(total, {})));
  });
  stage.body = b.finish();
  g.add_loops("cumsum", {result}, {{stage}, {}});
  return result;
}

}  // namespace treadle::ops
