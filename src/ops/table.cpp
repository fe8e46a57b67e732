#include "ops/table.h"

#include <algorithm>

#include "ir/syntax.h"

namespace treadle::ops {
namespace {

constexpr std::array kFamilies = {
    activations_rows,   compaction_rows,     creation_rows,    elementwise_rows,       factorization_rows,
    gather_rows,        linear_algebra_rows, matmul_rows,      movement_rows,          nms_rows,
    normalization_rows, quantization_rows,   random_rows,      reduction_rows,         resize_rows,
    roi_rows,           sampling_rows,       scan_rows,        segment_rows,           signal_rows,
    sort_rows,          sparse_rows,         transformer_rows, transposed_window_rows, window_rows};

}  // namespace

void read(const Argument& argument, Value& value) { value = argument.is_absent() ? Value() : argument.get<Value>(); }

void read(const Argument& argument, Expr& e) { e = argument.is_absent() ? Expr() : argument.get<Expr>(); }

void read(const Argument& argument, double& number) {
  const auto* integer = std::get_if<int64_t>(&argument.held);
  number = integer ? static_cast<double>(*integer) : argument.get<double>();
}

void read(const Argument& argument, DType& dtype) {
  const auto found = parse_dtype(argument.get<std::string>());
  if (!found) fail("the dtype {} is not supported", argument.get<std::string>());
  dtype = *found;
}

void read(const Argument& argument, Op& op) { op = syntax::op_named(argument.get<std::string>()); }

Result call_op(GraphBuilder& g, std::string_view name, std::span<const Argument> arguments) {
  for (const auto family : kFamilies) {
    const std::span<const TableRow> rows = family();
    if (const auto found = std::ranges::find(rows, name, &TableRow::name); found != rows.end())
      return found->call(g, arguments);
  }
  bug("no op is named {}", name);
}

}  // namespace treadle::ops
