// ONNX Runtime's highest level of optimization rewrites images for its own kernels. One of shape (N, C, H, W) then
// holds the elements of (N, C / block, H, W, block), and filters are reordered to match.
//
// The file does not say what the block is. ONNX Runtime takes that of the CPU that it runs on, and so does Treadle.

#include <cmath>

#include "onnx/call.h"
#include "ops/movement.h"
#include "ops/resize.h"
#include "support/cpu.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

int64_t host_block() { return host_can_run("x86-64-v3") && !host_can_run("x86-64-v4") ? 8 : 16; }

[[noreturn]] void refuse_other_block() {
  fail(
      "ONNX Runtime optimized this file for a CPU with vectors of another width; compile the original model, or one "
      "saved with ORT_ENABLE_EXTENDED");
}

/// Ops that read the image as it is see these elements. Blocked ones take the plain image again.
Value blocked(const Call& c, const Value& image) {
  const Exprs& shape = image.shape();
  if (!is_int(c.g.facts().simplify(shape[1] % host_block()), 0)) refuse_other_block();
  const Value split = reshape(c.g, image, {shape[0], shape[1] / host_block(), host_block(), shape[2], shape[3]});
  Value result = reshape(c.g, move_axis(c.g, split, 2, -1), shape);
  c.shared.unblocked[result.buffer] = image;
  return result;
}

Value unblocked(const Call& c, const Value& image) {
  require_rank(image, 4);
  if (c.shared.unblocked.contains(image.buffer)) return c.shared.unblocked.at(image.buffer);
  const Exprs& shape = image.shape();
  const Value split = reshape(c.g, image, {shape[0], shape[1] / host_block(), shape[2], shape[3], host_block()});
  return reshape(c.g, move_axis(c.g, split, -1, 2), shape);
}

/// How much the output channels of some filters differ in size, if they are in blocks of this width: the variance of
/// their mean magnitudes, over what chance would give.
double contrast_of_channels(const Tensor& filters, int64_t block) {
  const int64_t channels = filters.shape[0];
  const int64_t each = filters.count() / channels;
  std::vector<double> sums(channels);
  double total = 0;
  double squares = 0;
  for (int64_t i = 0; i < filters.count(); ++i) {
    const double size = std::abs(filters.get(i).f);
    sums[(i / (each * block) * block) + (i % block)] += size;
    total += size;
    squares += size * size;
  }
  const double mean = total / static_cast<double>(filters.count());
  double between = 0;
  for (const double sum : sums) between += std::pow(sum - (mean * static_cast<double>(each)), 2);
  return between / (squares - (total * mean));
}

/// Trained channels differ in size, and the wrong block averages that away. That shows a file from another CPU.
void check_block(const Value& filters) {
  const Tensor* tensor = filters.constant.get();
  if (!tensor || tensor->shape[0] % 16 != 0 || tensor->shape[1] < 32 || tensor->count() == 0 ||
      tensor->count() > 1 << 18)
    return;
  const double other = contrast_of_channels(*tensor, 24 - host_block());
  if (other > 20 && other > 1.5 * contrast_of_channels(*tensor, host_block())) refuse_other_block();
}

Results import_conv(const Call& c) {
  require_rank(c[0], 4);
  require_rank(c[1], 4);
  const int64_t block = host_block();
  const Exprs& shape = c[1].shape();
  if (!is_int(shape[0] % block, 0)) refuse_other_block();
  Value filters;
  if (is_int(shape[1] % block, 0)) {
    check_block(c[1]);
    filters = reshape(c.g, c[1], {shape[0] / block, shape[1] / block, shape[2], shape[3], block, block});
    filters = transpose(c.g, filters, {0, 5, 1, 4, 2, 3});
  } else {
    filters = move_axis(c.g, reshape(c.g, c[1], {shape[0] / block, shape[1], shape[2], shape[3], block}), -1, 1);
  }
  // Fewer channels than a block come as they are.
  const Value x = c.g.facts().proves(c[0].shape()[1] < block) ? c[0] : unblocked(c, c[0]);
  const Value addend = c.optional(3) ? unblocked(c, c[3]) : Value();
  return blocked(c, c.as("com.microsoft.FusedConv", {x, reshape(c.g, filters, shape), c.optional(2), addend})[0]);
}

Results import_pool(const Call& c) {
  NodeProto plain = c.node;
  plain.domain.clear();
  const Call call{c.g, c.shared, plain, c.opset, {}, c.import_subgraph};
  const Value result = call.as(plain.op, {unblocked(c, c[0])})[0];
  c.attributes_read.merge(call.attributes_read);
  return blocked(c, result);
}

Results import_reorder_input(const Call& c) {
  require_rank(c[0], 4);
  const Value x = c.flag("channels_last") ? move_axis(c.g, c[0], -1, 1) : c[0];
  const Exprs none(4, 0);
  return blocked(c, pad(c.g, x, none, replaced(none, 1, -x.shape()[1] % host_block()), number(x.dtype(), 0)));
}

Results import_reorder_output(const Call& c) {
  const Value x = slice(c.g, unblocked(c, c[0]), {{1, 0, c.g.to_index(c.integer("channels"))}});
  return c.flag("channels_last") ? move_axis(c.g, x, 1, -1) : x;
}

Results import_upsample(const Call& c) {
  using Grid = Resampling::Grid;
  constexpr Grid kGrids[] = {Grid::Asymmetric, Grid::AlignCorners, Grid::HalfPixel};
  const Value x = unblocked(c, c[0]);
  const Ints scales = c.integers("scales");
  if (scales.size() != 4) fail("scales must have 4 entries");
  const bool is_linear = c.choice("mode", {"nearest", "linear"}) == 1;
  const Grid grid = kGrids[c.choice("coordinate_transformation_mode", {"asymmetric", "align_corners", "half_pixel"})];
  std::vector<ResizedAxis> axes;
  for (const int axis : {2, 3}) {
    if (scales[axis] < 1 || scales[axis] > 1 << 16) fail("a scale cannot be {}", scales[axis]);
    axes.push_back({axis, x.shape()[axis] * scales[axis], number(DType::F32, static_cast<double>(scales[axis]))});
  }
  const Resampling how{is_linear ? Resampling::Filter::Linear : Resampling::Filter::Nearest,
                       is_linear ? grid : Grid::Asymmetric, Resampling::Rounding::Floor};
  return blocked(c, resize(c.g, x, axes, how));
}

constexpr Importer kImporters[] = {
    {"com.microsoft.nchwc.AveragePool", import_pool},
    {"com.microsoft.nchwc.Conv", import_conv},
    {"com.microsoft.nchwc.GlobalAveragePool", import_pool},
    {"com.microsoft.nchwc.GlobalMaxPool", import_pool},
    {"com.microsoft.nchwc.MaxPool", import_pool},
    {"com.microsoft.nchwc.ReorderInput", import_reorder_input},
    {"com.microsoft.nchwc.ReorderOutput", import_reorder_output},
    {"com.microsoft.nchwc.Upsample", import_upsample},
};

}  // namespace

std::span<const Importer> blocked_importers() { return kImporters; }

}  // namespace treadle::onnx
