#include "ops/creation.h"

#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {

Value full(GraphBuilder& g, const Exprs& shape, const Expr& value) {
  return g.compute("full", shape, [&](Indices) { return value; });
}

Value arange(GraphBuilder& g, const Expr& start, const Expr& end, const Expr& step) {
  const DType dtype = start->dtype;
  if (dtype == DType::Bool || end->dtype != dtype || step->dtype != dtype) {
    fail("the start, end and step must have one numeric dtype, but they are {}, {} and {}", str(dtype), str(end->dtype),
         str(step->dtype));
  }
  g.require(ne(step, 0), "the step of a range cannot be 0");
  Expr count;
  if (is_float(dtype)) {
    const auto wide = [](const Expr& e) { return cast(DType::F64, e); };
    const Expr steps = apply(Op::Ceil, {(wide(end) - wide(start)) / wide(step)});
    g.require(steps <= static_cast<double>(kMaxSize),
              "the range has too many elements, or a bound that is not a number");
    count = cast(DType::I64, max(steps, 0.0));
  } else {
    const auto wide = [](const Expr& e) { return cast(DType::I64, e); };
    const Expr rises = step > 0;
    const Expr distance = select(rises, wide(end) - wide(start), wide(start) - wide(end));
    const Expr is_empty = select(rises, end <= start, start <= end);
    g.require(is_empty | (distance > 0), "the range from {} to {} is too long", {start, end});
    const Expr steps = (distance - 1) / apply(Op::Abs, {wide(step)}) + 1;
    count = steps->may_wrap ? select(is_empty, 0, steps) : max(steps, 0);
  }
  const DType working = accumulator_type(dtype);
  return g.compute("arange", {g.to_index(count)}, [&](Indices i) {
    // The cast to uint64 marks the index as data: later ops may well make it overflow.
    const Expr position = working == DType::I64 ? cast(DType::U64, i[0]) : i[0];
    return cast(dtype, cast(working, start) + cast(working, position) * cast(working, step));
  });
}

Value vector_of(GraphBuilder& g, const Exprs& sizes) { return g.from_elements(sizes, DType::I64, {std::ssize(sizes)}); }

std::span<const TableRow> creation_rows() {
  static constexpr TableRow kRows[] = {
      row<arange>("arange"),
      row<full>("full"),
  };
  return kRows;
}

}  // namespace treadle::ops
