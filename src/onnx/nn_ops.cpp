// Reductions, scans and the layers of neural networks.

#include "ir/printer.h"
#include "onnx/call.h"
#include "ops/elementwise.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/reduction.h"
#include "ops/resize.h"
#include "ops/roi.h"
#include "ops/scan.h"
#include "ops/window.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Ints reduced_axes(const Call& c) {
  const Ints axes = c.constants("axes", 1).value_or(Ints());
  return !c.flag("noop_with_empty_axes") && axes.empty() ? axis_range(0, c[0].rank()) : axes;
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

Window window_of(const Call& c) {
  const size_t mode = c.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
  return {.size = c.integers("kernel_shape"),
          .strides = c.integers("strides"),
          .dilations = c.integers("dilations"),
          .pads = c.has("pads") && mode == 0 ? c.integers("pads") : Ints(),
          .padding = mode == 3 ? Window::Padding::Explicit : static_cast<Window::Padding>(mode),
          .ceil_mode = c.flag("ceil_mode")};
}

Results import_batch_norm(const Call& c) {
  if (c.flag("training_mode") || c.node.outputs.size() > 1) fail("training mode is not supported");
  if (!c.flag("spatial", true)) fail("statistics for each position (spatial=0) are not supported");
  return batch_norm(c.g, c[0], c[1], c[2], c[3], c[4], c.real("epsilon", 1e-5F));
}

template <auto Scan>
Results import_scan(const Call& c) {
  const Ints axis = c.constants(1);
  if (axis.size() != 1) fail("one axis is needed, but {} are given", axis.size());
  return Scan(c.g, c[0], axis[0], c.flag("exclusive"), c.flag("reverse"));
}

Results import_gemm(const Call& c) {
  const auto operand = [&](size_t input, const char* is_transposed) {
    Ints axes = axis_range(0, c[input].rank());
    if (!c.flag(is_transposed) || axes.size() < 2) return c[input];
    std::swap(axes.back(), axes[axes.size() - 2]);
    return transpose(c.g, c[input], axes);
  };
  const Value a = operand(0, "transA");
  return gemm(c.g, a, operand(1, "transB"), c.optional(2), c.real("alpha", 1), c.real("beta", 1));
}

Results import_layer_norm(const Call& c) {
  Values results = layer_norm(c.g, c[0], c[1], c.optional(2), c.integer("axis", -1), c.real("epsilon", 1e-5F));
  for (size_t i = 1; i < results.size() && i < c.node.outputs.size(); ++i)
    results[i] = astype(c.g, results[i], dtype_of(c.integer("stash_type", 1)));
  return results;
}

Results import_max_roi_pool(const Call& c) {
  const Ints size = c.integers("pooled_shape");
  if (size.size() != 2) fail("pooled_shape must have 2 entries");
  return roi_pool(c.g, c[0], c[1], {size[0], size[1], c.real("spatial_scale", 1)});
}

Resampling resampling_of(const Call& c) {
  Resampling how{static_cast<Resampling::Filter>(c.choice("mode", {"nearest", "linear", "cubic"})),
                 static_cast<Resampling::Grid>(c.choice("coordinate_transformation_mode",
                                                        {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                                         "align_corners", "asymmetric", "tf_crop_and_resize"})),
                 static_cast<Resampling::Rounding>(
                     c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
                 c.real("cubic_coeff_a", -0.75),
                 c.flag("exclude_outside"),
                 c.flag("antialias"),
                 c.real("extrapolation_value", 0)};
  if (c.opset < 11) {
    how.grid = Resampling::Grid::Asymmetric;
    how.rounding = Resampling::Rounding::Floor;
  }
  return how;
}

/// Gives all axes the one scale that makes none larger, or none smaller, than its size.
void keep_aspect_ratio(const Call& c, std::vector<ResizedAxis>& axes, Op choose) {
  const auto length = [&](const ResizedAxis& to) { return cast(DType::F64, c[0].shape()[to.axis]); };
  Expr scale = identity_of(choose, DType::F64);
  for (const ResizedAxis& to : axes) scale = apply(choose, {scale, cast(DType::F64, to.size) / length(to)});
  for (ResizedAxis& to : axes) {
    to.scale = scale;
    to.size = c.g.to_index(cast(DType::I64, scale * length(to) + 0.5));
  }
}

Results import_resize(const Call& c) {
  const Value& x = c[0];
  const Resampling how = resampling_of(c);
  const Ints numbers = c.has("axes") ? c.integers("axes") : axis_range(0, x.rank());
  axis_mask(numbers, x.rank());
  const int64_t count = std::ssize(numbers);
  const auto entry = [&](size_t input, int64_t per_axis, int64_t position) {
    c.g.require(eq(product(c[input].shape()), per_axis * count),
                "{} axes need {} entries in input {}, but its shape is {}",
                {Expr(count), Expr(per_axis * count), Expr(input), c[input].shape()});
    return c.g.element(c[input], position);
  };
  const bool has_sizes = c.optional(3) && !is_int(product(c[3].shape()), 0);
  std::vector<ResizedAxis> axes;
  for (int64_t i = 0; i < count; ++i) {
    ResizedAxis& to = axes.emplace_back(ResizedAxis{normalize_axis(numbers[i], x.rank())});
    if (has_sizes) {
      to.size = c.g.to_index(cast(DType::I64, entry(3, 1, i)));
    } else {
      const Expr& length = x.shape()[to.axis];
      to.scale = cast(DType::F32, entry(c.opset < 11 ? 1 : 2, 1, i));
      c.g.require(to.scale > 0.0, "each scale must be positive");
      const bool is_whole = c.g.facts().proves(eq(apply(Op::Floor, {to.scale}), to.scale) & (to.scale < 1024.0));
      to.size = is_whole ? length * cast(DType::I64, to.scale)
                         : c.g.to_index(cast(DType::I64, cast(DType::F32, length) * to.scale));
    }
    if (how.grid == Resampling::Grid::Crop) {
      to.start = entry(1, 2, i);
      to.end = entry(1, 2, count + i);
    }
  }
  const size_t policy = c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (has_sizes && policy != 0) keep_aspect_ratio(c, axes, policy == 1 ? Op::Min : Op::Max);
  return resize(c.g, x, axes, how);
}

Results import_roi_align(const Call& c) {
  const bool is_aligned =
      c.opset >= 16 && c.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0;
  return roi_align(c.g, c[0], c[1], c[2],
                   {c.integer("output_height", 1), c.integer("output_width", 1), c.real("spatial_scale", 1)},
                   {c.integer("sampling_ratio", 0), is_aligned, c.choice("mode", {"avg", "max"}) == 1});
}

constexpr Importer kImporters[] = {
    {"ArgMax", import_arg_extremum<Op::Max>},
    {"ArgMin", import_arg_extremum<Op::Min>},
    {"AveragePool",
     [](const Call& c) -> Results { return average_pool(c.g, c[0], window_of(c), c.flag("count_include_pad")); }},
    {"BatchNormalization", import_batch_norm},
    {"Conv",
     [](const Call& c) -> Results {
       return conv(c.g, c[0], c[1], c.optional(2), window_of(c), c.integer("group", 1));
     }},
    {"CumProd", import_scan<cumprod>},
    {"CumSum", import_scan<cumsum>},
    {"Gemm", import_gemm},
    {"GlobalAveragePool", [](const Call& c) -> Results { return mean(c.g, c[0], axis_range(2, c[0].rank()), true); }},
    {"GlobalMaxPool",
     [](const Call& c) -> Results { return reduce(c.g, Op::Max, c[0], axis_range(2, c[0].rank()), true); }},
    {"LayerNormalization", import_layer_norm},
    {"LogSoftmax", [](const Call& c) -> Results { return log_softmax(c.g, c[0], softmax_axes(c)); }},
    {"MatMul", [](const Call& c) -> Results { return matmul(c.g, c[0], c[1]); }},
    {"MaxPool", [](const Call& c) -> Results { return max_pool(c.g, c[0], window_of(c)); }},
    {"MaxRoiPool", import_max_roi_pool},
    {"ReduceL1", import_norm<1, false>},
    {"ReduceL2", import_norm<2, true>},
    {"ReduceMax", import_reduce<Op::Max>},
    {"ReduceMean", [](const Call& c) -> Results { return mean(c.g, c[0], reduced_axes(c), keeps_dims(c)); }},
    {"ReduceMin", import_reduce<Op::Min>},
    {"ReduceProd", import_reduce<Op::Mul>},
    {"ReduceSum", import_reduce<Op::Add>},
    {"ReduceSumSquare", import_norm<2, false>},
    {"Resize", import_resize},
    {"RoiAlign", import_roi_align},
    {"Softmax", [](const Call& c) -> Results { return softmax(c.g, c[0], softmax_axes(c)); }},
};

}  // namespace

std::span<const Importer> nn_importers() { return kImporters; }

}  // namespace treadle::onnx
