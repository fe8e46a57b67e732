#include "ops/transposed_window.h"

#include <algorithm>

#include "ir/printer.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/table.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// What a position of the window adds at one of its taps, for an element of the result.
using Contribution = std::function<Expr(Indices result, Indices position, Indices tap)>;

Value overlap_add(GraphBuilder& g, const Exprs& shape, const Window& window, const Exprs& before,
                  const Exprs& positions, const Contribution& contribution) {
  // Without dilation, only every stride-th tap reaches an element.
  Exprs steps;
  for (size_t axis = 0; axis < positions.size(); ++axis)
    steps.emplace_back(window.dilations[axis] == 1 ? ceil_divide(window.size[axis], window.strides[axis])
                                                   : window.size[axis]);
  const auto term = [&](Indices i, Indices k) {
    Exprs position;
    Exprs tap;
    Expr reaches = true;
    for (size_t axis = 0; axis < positions.size(); ++axis) {
      const int64_t stride = window.strides[axis];
      const Expr place = i[axis + 2] + before[axis];
      const bool is_dense = window.dilations[axis] == 1;
      tap.push_back(is_dense ? place % stride + k[axis] * stride : k[axis]);
      const Expr start = place - tap[axis] * window.dilations[axis];
      position.push_back(is_dense ? place / stride - k[axis] : start / stride);
      reaches = reaches & (is_dense ? tap[axis] < window.size[axis] : eq(start % stride, 0)) & (position[axis] >= 0) &
                (position[axis] < positions[axis]);
    }
    const Expr value = contribution(i, position, tap);
    return if_else(reaches, value, number(value->dtype, 0));
  };
  const std::vector<int> order = channels_last_order(static_cast<int>(shape.size()));
  if (!is_int(product(steps), 1)) return g.reduce("overlap_add", shape, Op::Add, steps, term, {}, order);
  // Windows that do not overlap only move their results. Adding zero turns -0 into 0, as a sum does.
  Compute moved{.axes = make_loops("i", g.facts().simplify(shape)), .order = order};
  moved.value = term(vars_of(moved.axes), Exprs(steps.size(), 0)) + 0;
  return g.add_compute("overlap_add", std::move(moved));
}

}  // namespace

Value conv_transpose(GraphBuilder& g, const Value& x, const Value& weight, const Value& bias, Window window,
                     int64_t groups, const Ints& extra, const Exprs& sizes) {
  require_rank_at_least(x, 3);
  require_rank(weight, x.rank());
  require_same_dtype({x, weight, bias});
  const size_t rank = x.rank() - 2;
  window = completed(sized_by(g, window, weight.shape()), rank);
  const auto is_small = [](int64_t n) { return n >= 0 && n < (1 << 20); };
  if ((!extra.empty() && extra.size() != rank) || !std::ranges::all_of(extra, is_small) ||
      (!sizes.empty() && sizes.size() != rank))
    fail("the output's padding {} and shape {} must each have {} sizes", str(extra), str(sizes), rank);
  if (groups < 1 || groups > kMaxSize) fail("the number of groups cannot be {}", groups);
  g.require(eq(x.shape()[1], weight.shape()[0]) & eq(x.shape()[1] % groups, 0),
            "cannot convolve {} with {} in {} group(s)", {x.shape(), weight.shape(), Expr(groups)});

  // First each pixel's products with all the taps, as a pointwise convolution.
  const Expr inputs = g.facts().simplify(x.shape()[1] / groups);
  const Expr& outputs = weight.shape()[1];
  const Exprs columns = joined(joined({groups}, to_exprs(window.size)), {outputs});
  const Value matrix = g.compute("transpose", joined({product(columns), inputs}, Exprs(rank, 1)), [&](Indices i) {
    const Exprs at = delinearize(i[0], columns);
    return weight(joined({at[0] * inputs + i[1], at.back()}, part(at, 1, -1)));
  });
  const Value products = conv(g, x, matrix, {}, {}, groups, accumulator_type(x.dtype()));

  Exprs shape = {x.shape()[0], outputs * groups};
  Exprs before;
  for (size_t axis = 0; axis < rank; ++axis) {
    const Expr& length = x.shape()[axis + 2];
    const Expr whole = (length - 1) * window.strides[axis] + window.reach(axis) + (extra.empty() ? 0 : extra[axis]);
    const bool is_explicit = sizes.empty() && window.padding == Window::Padding::Explicit;
    shape.push_back(is_explicit     ? whole - window.pads[axis] - window.pads[axis + rank]
                    : sizes.empty() ? length * window.strides[axis]
                                    : sizes[axis]);
    const Expr cropped = max(whole - shape.back(), 0);
    before.push_back(
        is_explicit ? window.pads[axis]
                    : g.facts().simplify((window.padding == Window::Padding::SameUpper ? cropped : cropped + 1) / 2));
  }
  const Value sums =
      overlap_add(g, shape, window, before, part(x.shape(), 2), [&](Indices i, Indices position, Indices tap) {
        const Exprs at = groups == 1 ? Exprs{0, i[1]} : Exprs{i[1] / outputs, i[1] % outputs};
        return products(joined({i[0], linearize(joined(joined({at[0]}, tap), {at[1]}), columns)}, position));
      });
  if (!bias) return astype(g, sums, x.dtype());
  require_shape(g, bias, {shape[1]});
  return g.compute("bias", sums.shape(),
                   [&](Indices i) { return cast(x.dtype(), sums(i) + cast(sums.dtype(), bias({i[1]}))); });
}

Value fold_columns(GraphBuilder& g, const Value& columns, const Exprs& sizes, const Window& given) {
  require_rank(columns, 3);
  require_numeric(columns);
  const Window window = completed(given, sizes.size());
  Exprs positions;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const Expr slack = sizes[axis] + window.pads[axis] + window.pads[axis + sizes.size()] - window.reach(axis);
    g.require(slack >= 0, "the window {} does not fit the image {}", {to_exprs(window.size), sizes});
    positions.push_back(slack / window.strides[axis] + 1);
  }
  const Exprs taps = to_exprs(window.size);
  const Expr channels = columns.shape()[1] / product(taps);
  require_shape(g, columns, {columns.shape()[0], channels * product(taps), product(positions)});
  const Value sums = overlap_add(
      g, joined({columns.shape()[0], channels}, sizes), window, to_exprs(window.pads), positions,
      [&](Indices i, Indices position, Indices tap) {
        return cast(accumulator_type(columns.dtype()),
                    columns({i[0], i[1] * product(taps) + linearize(tap, taps), linearize(position, positions)}));
      });
  return astype(g, sums, columns.dtype());
}

std::span<const TableRow> transposed_window_rows() {
  static constexpr TableRow kRows[] = {
      row<conv_transpose>("conv_transpose"),
      row<fold_columns>("fold_columns"),
  };
  return kRows;
}

}  // namespace treadle::ops
