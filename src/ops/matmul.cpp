#include "ops/matmul.h"

#include <cmath>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

/// The product in the dtype `working`.
Value accumulate_product(GraphBuilder& g, const Value& a, const Value& b, DType working,
                         Precision precision = Precision::Float32) {
  require_numeric(a);
  require_rank_at_least(a, 1);
  require_rank_at_least(b, 1);
  const bool has_rows = a.rank() > 1;
  const bool has_columns = b.rank() > 1;
  const Expr& a_inner = a.shape().back();
  const Expr& b_inner = b.shape()[has_columns ? b.rank() - 2 : 0];
  g.require(eq(a_inner, b_inner), "cannot multiply {} by {}: {} != {}", {a.shape(), b.shape(), a_inner, b_inner});
  const Exprs a_batch = part(a.shape(), 0, has_rows ? -2 : 0);
  const Exprs b_batch = part(b.shape(), 0, has_columns ? -2 : 0);
  const Exprs batch = broadcast_shapes(g, a_batch, b_batch);

  Exprs shape = batch;
  if (has_rows) shape.push_back(a.shape()[a.rank() - 2]);
  if (has_columns) shape.push_back(b.shape().back());
  OpKind kind("matmul", {Trait::MatrixProduct});
  kind.allow(precision);
  return g.reduce(
      kind, shape, Op::Add, {a_inner},
      [&](Indices i, Indices k) {
        const Exprs in_a = joined(broadcast_indices(g, a_batch, batch, i), has_rows ? Exprs{i[batch.size()], k[0]} : k);
        const Exprs in_b = joined(broadcast_indices(g, b_batch, batch, i), has_columns ? Exprs{k[0], i.back()} : k);
        return cast(working, a(in_a)) * cast(working, b(in_b));
      },
      matmul_loop_names(batch.size(), has_rows, has_columns));
}

Value scaled(GraphBuilder& g, const Value& x, double factor) {
  if (factor == 1) return x;
  if (is_integer(x.dtype()) && factor != std::floor(factor)) fail("integers cannot be scaled by {}", factor);
  return multiply(g, x, g.scalar(x.dtype(), factor));
}

}  // namespace

std::vector<std::string> matmul_loop_names(size_t batch_rank, bool has_rows, bool has_columns) {
  std::vector<std::string> names;
  for (size_t axis = 0; axis < batch_rank; ++axis) names.push_back("b" + std::to_string(axis));
  if (has_rows) names.emplace_back("i");
  if (has_columns) names.emplace_back("j");
  names.emplace_back("k");
  return names;
}

Value matmul(GraphBuilder& g, const Value& a, const Value& b, std::optional<DType> sum_dtype) {
  // Dot instructions multiply unsigned bytes by signed ones.
  const auto is_bytes = [](const Value& x) { return x.dtype() == DType::I8 || x.dtype() == DType::U8; };
  if (!sum_dtype || !is_bytes(a) || !is_bytes(b)) require_same_dtype({a, b});
  return astype(g, accumulate_product(g, a, b, sum_dtype.value_or(accumulator_type(a.dtype()))),
                sum_dtype.value_or(a.dtype()));
}

Value gemm(GraphBuilder& g, const Value& a, const Value& b, const Value& c, double alpha, double beta,
           Precision precision) {
  if (b.rank() != 2) fail("the second operand must be a matrix, but its shape is {}", str(b.shape()));
  require_same_dtype({a, b, c});
  Value result = scaled(g, accumulate_product(g, a, b, accumulator_type(a.dtype()), precision), alpha);
  if (c && beta != 0) {
    require_broadcastable(g, c, result.shape());
    const Value addend = scaled(g, astype(g, c, result.dtype()), beta);
    result = g.compute("add", result.shape(), [&](Indices i) {
      return result(i) + addend(broadcast_indices(g, c.shape(), result.shape(), i));
    });
  }
  return astype(g, result, a.dtype());
}

std::span<const TableRow> matmul_rows() {
  static constexpr TableRow kRows[] = {row<matmul>("matmul")};
  return kRows;
}

}  // namespace treadle::ops
