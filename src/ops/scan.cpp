#include "ops/scan.h"

#include <limits>

#include "ir/builder.h"
#include "ir/visit.h"
#include "ops/elementwise.h"
#include "ops/scalar.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

struct Scan {
  std::string name;
  Exprs shape;
  int64_t axis = 0;
  bool reverse = false;
  std::shared_ptr<const Reducer> combine;
  /// The tuple that joins the fold. It takes the indices of a step, which `element` maps to those of a tensor.
  std::function<Exprs(Indices)> term;
  Exprs results;  ///< In terms of the left variables of `combine`.

  int along() const { return normalize_axis(axis, static_cast<int>(shape.size())); }
  Exprs element(Indices step) const {
    return reverse ? replaced(step, along(), shape[along()] - 1 - step[along()]) : step;
  }
};

Values add_scan(GraphBuilder& g, const Scan& scan) {
  routines::Scan routine{.axes = make_loops("i", scan.shape), .reducer = scan.combine, .outputs = scan.results};
  Loop& step = routine.axes[scan.along()] = {variable("k"), scan.shape[scan.along()], LoopMark::Serial};
  routine.terms = scan.term(vars_of(routine.axes));
  Values outputs;
  for (const Expr& result : scan.results) {
    outputs.push_back(g.declare(scan.name, result->dtype, scan.shape));
    routine.results.push_back(address(outputs.back().buffer, scan.element(vars_of(routine.axes))));
  }

  const auto carry = carry_of(scan.combine);
  Builder b;
  std::vector<Buffer> cells;
  Exprs held;
  for (const Expr& member : carry->left)
    held.push_back(load(cells.emplace_back(b.alloc("held", member->dtype, {})), {}));
  b.loop(step, [&] {
    Exprs terms = operands_for(*carry, routine.terms);
    for (Expr& term : terms) term = b.let("term", term);
    b.add(if_then(eq(step.var, 0), Reducer::assign(cells, {}, terms), carry->update(cells, {}, terms)));
    const Substitution so_far(scan.combine->left, operands_for(*scan.combine, held));
    for (size_t i = 0; i < outputs.size(); ++i) b.set(routine.results[i], so_far(scan.results[i]));
  });
  std::vector<Loop> others = routine.axes;
  others.erase(others.begin() + scan.along());
  add_routine(g, scan.name, outputs, others, b.finish(), {routine});
  return outputs;
}

/// An exclusive scan is an inclusive one of the elements a step before.
Expr scanned_element(const Scan& scan, const Value& x, Indices step, bool exclusive, double identity) {
  if (!exclusive) return x(scan.element(step));
  const Expr& k = step[scan.along()];
  return if_else(k > 0, x(scan.element(replaced(step, scan.along(), k - 1))), number(x.dtype(), identity));
}

Value accumulate(GraphBuilder& g, Op op, const Value& x, int64_t axis, bool exclusive, bool reverse) {
  require_numeric(x);
  const DType working = accumulator_type(x.dtype());
  Scan scan{op == Op::Add ? "cumsum" : "cumprod", x.shape(), axis, reverse, Reducer::of(op, working)};
  scan.term = [&](Indices step) {
    return Exprs{cast(working, scanned_element(scan, x, step, exclusive, op == Op::Mul))};
  };
  scan.results = {cast(x.dtype(), scan.combine->left[0])};
  return add_scan(g, scan)[0];
}

constexpr int64_t kExponentBias = 1023;
constexpr int64_t kFractionBits = 52;

/// x * 2^exponent, as a number from 1 to 2 in size and an exponent. Zeros, infinities and NaN stay as they are.
Exprs normalized(const Expr& x, const Expr& exponent) {
  const Expr bits = bitcast(DType::U64, x);
  const Expr excess = ((bits >> kFractionBits) & 0x7ff) - kExponentBias;
  const Expr is_plain = ne(x, 0.0) & (apply(Op::Abs, {x}) < std::numeric_limits<double>::infinity());
  return {select(is_plain, bitcast(DType::F64, bits - (excess << kFractionBits)), x),
          exponent + cast(DType::I64, excess)};
}

}  // namespace

std::shared_ptr<const Reducer> carry_of(const std::shared_ptr<const Reducer>& combine) {
  return combine->is_sum() && combine->left[0]->dtype == DType::F32 ? Reducer::of(Op::Add, DType::F64) : combine;
}

Exprs operands_for(const Reducer& reducer, Exprs values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = cast(reducer.left[i]->dtype, values[i]);
  return values;
}

Values associative_scan(GraphBuilder& g, const Values& xs, const std::shared_ptr<const Reducer>& combine, int64_t axis,
                        bool reverse) {
  if (combine->is_sum() && is_half(xs[0].dtype())) return {cumsum(g, xs[0], axis, false, reverse)};
  Scan scan{"scan", {}, axis, reverse, combine, {}, combine->left};
  for (const Value& x : xs) scan.shape = broadcast_shapes(g, scan.shape, x.shape());
  scan.term = [&](Indices step) {
    Exprs members;
    for (const Value& x : xs) members.push_back(x(broadcast_indices(g, x.shape(), scan.shape, scan.element(step))));
    return members;
  };
  return add_scan(g, scan);
}

Value cumsum(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse) {
  return accumulate(g, Op::Add, x, axis, exclusive, reverse);
}

Value log_cumsum_exp(GraphBuilder& g, const Value& x, int64_t axis) {
  const Value wide = widened(g, x);
  const Expr a = variable("a", wide.dtype(), Sort::Data);
  const Expr b = variable("b", wide.dtype(), Sort::Data);
  // Two equal infinities have no difference.
  const Expr gap = select(eq(a, b), 0.0, -apply(Op::Abs, {a - b}));
  const Reducer combine{{a}, {b}, {max(a, b) + scalar::log1p(apply(Op::Exp, {gap}))}};
  return astype(g, associative_scan(g, {wide}, std::make_shared<const Reducer>(combine), axis, false)[0], x.dtype());
}

/// A product of some neighbours can overflow where no running product does, and then turn a 0 into NaN. So floats carry
/// their exponents apart.
Value cumprod(GraphBuilder& g, const Value& x, int64_t axis, bool exclusive, bool reverse) {
  if (!is_float(x.dtype())) return accumulate(g, Op::Mul, x, axis, exclusive, reverse);
  const auto pair = [] {
    return Exprs{variable("fraction", DType::F64, Sort::Data), variable("exponent", DType::I64, Sort::Data)};
  };
  const Exprs a = pair();
  const Exprs b = pair();
  Scan scan{"cumprod", x.shape(), axis, reverse,
            std::make_shared<const Reducer>(Reducer{a, b, normalized(a[0] * b[0], a[1] + b[1])})};
  scan.term = [&](Indices step) {
    const Expr value = cast(DType::F64, scanned_element(scan, x, step, exclusive, 1));
    const Expr is_tiny = x.dtype() == DType::F64 ? apply(Op::Abs, {value}) < 0x1p-1000 : false;
    return normalized(select(is_tiny, value * 0x1p100, value), select(is_tiny, -100, 0));
  };
  const auto power_of_two = [](const Expr& e) { return bitcast(DType::F64, (e + kExponentBias) << kFractionBits); };
  const Expr most = clamp(a[1], -1000, 1000);
  const Expr rest = x.dtype() == DType::F64 ? power_of_two(clamp(a[1] - most, -1000, 1000)) : 1.0;
  scan.results = {cast(x.dtype(), a[0] * power_of_two(most) * rest)};
  return add_scan(g, scan)[0];
}

std::span<const TableRow> scan_rows() {
  static constexpr TableRow kRows[] = {
      row<associative_scan>("associative_scan"),
      row<cumprod>("cumprod"),
      row<cumsum>("cumsum"),
      row<log_cumsum_exp>("log_cumsum_exp"),
  };
  return kRows;
}

}  // namespace treadle::ops
