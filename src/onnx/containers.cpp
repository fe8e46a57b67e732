#include "onnx/containers.h"

#include <algorithm>

#include "ops/movement.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Exprs common_sizes(const Values& items) {
  Exprs sizes = items.empty() ? Exprs() : items[0].shape();
  for (const Value& item : items) {
    if (item.shape().size() != sizes.size()) return {};
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis] && !same(sizes[axis], item.shape()[axis])) sizes[axis] = {};
    }
  }
  return sizes;
}

/// `spare` is 1 where the end is a position too.
Expr checked_position(GraphBuilder& g, const Expr& position, const Expr& length, int spare) {
  g.require((position >= -length) & (position < length + spare), "position {} is out of range for a sequence of {}",
            {position, length});
  return g.facts().simplify(select(position < 0, position + length, position));
}

}  // namespace

Exprs layout_row(const Expr& offset, const Exprs& shape) {
  if (shape.size() > kLayoutWidth - 2) fail("an item of a sequence can have at most {} dimensions", kLayoutWidth - 2);
  Exprs row = joined({offset, shape.size()}, shape);
  row.resize(kLayoutWidth, 0);
  return row;
}

Container Container::of(Values items, DType dtype) {
  require_same_dtype(items);
  return {.dtype = dtype, .rank = items.empty() ? -1 : items.back().rank(), .items = std::move(items)};
}

Values Container::packed(GraphBuilder& g) const {
  const Value flag = present ? present : g.scalar(DType::Bool, 1);
  if (count) {
    const auto in_use = [&](Indices i) { return layout({first + i[0], i[1]}); };
    return {data, g.compute("slice", {count, kLayoutWidth}, in_use), flag};
  }
  if (data) return {data, layout, flag};
  Values parts = {g.constant(Tensor::allocate(dtype, {0}))};
  Exprs rows;
  Expr offset = 0;
  for (const Value& item : *items) {
    parts.push_back(ravel(g, item));
    std::ranges::copy(layout_row(offset, item.shape()), std::back_inserter(rows));
    offset = g.facts().simplify(offset + parts.back().shape()[0]);
  }
  return {concatenate(g, parts, 0), g.from_elements(rows, DType::I64, {std::ssize(*items), kLayoutWidth}), flag};
}

Container Container::compacted(GraphBuilder& g) const {
  Container result = repacked(packed(g));
  result.sizes = items ? common_sizes(*items) : sizes;
  return result;
}

Container Container::repacked(std::span<const Value> parts) const {
  return {is_sequence, is_optional, dtype, rank, std::nullopt, parts[0], parts[1], parts[2]};
}

std::vector<std::string> Container::part_names(const std::string& name) const {
  const std::string stem = name + (!is_sequence ? ".optional" : is_optional ? ".optional_sequence" : ".sequence");
  return {stem + ".data", stem + ".layout", stem + ".present"};
}

Value Container::at(GraphBuilder& g, const Expr& position) const {
  const Expr row = checked_position(g, position, length(), 0);
  if (items) return as_int(row) ? (*items)[*as_int(row)] : compacted(g).at(g, row);
  if (rank < 0 || rank > kLayoutWidth - 2) fail("the model does not give the rank of the items of the sequence");
  const auto entry = [&](int column) {
    return g.bind_size("size", clamp(layout({first + row, column}), 0, kMaxSize), kMaxSize);
  };
  const Expr own_rank = entry(1);
  g.require(eq(own_rank, rank), "an item of the sequence has {} dimensions, but {} were expected", {own_rank, rank});
  const Expr offset = entry(0);
  Exprs shape;
  for (int axis = 0; axis < rank; ++axis)
    shape.push_back(!sizes.empty() && sizes[axis] ? sizes[axis] : entry(axis + 2));
  Value item = g.compute("item", shape, [&](Indices i) { return data({offset + linearize(i, shape)}); });
  g.require(offset + product(shape) <= data.shape()[0], "the layout of the sequence does not fit its data");
  return item;
}

Container Container::inserted(GraphBuilder& g, const Expr& position, const Value& item) const {
  if (item.dtype() != dtype) fail("a sequence of {} cannot hold an item of {}", str(dtype), str(item.dtype()));
  const Expr row = checked_position(g, position, length(), 1);
  if (items && as_int(row)) {
    Values more = *items;
    more.insert(more.begin() + *as_int(row), item);
    return of(more, dtype);
  }
  const Expr end = length();
  Container result = extended(g, of({item}, dtype));
  if (g.facts().proves_equal(row, end)) return result;
  result.layout = g.compute("insert", result.layout.shape(), [&](Indices i) {
    return result.layout({select(eq(i[0], row), end, i[0] - cast(DType::I64, i[0] > row)), i[1]});
  });
  return result;
}

Container Container::extended(GraphBuilder& g, const Container& more) const {
  if (more.dtype != dtype) fail("a sequence of {} cannot hold an item of {}", str(dtype), str(more.dtype));
  Container result = repacked(packed(g));
  const Values added = more.packed(g);
  const Value rows = g.compute("layout", added[1].shape(),
                               [&](Indices i) { return added[1](i) + select(eq(i[1], 0), result.data.shape()[0], 0); });
  result.data = concatenate(g, {result.data, added[0]}, 0);
  result.layout = concatenate(g, {result.layout, rows}, 0);
  result.rank = more.rank < 0 ? rank : more.rank;
  return result;
}

Container Container::erased(GraphBuilder& g, const Expr& position) const {
  const Expr row = checked_position(g, position, length(), 0);
  if (items && as_int(row)) {
    Values rest = *items;
    rest.erase(rest.begin() + *as_int(row));
    return of(rest, dtype);
  }
  Container result = items ? compacted(g) : *this;
  const bool is_first = g.facts().proves_equal(row, 0);
  if (is_first || g.facts().proves_equal(row, length() - 1)) {
    result.first = g.facts().simplify(first + (is_first ? 1 : 0));
    result.count = g.facts().simplify(length() - 1);
    return result;
  }
  result.layout = g.compute("erase", {length() - 1, kLayoutWidth}, [&](Indices i) {
    return result.layout({first + i[0] + cast(DType::I64, i[0] >= row), i[1]});
  });
  result.first = 0;
  result.count = {};
  return result;
}

Value Containers::add(Container container) {
  Value value{make_buffer("container", container.dtype, {})};
  containers_.emplace(value.buffer, std::move(container));
  return value;
}

const Container* Containers::find(const Value& value) const {
  const auto found = containers_.find(value.buffer);
  return found == containers_.end() ? nullptr : &found->second;
}

void Containers::pack(GraphBuilder& g, const Value& value) {
  const auto found = containers_.find(value.buffer);
  if (found == containers_.end() || found->second.data || !found->second.items) return;
  Container& container = found->second;
  if (std::ranges::any_of(*container.items, [](const Value& item) { return item.rank() > kLayoutWidth - 2; })) return;
  const Values parts = container.packed(g);
  container.data = parts[0];
  container.layout = parts[1];
}

Values Containers::flatten(GraphBuilder& g, const Values& values) const {
  Values parts;
  for (const Value& value : values)
    std::ranges::copy(find(value) ? find(value)->packed(g) : Values{value}, std::back_inserter(parts));
  return parts;
}

Values Containers::gather(const Values& models, Values& parts) {
  Values values;
  for (const Value& model : models) {
    const Container* container = find(model);
    const size_t count = container ? 3 : 1;
    if (parts.size() < count) fail("a tensor stands where a sequence or an optional is needed");
    values.push_back(container ? add(container->repacked(parts)) : parts[0]);
    parts.erase(parts.begin(), parts.begin() + static_cast<ptrdiff_t>(count));
  }
  return values;
}

}  // namespace treadle::onnx
