// Ops that select, order or scatter by data.

#include "onnx/call.h"
#include "ops/compaction.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/nms.h"
#include "ops/sort.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// With no axis, these ops work on the flattened tensor.
Value along_axis_or_flat(const Call& c) { return c.has("axis") ? c[0] : ravel(c.g, c[0]); }

using Scatter = std::function<Value(const Value& x, const Value& updates, std::optional<Op> reducer)>;

Value scatter_with_reduction(const Call& c, const Scatter& scatter) {
  constexpr std::optional<Op> kReducers[] = {{}, Op::Add, Op::Mul, Op::Max, Op::Min};
  const size_t choice = c.choice("reduction", {"none", "add", "mul", "max", "min", "mean"});
  if (choice < std::size(kReducers)) return scatter(c[0], c[2], kReducers[choice]);
  const DType dtype = c[0].dtype();
  require_numeric(c[0]);
  require_same_dtype({c[0], c[2]});
  const auto total = [&](const std::function<Expr(const Expr&)>& term) {
    const auto terms = [&](const Value& x) {
      return elementwise(c.g, "term", {x}, [&](const Exprs& e) { return term(e[0]); });
    };
    return scatter(terms(c[0]), terms(c[2]), Op::Add);
  };
  const Value count = total([](const Expr&) { return Expr(1); });
  if (is_float(dtype)) {
    const Value sum = total([](const Expr& e) { return cast(DType::F64, e); });
    return elementwise(c.g, "mean", {sum, count},
                       [&](const Exprs& e) { return cast(dtype, e[0] / cast(DType::F64, e[1])); });
  }
  // The sum may not fit 64 bits, so its halves are divided apart.
  const auto wide = [&](const Expr& e) { return cast(is_signed(dtype) ? DType::I64 : DType::U64, e); };
  const Value high = total([&](const Expr& e) { return wide(e) >> 32; });
  const Value low = total([&](const Expr& e) { return wide(e) & 0xffffffff; });
  return elementwise(c.g, "mean", {high, low, count}, [&](const Exprs& e) {
    return cast(dtype, ((e[0] / wide(e[2])) << 32) + (((e[0] % wide(e[2])) << 32) + e[1]) / wide(e[2]));
  });
}

Results import_scatter_elements(const Call& c) {
  return scatter_with_reduction(c, [&](const Value& x, const Value& updates, std::optional<Op> reducer) {
    return scatter_elements(c.g, x, c[1], updates, c.integer("axis", 0), reducer);
  });
}

Results import_scatter_nd(const Call& c) {
  return scatter_with_reduction(c, [&](const Value& x, const Value& updates, std::optional<Op> reducer) {
    return scatter_nd(c.g, x, c[1], updates, reducer);
  });
}

Results import_nms(const Call& c) {
  const ClassNms options{c.optional(2) ? c.size(2) : 0, c.optional(3) ? cast(DType::F64, c.scalar(3)) : 0.0,
                         c.optional(4) ? c.scalar(4) : Expr(), c.flag("center_point_box")};
  return nms_by_class(c.g, c[0], c[1], options);
}

/// Flags past the end of the axis are ignored.
Results import_compress(const Call& c) {
  const Value x = along_axis_or_flat(c);
  const int axis = normalize_axis(c.integer("axis", 0), x.rank());
  require_rank(c[1], 1);
  return compress(c.g, x, slice(c.g, c[1], {{0, 0, x.shape()[axis]}}), axis);
}

Results import_topk(const Call& c) {
  c.flag("sorted");  // Any order will do if it is off.
  const Expr k = c.g.to_index(c.has("k") ? c.integer("k") : cast(DType::I64, c.scalar(1)));
  return topk(c.g, c[0], k, c.integer("axis", -1), c.flag("largest", true));
}

constexpr Importer kImporters[] = {
    {"Compress", import_compress},
    {"NonMaxSuppression", import_nms},
    {"NonZero", [](const Call& c) -> Results { return nonzero(c.g, c[0]); }},
    {"Scatter", import_scatter_elements},
    {"ScatterElements", import_scatter_elements},
    {"ScatterND", import_scatter_nd},
    {"TopK", import_topk},
    {"Unique",
     [](const Call& c) -> Results {
       return unique(c.g, along_axis_or_flat(c), c.integer("axis", 0), c.flag("sorted", true));
     }},
};

}  // namespace

std::span<const Importer> selection_importers() { return kImporters; }

}  // namespace treadle::onnx
