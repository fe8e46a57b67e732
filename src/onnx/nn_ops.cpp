// Reductions, scans, products and losses.

#include "ir/printer.h"
#include "onnx/call.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/linear_algebra.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/reduction.h"
#include "ops/scan.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Ints reduced_axes(const Call& c) {
  const Ints axes = c.constants("axes", 1).value_or(Ints());
  return !c.flag("noop_with_empty_axes") && axes.empty() ? axis_range(0, c[0].rank())
                                                         : distinct_axes(axes, c[0].rank());
}

bool keeps_dims(const Call& c) { return c.flag("keepdims", true); }

template <Op Reducer>
Results import_reduce(const Call& c) {
  return reduce(c.g, Reducer, c[0], reduced_axes(c), keeps_dims(c));
}

template <int Order, bool TakeRoot>
Results import_norm(const Call& c) {
  return norm(c.g, c[0], Order, TakeRoot, reduced_axes(c), keeps_dims(c));
}

template <Op Which>
Results import_arg_extremum(const Call& c) {
  return arg_extremum(c.g, Which, c[0], c.integer("axis", 0), keeps_dims(c), c.flag("select_last_index"));
}

/// Before opset 13, softmax flattened everything from the axis on.
Ints softmax_axes(const Call& c) {
  const int axis = normalize_axis(c.integer("axis", c.opset >= 13 ? -1 : 1), c[0].rank());
  return axis_range(axis, c.opset >= 13 ? axis + 1 : c[0].rank());
}

template <auto Scan>
Results import_scan(const Call& c) {
  const Ints axis = c.constants(1);
  if (axis.size() != 1) fail("one axis is needed, but {} are given", axis.size());
  return Scan(c.g, c[0], axis[0], c.flag("exclusive"), c.flag("reverse"));
}

Results import_gemm(const Call& c) {
  const auto operand = [&](size_t input, const char* is_transposed) {
    return c.flag(is_transposed) && c[input].rank() > 1 ? move_axis(c.g, c[input], -1, -2) : c[input];
  };
  const Value a = operand(0, "transA");
  return gemm(c.g, a, operand(1, "transB"), c.optional(2), c.real("alpha", 1), c.real("beta", 1));
}

Results import_hardmax(const Call& c) {
  const Ints axes = softmax_axes(c);
  const int axis = static_cast<int>(axes[0]);
  const Value x = axes.size() == 1
                      ? c[0]
                      : reshape(c.g, c[0], joined(part(c[0].shape(), 0, axis), {product(part(c[0].shape(), axis))}));
  // An empty axis has no greatest element, so it gets a stand-in that nothing reads.
  const Exprs none(x.rank(), 0);
  const Exprs missing = replaced(none, axis, max(1 - x.shape()[axis], 0));
  const Value best = arg_extremum(c.g, Op::Max, pad(c.g, x, none, missing, number(x.dtype(), 0)), axis, true, false);
  return reshape(c.g,
                 c.g.compute("hardmax", x.shape(),
                             [&](Indices i) { return cast(x.dtype(), eq(best(replaced(i, axis, 0)), i[axis])); }),
                 c[0].shape());
}

Results import_log_sum(const Call& c) {
  require_numeric(c[0]);
  const Value wide = is_float(c[0].dtype()) ? widened(c.g, c[0]) : astype(c.g, c[0], DType::F64);
  return astype(c.g, primitive(c.g, "log", Op::Log, {reduce(c.g, Op::Add, wide, reduced_axes(c), keeps_dims(c))}),
                c[0].dtype());
}

Results import_grouped_matmul(const Call& c) {
  require_rank(c[0], 2);
  require_rank(c[1], 3);
  require_rank(c[2], 2);
  require_same_dtype({c[0], c[1], c.optional(3)});
  const Value weights = c.flag("transB") ? transpose(c.g, c[1], {0, 2, 1}) : c[1];
  require_shape(c.g, c[0], {c[2].shape()[0], weights.shape()[1]});
  const Value sums = einsum(c.g, "mk,mskn->msn", {c[0], take(c.g, weights, c[2], 0)});
  return c.optional(3) ? add(c.g, sums, take(c.g, c[3], c[2], 0)) : sums;
}

Results import_fused_matmul(const Call& c) {
  const auto operand = [&](size_t input, const std::string& name) {
    const Value x = c.flag("transBatch" + name) ? move_axis(c.g, c[input], 0, -2) : c[input];
    return c.flag("trans" + name) && x.rank() > 1 ? move_axis(c.g, x, -1, -2) : x;
  };
  const Value a = operand(0, "A");
  const Value products = matmul(c.g, a, operand(1, "B"));
  return multiply(c.g, products, c.g.scalar(a.dtype(), c.real("alpha", 1)));
}

/// The negative log-likelihood of the classes in input 1, which input 2 may weigh.
Value likelihood_loss(const Call& c, const Value& logs) {
  const Value& classes = c[1];
  require_rank_at_least(logs, 2);
  require_integer(classes);
  require_shape(c.g, classes, joined({logs.shape()[0]}, part(logs.shape(), 2)));
  if (c.optional(2)) require_shape(c.g, c[2], {logs.shape()[1]});
  const Value wide = widened(c.g, logs);
  const auto of_class = [&](const char* name, const std::function<Expr(Indices, const Expr&)>& value) {
    return c.g.compute(name, classes.shape(), [&](Indices i) {
      const Expr given = cast(DType::I64, classes(i));
      const Expr own = c.g.checked((given >= 0) & (given < logs.shape()[1]), given, "class {} is not among {}",
                                   {given, logs.shape()[1]});
      const Expr weighed = value(i, own) * cast(wide.dtype(), c.optional(2) ? c[2]({own}) : Expr(1));
      return if_else(c.has("ignore_index") ? ne(given, c.integer("ignore_index")) : true, weighed, 0.0);
    });
  };
  Value loss = of_class("loss", [&](Indices i, const Expr& own) { return -wide(joined({i[0], own}, part(i, 1))); });
  const size_t how = c.choice("reduction", {"mean", "sum", "none"});
  const auto total = [&](const Value& x) { return reduce(c.g, Op::Add, x, axis_range(0, x.rank()), false); };
  if (how != 2) loss = total(loss);
  if (how == 0)
    loss = divide(c.g, loss, total(of_class("weight", [&](Indices, const Expr&) { return number(wide.dtype(), 1); })));
  return astype(c.g, loss, logs.dtype());
}

Results import_cross_entropy(const Call& c) {
  const Value logs = log_softmax(c.g, c[0], {1});
  return Values{likelihood_loss(c, logs), logs};
}

constexpr Importer kImporters[] = {
    {"ArgMax", import_arg_extremum<Op::Max>},
    {"ArgMin", import_arg_extremum<Op::Min>},
    {"CumProd", import_scan<cumprod>},
    {"CumSum", import_scan<cumsum>},
    {"Det", [](const Call& c) -> Results { return determinant(c.g, c[0]); }},
    {"Einsum", [](const Call& c) -> Results { return einsum(c.g, c.text("equation"), c.all()); }},
    {"Gemm", import_gemm},
    {"GroupedMatMul", import_grouped_matmul},
    {"Hardmax", import_hardmax},
    {"LogCumSumExp", [](const Call& c) -> Results { return log_cumsum_exp(c.g, c[0], c.integer("axis", 0)); }},
    {"LogSoftmax", [](const Call& c) -> Results { return log_softmax(c.g, c[0], softmax_axes(c)); }},
    {"MatMul", [](const Call& c) -> Results { return matmul(c.g, c[0], c[1]); }},
    {"NegativeLogLikelihoodLoss", [](const Call& c) -> Results { return likelihood_loss(c, c[0]); }},
    {"ReduceL1", import_norm<1, false>},
    {"ReduceL2", import_norm<2, true>},
    {"ReduceLogSum", import_log_sum},
    {"ReduceLogSumExp",
     [](const Call& c) -> Results { return log_sum_exp(c.g, c[0], reduced_axes(c), keeps_dims(c)); }},
    {"ReduceMax", import_reduce<Op::Max>},
    {"ReduceMean", [](const Call& c) -> Results { return mean(c.g, c[0], reduced_axes(c), keeps_dims(c)); }},
    {"ReduceMin", import_reduce<Op::Min>},
    {"ReduceProd", import_reduce<Op::Mul>},
    {"ReduceSum", import_reduce<Op::Add>},
    {"ReduceSumSquare", import_norm<2, false>},
    {"Softmax", [](const Call& c) -> Results { return softmax(c.g, c[0], softmax_axes(c)); }},
    {"SoftmaxCrossEntropyLoss", import_cross_entropy},
    {"com.microsoft.FusedMatMul", import_fused_matmul},
};

}  // namespace

std::span<const Importer> nn_importers() { return kImporters; }

}  // namespace treadle::onnx
