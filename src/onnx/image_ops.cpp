// Convolutions, pools and resampling.

#include "ir/printer.h"
#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/roi.h"
#include "ops/sampling.h"
#include "ops/transposed_window.h"
#include "ops/window.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Window window_of(const Call& c) {
  const bool is_blank = c.has("auto_pad") && c.text("auto_pad").empty();
  const size_t mode = is_blank ? 0 : c.choice("auto_pad", {"NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"});
  return {.size = c.integers("kernel_shape"),
          .strides = c.integers("strides"),
          .dilations = c.integers("dilations"),
          .pads = c.has("pads") && mode == 0 ? c.integers("pads") : Ints(),
          .padding = mode == 3 ? Window::Padding::Explicit : static_cast<Window::Padding>(mode),
          .ceil_mode = c.flag("ceil_mode")};
}

/// Unlike a convolution's, it may be larger than the input.
Window pool_window(const Call& c) {
  require_rank_at_least(c[0], 3);
  const size_t rank = c[0].rank() - 2;
  Window window = completed(window_of(c), rank);
  window.may_exceed_input = c.shared.allows_degenerate_sizes;
  for (size_t axis = 0; axis < rank; ++axis) {
    const Expr padded = c[0].shape()[axis + 2] + window.pads[axis] + window.pads[axis + rank];
    window.may_exceed_input |= c.g.facts().proves(padded < window.reach(axis));
  }
  return window;
}

Results import_average_pool(const Call& c) {
  const Window window = pool_window(c);
  const bool counts_padding = c.flag("count_include_pad");
  // In two cases, ONNX Runtime also counts the taps that hang past the padding.
  const bool is_quantized = !c.node.domain.empty();
  const bool is_old_and_too_large = c.opset < 19 && window.may_exceed_input && !window.ceil_mode;
  if (!counts_padding || !(is_quantized || is_old_and_too_large))
    return average_pool(c.g, c[0], window, counts_padding);
  return elementwise(c.g, "average_pool", {sum_pool(c.g, widened(c.g, c[0]), window)}, [&](const Exprs& e) {
    return cast(c[0].dtype(), e[0] / cast(e[0]->dtype, product(to_exprs(window.size))));
  });
}

Results import_max_roi_pool(const Call& c) {
  const Ints size = c.integers("pooled_shape");
  if (size.size() != 2) fail("pooled_shape must have 2 entries");
  return roi_pool(c.g, c[0], c[1], {size[0], size[1], c.real("spatial_scale", 1)});
}

Resampling resampling_of(const Call& c) {
  Resampling how{static_cast<Resampling::Filter>(c.choice("mode", {"nearest", "linear", "cubic"})),
                 static_cast<Resampling::Grid>(
                     c.choice("coordinate_transformation_mode",
                              {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                               "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"})),
                 static_cast<Resampling::Rounding>(
                     c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
                 c.real("cubic_coeff_a", -0.75),
                 c.flag("exclude_outside"),
                 c.flag("antialias"),
                 c.real("extrapolation_value", 0)};
  if (c.opset < 11) {
    how.grid = Resampling::Grid::Asymmetric;
    how.rounding = Resampling::Rounding::UpIfShrinking;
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

Results import_upsample(const Call& c) {
  const std::vector<double> given = c.has("scales") ? c.attribute("scales").reals : std::vector<double>();
  return c.as(
      "Resize",
      {c[0],
       c.has("scales") ? c.g.constant(to_tensor({.type = 1, .shape = {std::ssize(given)}, .reals = given})) : c[1]},
      10);
}

Results import_max_pool(const Call& c) {
  const Value maxima = max_pool(c.g, c[0], pool_window(c));
  const bool is_column_major = c.flag("storage_order");
  if (!c.wants(1)) return maxima;
  const Value within = max_pool_positions(c.g, c[0], maxima, pool_window(c), is_column_major);
  return Values{maxima, c.g.compute("position", within.shape(), [&](Indices i) {
                  return (i[0] * c[0].shape()[1] + i[1]) * product(part(c[0].shape(), 2)) + within(i);
                })};
}

Results import_max_unpool(const Call& c) {
  const Value& x = c[0];
  require_rank_at_least(x, 3);
  require_shape(c.g, c[1], x.shape());
  const size_t rank = x.rank() - 2;
  const Window window = completed(window_of(c), rank);
  Exprs shape = x.shape();
  for (size_t i = 0; i < rank; ++i)
    shape[i + 2] = (shape[i + 2] - 1) * window.strides[i] + window.size[i] - window.pads[i] - window.pads[i + rank];
  if (c.optional(2)) shape = c.sizes(2);
  return reshape(
      c.g,
      scatter_elements(c.g, ravel(c.g, full(c.g, shape, number(x.dtype(), 0))), ravel(c.g, c[1]), ravel(c.g, x), 0, {}),
      shape);
}

Value lp_pool(const Call& c, const std::function<Value(const Value&)>& sum) {
  const Value wide = widened(c.g, c[0]);
  const auto order = static_cast<double>(c.integer("p", 2));
  const Value total = sum(power(c.g, primitive(c.g, "abs", Op::Abs, {wide}), c.g.scalar(wide.dtype(), order)));
  return astype(
      c.g,
      order == 2 ? primitive(c.g, "sqrt", Op::Sqrt, {total}) : power(c.g, total, c.g.scalar(wide.dtype(), 1 / order)),
      c[0].dtype());
}

Results import_conv_transpose(const Call& c) {
  Exprs sizes = to_exprs(c.integers("output_shape"));
  if (std::ssize(sizes) == c[0].rank() && sizes.size() > 2) sizes = part(sizes, 2);
  return conv_transpose(c.g, c[0], c[1], c.optional(2), window_of(c), c.integer("group", 1),
                        c.integers("output_padding"), sizes);
}

Results import_col2im(const Call& c) {
  Window window = window_of(c);
  window.size = c.constants(2);
  return fold_columns(c.g, c[0], c.sizes(1), window);
}

Results import_grid_sample(const Call& c) {
  const size_t mode = c.choice("mode", {"linear", "cubic", "nearest", "bilinear", "bicubic"});
  return grid_sample(c.g, c[0], c[1], static_cast<Resampling::Filter>((mode + 1) % 3),
                     static_cast<Border>(c.choice("padding_mode", {"zeros", "border", "reflection"})),
                     c.flag("align_corners"));
}

Results import_affine_grid(const Call& c) {
  const Exprs sizes = c.sizes(1);
  if (sizes.size() < 3) fail("the size {} has no spatial axes", str(sizes));
  return affine_grid(c.g, c[0], part(sizes, 2), c.flag("align_corners"));
}

Results import_causal_conv(const Call& c) {
  const Value& x = c[0];
  require_rank(x, 3);
  require_rank(c[1], 3);
  const Window window = completed({.size = {1}, .dilations = {c.integer("dilation", 1)}}, 1);
  const auto channels = as_int(c.g.facts().simplify(c[1].shape()[0]));
  if (!channels) fail("the weight {} must have a fixed shape", str(c[1].shape()));
  const Exprs kept = replaced(x.shape(), 2, (c[1].shape()[2] - 1) * window.dilations[0]);
  if (c.optional(3)) require_shape(c.g, c[3], kept);
  const Value all = concatenate(c.g, {c.optional(3) ? c[3] : full(c.g, kept, number(x.dtype(), 0)), x}, 2);
  // One step of padding keeps the window inside even if there is no input.
  const Value bias = c.optional(2) ? widened(c.g, c[2]) : Value();
  Value y = conv(c.g, all, c[1], bias, {.dilations = window.dilations, .pads = {0, 1}}, *channels,
                 accumulator_type(x.dtype()));
  if (c.choice("activation", {"none", "silu", "swish"}) != 0) y = swish(c.g, y, 1);
  return Values{astype(c.g, slice(c.g, y, {{2, 0, x.shape()[2]}}), x.dtype()),
                slice(c.g, all, {{2, x.shape()[2], kMaxSize}})};
}

constexpr Importer kImporters[] = {
    {"AffineGrid", import_affine_grid},
    {"AveragePool", import_average_pool},
    {"CausalConvWithState", import_causal_conv},
    {"Col2Im", import_col2im},
    {"Conv",
     [](const Call& c) -> Results {
       return conv(c.g, c[0], c[1], c.optional(2), window_of(c), c.integer("group", 1));
     }},
    {"ConvTranspose", import_conv_transpose},
    {"DeformConv",
     [](const Call& c) -> Results {
       return deform_conv(c.g, c[0], c[1], c[2], c.optional(3), c.optional(4), window_of(c), c.integer("group", 1),
                          c.integer("offset_group", 1));
     }},
    {"GlobalAveragePool", [](const Call& c) -> Results { return mean(c.g, c[0], axis_range(2, c[0].rank()), true); }},
    {"GlobalLpPool",
     [](const Call& c) -> Results {
       return lp_pool(c, [&](const Value& x) { return reduce(c.g, Op::Add, x, axis_range(2, x.rank()), true); });
     }},
    {"GlobalMaxPool",
     [](const Call& c) -> Results { return reduce(c.g, Op::Max, c[0], axis_range(2, c[0].rank()), true); }},
    {"GridSample", import_grid_sample},
    {"LpPool",
     [](const Call& c) -> Results {
       return lp_pool(c, [&](const Value& x) { return sum_pool(c.g, x, pool_window(c)); });
     }},
    {"MaxPool", import_max_pool},
    {"MaxRoiPool", import_max_roi_pool},
    {"MaxUnpool", import_max_unpool},
    {"Resize", import_resize},
    {"RoiAlign", import_roi_align},
    {"Upsample", import_upsample},
};

}  // namespace

std::span<const Importer> image_importers() { return kImporters; }

}  // namespace treadle::onnx
