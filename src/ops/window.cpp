#include "ops/window.h"

#include <algorithm>
#include <cmath>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

Ints checked_list(const Ints& given, size_t count, int64_t least, std::string_view name) {
  if (given.empty() && name != "window size") return Ints(count, least);
  if (given.size() != count) fail("the {} {} must have {} entries", name, str(given), count);
  const auto is_valid = [&](int64_t n) { return n >= least && n < (1 << 20); };
  if (!std::ranges::all_of(given, is_valid))
    fail("the {} {} must be at least {} and below 2^20", name, str(given), least);
  return given;
}

/// Where a window goes on one tensor.
struct Geometry {
  Ints size;
  Ints strides;
  Ints dilations;
  Exprs before;  ///< These have an entry per spatial axis.
  Exprs after;
  Exprs overhang;  ///< Further padding after, for a last window that hangs over the end.
  Exprs positions;

  Geometry(GraphBuilder& g, const Value& x, const Window& window) {
    require_rank_at_least(x, 3);
    const size_t rank = x.shape().size() - 2;
    const Window whole = completed(window, rank);
    size = whole.size;
    strides = whole.strides;
    dilations = whole.dilations;
    const Ints& pads = whole.pads;
    for (size_t axis = 0; axis < rank; ++axis) {
      const Expr& length = x.shape()[axis + 2];
      const int64_t reach = whole.reach(axis);
      const int64_t stride = strides[axis];
      Expr count = ceil_div(length, stride);
      if (window.padding == Window::Padding::Explicit) {
        before.emplace_back(pads[axis]);
        after.emplace_back(pads[axis + rank]);
        const Expr slack = length + before[axis] + after[axis] - reach;
        const Expr steps = window.may_exceed_input ? apply(Op::TruncDiv, {slack, stride}) : slack / stride;
        count = (window.ceil_mode ? ceil_div(slack, stride) : steps) + 1;
        if (window.ceil_mode) count = count - cast(DType::I64, (count - 1) * stride >= length + before[axis]);
      } else {
        const Expr total = max((count - 1) * stride + reach - length, 0);
        before.push_back((window.padding == Window::Padding::SameLower ? total + 1 : total) / 2);
        after.push_back(total - before[axis]);
      }
      const Expr may_be_empty = (length > 0) & window.may_exceed_input;
      g.require(ErrorKind::DegenerateSize, (count > 0) | (eq(count, 0) & may_be_empty),
                "the window {} does not fit the input {}", {to_exprs(size), x.shape()});
      positions.push_back(g.facts().simplify(count));
      const bool may_overhang = window.ceil_mode || window.may_exceed_input;
      overhang.push_back(may_overhang ? max((count - 1) * stride + reach - length - before[axis] - after[axis], 0) : 0);
    }
  }

  Value padded(GraphBuilder& g, const Value& x, const Expr& fill) const {
    Exprs ends = {0, 0};
    for (size_t axis = 0; axis < after.size(); ++axis) ends.push_back(after[axis] + overhang[axis]);
    return pad(g, x, g.facts().simplify(joined({0, 0}, before)), g.facts().simplify(ends), fill);
  }

  /// `channels`, the spatial axes, `reduced`, then the window's axes.
  std::vector<std::string> loop_names(std::vector<std::string> channels,
                                      const std::vector<std::string>& reduced) const {
    const auto spatial = [&](size_t axis) {
      return size.size() > 3 ? "s" + std::to_string(axis) : std::string(1, "dhw"[3 - size.size() + axis]);
    };
    for (size_t axis = 0; axis < size.size(); ++axis) channels.push_back(spatial(axis));
    channels.insert(channels.end(), reduced.begin(), reduced.end());
    for (size_t axis = 0; axis < size.size(); ++axis) channels.push_back("k" + spatial(axis));
    return channels;
  }

  /// The element of the padded tensor at `tap` of the window for the result's element `at`.
  Exprs source(Indices at, const Expr& channel, Indices tap) const {
    Exprs indices = {at[0], channel};
    for (size_t axis = 0; axis < size.size(); ++axis)
      indices.push_back(at[axis + 2] * strides[axis] + tap[axis] * dilations[axis]);
    return indices;
  }
};

Value pool(GraphBuilder& g, const std::string& name, const Value& x, const Geometry& geometry, Op reducer) {
  const Value padded = geometry.padded(g, x, identity_of(reducer, x.dtype()));
  return g.reduce(
      name, joined(part(x.shape(), 0, 2), geometry.positions), reducer, to_exprs(geometry.size),
      [&](Indices i, Indices k) { return cast(accumulator_type(x.dtype()), padded(geometry.source(i, i[1], k))); },
      geometry.loop_names({"n", "c"}, {}));
}

Geometry conv_geometry(GraphBuilder& g, const Value& x, const Exprs& weight, const Value& bias, Window window,
                       int64_t groups) {
  require_numeric(x);
  require_rank_at_least(x, 3);
  if (weight.size() != x.shape().size())
    fail("the input {} and the weight {} differ in rank", str(x.shape()), str(weight));
  window = sized_by(g, window, weight);
  const Expr& outputs = weight[0];
  const Expr& group_inputs = weight[1];
  if (groups < 1 || groups > kMaxSize) fail("the number of groups cannot be {}", groups);
  g.require(eq(x.shape()[1], group_inputs * groups) & eq(outputs % groups, 0),
            "cannot convolve {} with {} in {} group(s)", {x.shape(), weight, Expr(groups)});
  if (bias)
    g.require(bias.rank() == 1 ? eq(bias.shape()[0], outputs) : false, "the bias {} does not fit the weight {}",
              {bias.shape(), weight});

  return {g, x, window};
}

bool is_finite_constant(const Value& x) {
  for (int64_t i = 0; x.constant && is_float(x.dtype()) && i < x.constant->count(); ++i) {
    if (!std::isfinite(x.constant->get(i).f)) return false;
  }
  return x.constant != nullptr;
}

/// Drops the taps that meet only padding, as a wide dilation has on a small image, and returns the rest of the weight.
/// Their products are zero, unless a weight is not finite.
Value without_idle_taps(GraphBuilder& g, const Value& weight, Geometry& geometry, const Exprs& image) {
  Value kept = weight;
  for (int axis = 0; axis < std::ssize(geometry.size); ++axis) {
    const auto sizes =
        as_ints({image[axis + 2], geometry.positions[axis], geometry.before[axis], geometry.after[axis]});
    if (!sizes) continue;
    const int64_t dilation = geometry.dilations[axis];
    const int64_t travel = ((*sizes)[1] - 1) * geometry.strides[axis];
    const auto meets_image = [&](int64_t tap) {
      const int64_t start = (tap * dilation) - (*sizes)[2];
      return start < (*sizes)[0] && start + travel >= 0;
    };
    int64_t first = 0;
    int64_t last = 0;
    while (first + 1 < geometry.size[axis] && !meets_image(first)) ++first;
    while (first + last + 1 < geometry.size[axis] && !meets_image(geometry.size[axis] - 1 - last)) ++last;
    if (first + last == 0 || first * dilation > (*sizes)[2] || last * dilation > (*sizes)[3] ||
        !is_finite_constant(weight))
      continue;
    kept = slice_axis(g, kept, axis + 2, first, geometry.size[axis] - last, 1);
    geometry.size[axis] -= first + last;
    geometry.before[axis] = geometry.before[axis] - first * dilation;
    geometry.after[axis] = geometry.after[axis] - last * dilation;
  }
  return kept;
}

Value with_bias(GraphBuilder& g, const Value& sums, const Value& bias) {
  if (!bias) return sums;
  return g.compute("bias", sums.shape(), [&](Indices i) { return sums(i) + cast(sums.dtype(), bias({i[1]})); });
}

}  // namespace

Window completed(Window window, size_t rank) {
  window.size = checked_list(window.size, rank, 1, "window size");
  window.strides = checked_list(window.strides, rank, 1, "strides");
  window.dilations = checked_list(window.dilations, rank, 1, "dilations");
  window.pads = checked_list(window.pads, 2 * rank, 0, "pads");
  return window;
}

Value conv(GraphBuilder& g, const Value& x, const Value& weight, const Value& bias, Window window, int64_t groups,
           std::optional<DType> sum_dtype) {
  require_same_dtype({x, weight, sum_dtype ? Value() : bias});
  Geometry geometry = conv_geometry(g, x, weight.shape(), bias, std::move(window), groups);
  const Value taps = without_idle_taps(g, weight, geometry, x.shape());
  const Expr& outputs = weight.shape()[0];
  const Expr& group_inputs = weight.shape()[1];
  const Value padded = geometry.padded(g, x, number(x.dtype(), 0));
  // A depthwise kernel reads neighbouring channels together, so its weight is stored with them last.
  const bool is_depthwise = groups > 1 && is_int(group_inputs, 1);
  Ints channels_last = axis_range(1, x.rank());
  channels_last.push_back(0);
  const Value filter = is_depthwise ? transpose(g, taps, channels_last) : taps;
  const DType working = sum_dtype.value_or(accumulator_type(x.dtype()));
  const Value sums = g.reduce(
      {"conv", {Trait::Convolution}}, joined({x.shape()[0], outputs}, geometry.positions), Op::Add,
      part(taps.shape(), 1),
      [&](Indices i, Indices k) {
        const Expr channel = groups == 1 ? k[0] : i[1] / (outputs / groups) * group_inputs + k[0];
        return cast(working, padded(geometry.source(i, channel, part(k, 1)))) *
               cast(working, filter(is_depthwise ? joined(k, {i[1]}) : joined({i[1]}, k)));
      },
      geometry.loop_names({"n", "co"}, {"ci"}), channels_last_order(x.rank()));
  return astype(g, with_bias(g, sums, bias), sum_dtype.value_or(x.dtype()));
}

Value sparse_conv(GraphBuilder& g, const Value& x, const Sparse& weight, const Value& bias, const Window& window) {
  require_same_dtype({x, weight.data, bias});
  const Geometry geometry = conv_geometry(g, x, weight.shape, bias, window, 1);
  const Value padded = geometry.padded(g, x, number(x.dtype(), 0));
  const Value sums = sparse_sum(g, "sparse_conv", joined({x.shape()[0], weight.shape[0]}, geometry.positions), 1,
                                weight, accumulator_type(x.dtype()),
                                [&](Indices i, Indices k) { return padded(geometry.source(i, k[0], part(k, 1))); });
  return astype(g, with_bias(g, sums, bias), x.dtype());
}

Window sized_by(const GraphBuilder& g, Window window, const Exprs& weight) {
  const auto taps = as_ints(g.facts().simplify(part(weight, 2)));
  if (!taps) fail("the window of the weight {} must have a fixed size", str(weight));
  if (!window.size.empty() && window.size != *taps)
    fail("the window size {} is not that of the weight {}", str(window.size), str(weight));
  window.size = *taps;
  return window;
}

Value max_pool(GraphBuilder& g, const Value& x, const Window& window) {
  require_comparable(x);
  return astype(g, pool(g, "max_pool", x, Geometry(g, x, window), Op::Max), x.dtype());
}

Value max_pool_positions(GraphBuilder& g, const Value& x, const Value& maxima, const Window& window,
                         bool is_column_major) {
  const Geometry geometry(g, x, window);
  const Exprs sizes = part(x.shape(), 2);
  Value first =
      g.reduce("max_pool_positions", maxima.shape(), Op::Min, to_exprs(geometry.size), [&](Indices i, Indices k) {
        Exprs at = geometry.source(i, i[1], k);
        Expr inside = true;
        for (size_t axis = 0; axis < sizes.size(); ++axis) {
          Expr& index = at[axis + 2] = at[axis + 2] - geometry.before[axis];
          inside = inside & (index >= 0) & (index < sizes[axis]);
        }
        return if_else(inside, select(eq(x(at), maxima(i)) | ne(x(at), x(at)), linearize(part(at, 2), sizes), kMaxSize),
                       kMaxSize);
      });
  if (!is_column_major) return first;
  return elementwise(g, "position", {first}, [&](const Exprs& e) {
    const Exprs at = delinearize(e[0], sizes);
    return linearize({at.rbegin(), at.rend()}, {sizes.rbegin(), sizes.rend()});
  });
}

Value sum_pool(GraphBuilder& g, const Value& x, const Window& window) {
  require_numeric(x);
  return astype(g, pool(g, "sum_pool", x, Geometry(g, x, window), Op::Add), x.dtype());
}

Value average_pool(GraphBuilder& g, const Value& x, const Window& window, bool count_padding) {
  require_float(x);
  const Geometry geometry(g, x, window);
  const Value total = pool(g, "sum_pool", x, geometry, Op::Add);
  return g.compute("average_pool", total.shape(), [&](Indices i) {
    Expr count = 1;
    for (size_t axis = 0; axis < geometry.size.size(); ++axis) {
      const Expr data_end = geometry.before[axis] + x.shape()[axis + 2];
      const auto taps_before = [&](const Expr& position) {
        return clamp(ceil_div(position - i[axis + 2] * geometry.strides[axis], geometry.dilations[axis]), 0,
                     geometry.size[axis]);
      };
      count = count * (count_padding ? taps_before(data_end + geometry.after[axis])
                                     : taps_before(data_end) - taps_before(geometry.before[axis]));
    }
    return cast(x.dtype(), total(i) / cast(total.dtype(), count));
  });
}

std::span<const TableRow> window_rows() {
  static constexpr TableRow kRows[] = {
      row<average_pool>("average_pool"), row<conv>("conv"),
      row<max_pool>("max_pool"),         row<max_pool_positions>("max_pool_positions"),
      row<sparse_conv>("sparse_conv"),   row<sum_pool>("sum_pool"),
  };
  return kRows;
}

}  // namespace treadle::ops
