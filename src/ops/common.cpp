#include "ops/common.h"

#include <numeric>

#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::ops {
namespace {

/// Whether `b` is 1 whenever `a` is.
bool is_one_only_with(Facts facts, const Expr& a, const Expr& b) {
  if (facts.proves(ne(a, 1))) return true;
  facts.assume(eq(a, 1));
  return facts.proves(eq(b, 1));
}

}  // namespace

int normalize_axis(int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("axis {} is out of range for rank {}", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<bool> axis_mask(const Ints& axes, int rank) {
  std::vector<bool> mask(rank);
  for (int64_t axis : axes) {
    if (mask[normalize_axis(axis, rank)]) fail("the axes {} name axis {} twice", str(axes), axis);
    mask[normalize_axis(axis, rank)] = true;
  }
  return mask;
}

Ints axis_range(int64_t first, int64_t end) {
  Ints axes(std::max<int64_t>(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

std::vector<int> channels_last_order(int rank) {
  std::vector<int> order(rank);
  std::iota(order.begin() + 1, order.end(), 2);
  order.back() = 1;
  return order;
}

Exprs part(const Exprs& exprs, int first, std::optional<int> end) {
  const auto at = [&](int position) { return position < 0 ? exprs.end() + position : exprs.begin() + position; };
  return {at(first), end ? at(*end) : exprs.end()};
}

Exprs joined(Exprs first, const Exprs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Exprs replaced(Exprs exprs, int position, const Expr& e) {
  exprs[position] = e;
  return exprs;
}

Exprs broadcast_shapes(GraphBuilder& g, const Exprs& a, const Exprs& b) {
  const size_t rank = std::max(a.size(), b.size());
  Exprs shape;
  for (size_t back = rank; back > 0; --back) {
    const Expr x = back <= a.size() ? g.facts().simplify(a[a.size() - back]) : 1;
    const Expr y = back <= b.size() ? g.facts().simplify(b[b.size() - back]) : 1;
    if (same(x, y) || is_int(x, 1) || is_int(y, 1)) {
      shape.push_back(is_int(x, 1) ? y : x);
      continue;
    }
    // A side stretches only if it can be 1 while the other is not.
    const bool x_stretches = !is_one_only_with(g.facts(), x, y);
    const bool y_stretches = !is_one_only_with(g.facts(), y, x);
    g.require(eq(x, y) | (eq(x, 1) & x_stretches) | (eq(y, 1) & y_stretches), "cannot broadcast {} with {}: {} != {}",
              {a, b, x, y});
    shape.push_back(!x_stretches ? x : !y_stretches ? y : select(eq(x, 1), y, x));
  }
  return shape;
}

Exprs broadcast_indices(const GraphBuilder& g, const Exprs& from, const Exprs& to, Indices at) {
  Exprs indices;
  for (size_t axis = 0, other = to.size() - from.size(); axis < from.size(); ++axis, ++other) {
    const bool matches = g.facts().proves_equal(from[axis], to[other]);
    indices.push_back(matches ? at[other] : at[other] * cast(DType::I64, ne(from[axis], 1)));
  }
  return indices;
}

void require_broadcastable(GraphBuilder& g, const Value& x, const Exprs& shape) {
  constexpr std::string_view kMessage = "cannot broadcast {} to {}";
  g.require(x.shape().size() <= shape.size(), kMessage, {x.shape(), shape});
  for (int back = 1; back <= x.rank(); ++back) {
    const Expr& size = x.shape()[x.rank() - back];
    g.require(eq(size, shape[shape.size() - back]) | eq(size, 1), kMessage, {x.shape(), shape});
  }
}

void add_routine(GraphBuilder& g, const OpKind& op, const Values& outputs, std::vector<Loop> loops, const Stmt& body,
                 Routine routine) {
  const Stage stage{.name = outputs[0].name(),
                    .loops = std::move(loops),
                    .body = body,
                    .routine = std::make_shared<const Routine>(with_new_axes(std::move(routine)))};
  g.add_loops(op, outputs, {{stage}, {}});
}

Value table(GraphBuilder& g, const OpKind& op, const Exprs& shape, const std::function<Expr(Indices)>& element,
            std::vector<int> order) {
  if (order.empty()) {
    order.resize(shape.size());
    std::iota(order.begin(), order.end(), 0);
  }
  Compute compute{.axes = make_loops("i", shape), .order = std::move(order)};
  compute.value = element(vars_of(compute.axes));
  return g.add_compute(op, compute);
}

Stage zero_stage(const Value& value) {
  const std::vector<Loop> axes = make_loops("i", value.shape());
  return {value.name() + ".zero", axes, {}, store(value.buffer, vars_of(axes), 0)};
}

void require_shape(GraphBuilder& g, const Value& x, const Exprs& shape) {
  Expr fits = x.shape().size() == shape.size();
  for (int axis = 0; axis < x.rank() && !is_int(fits, 0); ++axis) fits = fits & eq(x.shape()[axis], shape[axis]);
  g.require(fits, "{} must have the shape {}, not {}", {quote(x.name()), shape, x.shape()});
}

void require_rank(const Value& x, int rank) {
  if (x.rank() != rank) fail("{} must have {} dimensions, but its shape is {}", quote(x.name()), rank, str(x.shape()));
}

void require_integer(const Value& x) {
  if (!is_integer(x.dtype())) fail("{} must hold integers, but it is {}", quote(x.name()), str(x.dtype()));
}

void require_same_dtype(const Values& values) {
  for (const Value& value : values) {
    if (!value || value.dtype() == values[0].dtype()) continue;
    fail("the operands must have one dtype, but {} is {} and {} is {}", quote(values[0].name()), str(values[0].dtype()),
         quote(value.name()), str(value.dtype()));
  }
}

void require_float(const Value& x) {
  if (!is_float(x.dtype())) fail("{} must be a float tensor, but it is {}", quote(x.name()), str(x.dtype()));
}

void require_comparable(const Value& x) {
  if (x.dtype() != DType::Bool) require_numeric(x);
}

void require_numeric(const Value& x) {
  if (x.dtype() == DType::Bool || is_tiny(x.dtype()))
    fail("{} must be a numeric tensor, but it is {}", quote(x.name()), str(x.dtype()));
}

void require_rank_at_least(const Value& x, int rank) {
  if (x.rank() < rank)
    fail("{} must have at least {} dimensions, but its shape is {}", quote(x.name()), rank, str(x.shape()));
}

}  // namespace treadle::ops
