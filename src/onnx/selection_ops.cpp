// Ops that select, order or scatter by data.

#include "onnx/call.h"
#include "ops/compaction.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/nms.h"
#include "ops/sort.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// With no axis, these ops work on the flattened tensor.
Value along_axis_or_flat(const Call& c) { return c.has("axis") ? c[0] : reshape(c.g, c[0], {product(c[0].shape())}); }

std::optional<Op> scatter_reducer(const Call& c) {
  constexpr std::optional<Op> kReducers[] = {{}, Op::Add, Op::Mul, Op::Max, Op::Min};
  return kReducers[c.choice("reduction", {"none", "add", "mul", "max", "min"})];
}

Results import_scatter_elements(const Call& c) {
  return scatter_elements(c.g, c[0], c[1], c[2], c.integer("axis", 0), scatter_reducer(c));
}

Results import_nms(const Call& c) {
  const ClassNms options{c.optional(2) ? c.g.to_index(cast(DType::I64, c.scalar(2))) : 0,
                         c.optional(3) ? cast(DType::F64, c.scalar(3)) : 0.0, c.optional(4) ? c.scalar(4) : Expr(),
                         c.flag("center_point_box")};
  return nms_by_class(c.g, c[0], c[1], options);
}

Results import_topk(const Call& c) {
  c.flag("sorted");  // Any order will do if it is off.
  const Expr k = c.g.to_index(c.has("k") ? c.integer("k") : cast(DType::I64, c.scalar(1)));
  return topk(c.g, c[0], k, c.integer("axis", -1), c.flag("largest", true));
}

constexpr Importer kImporters[] = {
    {"Compress",
     [](const Call& c) -> Results { return compress(c.g, along_axis_or_flat(c), c[1], c.integer("axis", 0)); }},
    {"NonMaxSuppression", import_nms},
    {"NonZero", [](const Call& c) -> Results { return nonzero(c.g, c[0]); }},
    {"Scatter", import_scatter_elements},
    {"ScatterElements", import_scatter_elements},
    {"ScatterND", [](const Call& c) -> Results { return scatter_nd(c.g, c[0], c[1], c[2], scatter_reducer(c)); }},
    {"TopK", import_topk},
    {"Unique",
     [](const Call& c) -> Results {
       return unique(c.g, along_axis_or_flat(c), c.integer("axis", 0), c.flag("sorted", true));
     }},
};

}  // namespace

std::span<const Importer> selection_importers() { return kImporters; }

}  // namespace treadle::onnx
