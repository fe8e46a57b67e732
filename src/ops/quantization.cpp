#include "ops/quantization.h"

#include "graph/tracking.h"
#include "ir/printer.h"
#include "ir/tiny_types.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

using Reader = std::function<Expr(Indices)>;

/// The one value of a constant whose elements are all equal, or of a tracked scalar; else null.
Expr uniform_value(const Value& p) {
  if (is_int(product(p.shape()), 1)) return known_element(p, 0);
  if (!p.constant || p.constant->count() == 0) return {};
  const std::string_view bytes = p.constant->bytes.view();
  const size_t size = size_of(p.dtype());
  return bytes.substr(size) == bytes.substr(0, bytes.size() - size) ? known_element(p, 0) : Expr();
}

Reader parameter(GraphBuilder& g, const Value& x, const Value& p, const Quantization& q) {
  const Expr known = uniform_value(p);
  if (g.facts().proves_equal(product(p.shape()), 1))
    return [=](Indices) { return known ? known : p(Exprs(p.rank(), 0)); };
  const int axis = normalize_axis(q.axis, x.rank());
  if (q.block < 0 || q.block > kMaxSize) fail("the block size cannot be {}", q.block);
  const Exprs shape =
      q.block == 0 ? Exprs{x.shape()[axis]} : replaced(x.shape(), axis, ceil_div(x.shape()[axis], q.block));
  Expr fits = p.shape().size() == shape.size();
  for (int i = 0; i < p.rank() && !is_int(fits, 0); ++i)
    fits = fits & (eq(p.shape()[i], shape[i]) | (eq(p.shape()[i], 1) & (q.block == 0)));
  g.require(fits, "{} must have one element or the shape {}, but its shape is {}", {quote(p.name()), shape, p.shape()});
  return [=, &g, block = q.block](Indices i) {
    if (known) return Expr(known);
    return p(block == 0 ? broadcast_indices(g, p.shape(), shape, {i[axis]}) : replaced(i, axis, i[axis] / block));
  };
}

/// What the codes of a quantized type stand for.
DType working_type(DType codes) { return is_tiny(codes) && !is_tiny_integer(codes) ? DType::F32 : DType::I32; }

Reader zero_point(GraphBuilder& g, const Value& x, const Quantization& q, DType dtype) {
  if (!q.zero) return [=](Indices) { return number(dtype, 0); };
  return [read = parameter(g, x, q.zero, q), dtype](Indices i) { return cast(dtype, read(i)); };
}

void require_quantized(const Value& x) {
  if ((!is_integer(x.dtype()) && !is_tiny(x.dtype())) || size_of(x.dtype()) > 4)
    fail("{} must hold integers of at most 32 bits, but it is {}", quote(x.name()), str(x.dtype()));
}

/// `x` is a float32, and `zero` an int32. NaN becomes the lowest value.
Expr round_and_shift(const Expr& x, const Expr& zero, DType dtype) {
  if ((!is_integer(dtype) && !is_tiny_integer(dtype)) || size_of(dtype) > 2) fail("cannot quantize to {}", str(dtype));
  const int count = 1 << bits_of(dtype);
  const int least = is_signed(dtype) || dtype == DType::I4 || dtype == DType::I2 ? -count / 2 : 0;
  const Expr low = cast(DType::F32, least - zero);
  const Expr high = cast(DType::F32, (least + count - 1) - zero);
  const Expr raised = select(x > low, x, low);
  const Expr clamped = select(raised < high, raised, high);
  constexpr double kRounder = 0x1.8p23;  // Adding it leaves the nearest integer in the low bits.
  return cast(dtype,
              bitcast(DType::I32, is_int(zero, 0) ? clamped + kRounder : clamped + kRounder + cast(DType::F32, zero)));
}

/// Row by row first, which threads can share, and which fuses with a norm before it.
Value row_extrema(GraphBuilder& g, Op which, const Value& x) {
  return x.rank() > 1 ? reduce(g, which, x, {-1}, true) : x;
}

}  // namespace

Value quantize(GraphBuilder& g, const Value& x, const Quantization& q, DType dtype, DType precision) {
  require_numeric(x);
  if (q.zero && q.zero.dtype() != dtype)
    fail("the zero point is {}, but the result is to be {}", str(q.zero.dtype()), str(dtype));
  if (!is_float(precision)) fail("the precision of the division cannot be {}", str(precision));
  const Reader scale = parameter(g, x, q.scale, q);
  const Reader zero = zero_point(g, x, q, working_type(dtype));
  return g.compute("quantize", x.shape(), [&](Indices i) {
    const Expr scaled = cast(DType::F32, cast(precision, x(i)) / cast(precision, scale(i)));
    if (working_type(dtype) == DType::I32) return round_and_shift(scaled, zero(i), dtype);
    return to_tiny(dtype, q.zero && bits_of(dtype) < 8 ? scaled + zero(i) : scaled, {q.saturates});
  });
}

Value dequantize(GraphBuilder& g, const Value& x, const Quantization& q, DType dtype) {
  require_quantized(x);
  if (!is_tiny(q.scale.dtype())) require_float(q.scale);
  require_same_dtype({x, q.zero});
  const Reader scale = parameter(g, x, q.scale, q);
  const DType working = working_type(x.dtype());
  const Reader zero = zero_point(g, x, q, working);
  return g.compute({"dequantize", {Trait::Dequantize}}, x.shape(), [&](Indices i) {
    return cast(dtype, cast(DType::F32, cast(working, x(i)) - zero(i)) * cast(DType::F32, scale(i)));
  });
}

Values quantize_dynamically(GraphBuilder& g, const Value& x) {
  require_float(x);
  const Value wide = astype(g, x, DType::F32);
  const Value rows[] = {row_extrema(g, Op::Min, wide), row_extrema(g, Op::Max, wide)};
  const Value low = reduce(g, Op::Min, rows[0], axis_range(0, x.rank()), false);
  const Value high = reduce(g, Op::Max, rows[1], axis_range(0, x.rank()), false);
  const Value scale = g.compute("scale", {}, [&](Indices) {
    const Expr range = max(high({}), 0.0) - min(low({}), 0.0);
    return select(eq(range, 0.0), 1.0, range / 255.0);
  });
  const Value zero = g.compute("zero_point", {}, [&](Indices) {
    return round_and_shift(-min(low({}), 0.0) / scale({}), number(DType::I32, 0), DType::U8);
  });
  return {quantize(g, wide, {scale, zero}, DType::U8), scale, zero};
}

Value centred(GraphBuilder& g, const Value& x, const Value& zero) {
  require_quantized(x);
  if (working_type(x.dtype()) != DType::I32) fail("a quantized product of {} is not supported", str(x.dtype()));
  require_same_dtype({x, zero});
  if (zero) require_broadcastable(g, zero, x.shape());
  const Expr known = zero ? uniform_value(zero) : Expr(0);
  return g.compute({"dequantize", {Trait::Dequantize}}, x.shape(), [&](Indices i) {
    return cast(DType::I32, x(i)) -
           cast(DType::I32, known ? known : zero(broadcast_indices(g, zero.shape(), x.shape(), i)));
  });
}

Value requantize(GraphBuilder& g, const Value& sums, const Value& factor, const Value& zero) {
  require_broadcastable(g, factor, sums.shape());
  return elementwise(g, "requantize", {sums, factor, reshape(g, zero, {})}, [&](const Exprs& e) {
    return round_and_shift(cast(DType::F32, e[0]) * cast(DType::F32, e[1]), cast(DType::I32, e[2]), zero.dtype());
  });
}

std::span<const TableRow> quantization_rows() {
  static constexpr TableRow kRows[] = {row<dequantize>("dequantize")};
  return kRows;
}

}  // namespace treadle::ops
