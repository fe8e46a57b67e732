// Ops that make, rearrange or index tensors.

#include <algorithm>
#include <ranges>

#include "ir/printer.h"
#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

template <class T>
T required(std::optional<T> value, std::string_view name) {
  if (!value) fail("{} is missing", name);
  return std::move(*value);
}

Results import_constant(const Call& c) {
  if (c.has("value")) return c.g.constant(to_tensor(required(c.attribute("value").tensor, "the tensor")));
  if (c.has("sparse_value"))
    return c.g.constant(to_tensor(required(c.attribute("sparse_value").sparse_tensor, "the tensor")));
  if (c.has("value_int")) return c.g.from_elements({c.integer("value_int")}, DType::I64, {});
  if (c.has("value_ints")) return vector_of(c.g, to_exprs(c.integers("value_ints")));
  if (c.has("value_float")) return c.g.scalar(DType::F32, c.real("value_float", 0));
  if (!c.has("value_floats")) fail("only numeric constants are supported");
  const std::vector<double>& reals = c.attribute("value_floats").reals;
  return c.g.constant(to_tensor({.type = 1, .shape = {std::ssize(reals)}, .reals = reals}));
}

Results import_constant_of_shape(const Call& c) {
  if (!c.has("value")) return full(c.g, c.sizes(0), number(DType::F32, 0));
  const Tensor value = to_tensor(required(c.attribute("value").tensor, "the tensor"));
  if (value.count() != 1) fail("the value must have one element, but it has {}", value.count());
  const Expr element(value.dtype, value.get(0));
  const Value result = full(c.g, c.sizes(0), element);
  c.shared.fills.emplace(result.buffer, element);
  return result;
}

/// A 0 stands for the input's dimension at that position, unless `allowzero` is set.
Results import_reshape(const Call& c) {
  const Value& x = c[0];
  const Exprs given = c.sizes(1);
  if (c.flag("allowzero")) return reshape(c.g, x, given);
  Exprs shape = given;
  Exprs exact = given;
  Exprs assumptions;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const Expr& size = given[axis];
    if (axis >= x.rank() && is_int(size, 0))
      fail("a 0 at position {} of the new shape copies a dimension that {} lacks", axis, str(x.shape()));
    if (axis >= x.rank()) continue;
    exact[axis] = c.g.facts().simplify(select(eq(size, 0), x.shape()[axis], size));
    // A size that is computed from dimensions is hardly ever 0. Keeping it plain keeps every later shape plain.
    if (exact[axis]->op == Op::Select && c.g.facts().proves(size >= 0) && !c.shared.allows_degenerate_sizes) {
      assumptions.push_back(ne(size, 0) | eq(x.shape()[axis], 0));
    } else {
      shape[axis] = exact[axis];
    }
  }
  // If copying would give an empty tensor elements, the 0 can only have been meant as a size.
  Expr cannot_copy = eq(product(x.shape()), 0);
  for (const Expr& size : exact) cannot_copy = cannot_copy & (size > 0);
  for (const Expr& assumption : assumptions) {
    c.g.require(ErrorKind::DegenerateSize, assumption | cannot_copy,
                "the new shape {} has a computed 0, which copies a dimension of {}; pin the sizes to compile for that",
                {given, x.shape()});
  }
  return reshape(c.g, x, shape);
}

/// The operands, with each that has no length on the axis given the others' shape.
Values fit_empty_parts(GraphBuilder& g, Values parts, int axis) {
  Exprs shape = parts[0].shape();
  for (const Value& x : parts | std::views::reverse) {
    require_rank(x, parts[0].rank());
    for (int other = 0; other < x.rank(); ++other) {
      if (other == axis || g.facts().proves_equal(x.shape()[other], shape[other])) continue;
      shape[other] = g.bind("size", select(x.shape()[axis] > 0, x.shape()[other], shape[other]), Sort::Size);
    }
  }
  for (Value& x : parts) {
    const Exprs own = replaced(shape, axis, x.shape()[axis]);
    for (int other = 0; other < x.rank(); ++other) {
      g.require(eq(own[axis], 0) | eq(own[other], x.shape()[other]), "cannot concatenate {} and {} on axis {}",
                {own, x.shape(), axis});
    }
    x = g.compute("identity", own, x);
  }
  return parts;
}

/// An operand that adds nothing may have any shape, as an empty cache often has.
Results import_concat(const Call& c) {
  require_same_dtype(c.all());
  const int rank = std::ranges::max(c.all(), {}, &Value::rank).rank();
  const int axis = normalize_axis(c.integer("axis"), rank);
  Values parts = c.all();
  std::erase_if(parts, [&](const Value& x) {
    return c.g.facts().proves_equal(x.rank() == rank ? x.shape()[axis] : product(x.shape()), 0);
  });
  if (parts.empty()) return c[0];
  const bool fits_empty = c.shared.allows_degenerate_sizes && parts[0].rank() == rank;
  return concatenate(c.g, fits_empty ? fit_empty_parts(c.g, parts, axis) : parts, axis);
}

Results import_pad(const Call& c) {
  const Value& x = c[0];
  const Exprs pads = required(c.sizes("pads", 1), "pads");
  const Ints axes = c.optional(3) ? c.constants(3) : axis_range(0, x.rank());
  axis_mask(axes, x.rank());
  if (pads.size() != 2 * axes.size())
    fail("{} axes need {} pads, but {} are given", axes.size(), 2 * axes.size(), pads.size());
  Exprs before(x.rank(), 0);
  Exprs after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    before[normalize_axis(axes[i], x.rank())] = pads[i];
    after[normalize_axis(axes[i], x.rank())] = pads[i + axes.size()];
  }
  const Expr fill = cast(x.dtype(), c.optional(2) ? c.scalar(2) : c.real("value", 0));
  return pad(c.g, x, before, after, fill,
             static_cast<PadMode>(c.choice("mode", {"constant", "edge", "reflect", "wrap"})));
}

Results import_range(const Call& c) {
  const Expr start = c.scalar(0);
  const Expr end = c.scalar(1);
  return arange(c.g, start, end, c.scalar(2));
}

Results import_shape(const Call& c) {
  const int64_t rank = c[0].rank();
  const auto position = [&](int64_t axis) {
    return static_cast<int>(std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank));
  };
  const int start = position(c.integer("start", 0));
  return vector_of(c.g, part(c[0].shape(), start, std::max(start, position(c.integer("end", rank)))));
}

Results import_slice(const Call& c) {
  const Exprs starts = required(c.sizes("starts", 1), "starts");
  const Exprs ends = required(c.sizes("ends", 2), "ends");
  const Ints axes = c.constants("axes", 3).value_or(axis_range(0, std::ssize(starts)));
  const Exprs steps = c.optional(4) ? c.sizes(4) : Exprs(starts.size(), 1);
  if (ends.size() != starts.size() || axes.size() != starts.size() || steps.size() != starts.size()) {
    fail("starts, ends, axes and steps must have one length, but they have {}, {}, {} and {}", starts.size(),
         ends.size(), axes.size(), steps.size());
  }
  std::vector<Span> spans;
  for (size_t i = 0; i < starts.size(); ++i) spans.push_back({axes[i], starts[i], ends[i], steps[i]});
  return slice(c.g, c[0], spans);
}

Results import_split(const Call& c) {
  const int axis = normalize_axis(c.integer("axis", 0), c[0].rank());
  const int64_t count = std::ssize(c.node.outputs);
  if (count == 0 || c.integer("num_outputs", count) != count)
    fail("num_outputs does not match the node's {} outputs", count);
  const Expr& length = c[0].shape()[axis];
  Exprs even(count, ceil_div(length, count));
  if (c.opset >= 18) even.back() = length - even[0] * (count - 1);
  Exprs sizes = c.sizes("split", 1).value_or(Exprs());
  if (sizes.empty()) sizes = even;
  if (std::ssize(sizes) != count) fail("{} sizes are given for {} outputs", sizes.size(), count);
  return split(c.g, c[0], axis, sizes);
}

Results import_transpose(const Call& c) {
  Ints reversed = axis_range(0, c[0].rank());
  std::ranges::reverse(reversed);
  return transpose(c.g, c[0], c.has("perm") ? c.integers("perm") : reversed);
}

Results import_squeeze(const Call& c) {
  const auto axes = c.constants("axes", 1);
  return squeeze(c.g, c[0], axes && !axes->empty() ? std::optional(distinct_axes(*axes, c[0].rank())) : std::nullopt);
}

template <bool ToSpace>
Results import_shuffle_pixels(const Call& c) {
  const Value& x = c[0];
  require_rank(x, 4);
  const int64_t side = c.integer("blocksize");
  if (side < 1 || side >= (1 << 20)) fail("the block size cannot be {}", side);
  const Exprs& s = x.shape();
  const Exprs deep = ToSpace ? s : Exprs{s[0], s[1] * (side * side), s[2] / side, s[3] / side};
  const Exprs wide = {s[0], deep[1] / (side * side), deep[2] * side, deep[3] * side};
  const bool is_blocks_first = c.choice("mode", {"DCR", "CRD"}) == 0;
  const Exprs blocks = is_blocks_first ? Exprs{s[0], side, side, wide[1], deep[2], deep[3]}
                                       : Exprs{s[0], wide[1], side, side, deep[2], deep[3]};
  if (ToSpace)
    return reshape(
        c.g, transpose(c.g, reshape(c.g, x, blocks), is_blocks_first ? Ints{0, 3, 4, 1, 5, 2} : Ints{0, 1, 4, 2, 5, 3}),
        wide);
  const Value cut = reshape(c.g, x, {s[0], s[1], deep[2], side, deep[3], side});
  return reshape(c.g, transpose(c.g, cut, is_blocks_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4}), deep);
}

Results import_center_crop_pad(const Call& c) {
  const Value& x = c[0];
  const Ints axes = c.has("axes") ? c.integers("axes") : axis_range(0, x.rank());
  axis_mask(axes, x.rank());
  const Exprs sizes = c.sizes(1);
  if (sizes.size() != axes.size()) fail("{} sizes are given for {} axes", sizes.size(), axes.size());
  Exprs before(x.rank(), 0);
  Exprs after(x.rank(), 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = normalize_axis(axes[i], x.rank());
    const Expr more = sizes[i] - x.shape()[axis];
    before[axis] = apply(Op::TruncDiv, {more, 2});
    after[axis] = more - before[axis];
  }
  return pad(c.g, x, before, after, number(x.dtype(), 0));
}

Results import_eye_like(const Call& c) {
  require_rank(c[0], 2);
  const Expr diagonal = c.g.to_index(c.integer("k", 0));
  return c.g.compute("eye", c[0].shape(),
                     [&](Indices i) { return cast(c.dtype("dtype", c[0].dtype()), eq(i[1] - i[0], diagonal)); });
}

Results import_one_hot(const Call& c) {
  const int axis = normalize_axis(c.integer("axis", -1), c[0].rank() + 1);
  require_shape(c.g, c[2], {2});
  const Expr depth = c.size(1);
  Exprs shape = c[0].shape();
  shape.insert(shape.begin() + axis, depth);
  return c.g.compute("one_hot", shape, [&](Indices i) {
    const Expr index = cast(DType::I64, c[0](joined(part(i, 0, axis), part(i, axis + 1))));
    return select(eq(select(index < 0, index + depth, index), i[axis]), c[2]({1}), c[2]({0}));
  });
}

Results import_tensor_scatter(const Call& c) {
  const Value& cache = c[0];
  const Value& update = c[1];
  const int axis = normalize_axis(c.integer("axis", -2), cache.rank());
  if (axis == 0) fail("the axis cannot be that of the batch");
  require_same_dtype({cache, update});
  require_rank(update, cache.rank());
  const Expr& room = cache.shape()[axis];
  const Expr& count = update.shape()[axis];
  require_shape(c.g, update, replaced(cache.shape(), axis, count));
  c.g.require(count <= room, "{} steps do not fit a cache of {}", {count, room});
  if (c.optional(2)) require_shape(c.g, c[2], {cache.shape()[0]});
  const bool wraps = c.choice("mode", {"linear", "circular"}) == 1;
  return overwrite_rows(c.g, cache, update, axis, [&](Indices i) {
    const Expr first = c.optional(2) ? cast(DType::I64, c[2]({i[0]})) : 0;
    if (wraps) return (first % room + i[axis]) % room;
    return i[axis] + c.g.checked((first >= 0) & (first <= room - count), first, "cannot write {} steps at {} of {}",
                                 {count, first, room});
  });
}

constexpr Importer kImporters[] = {
    {"CenterCropPad", import_center_crop_pad},
    {"Concat", import_concat},
    {"Constant", import_constant},
    {"ConstantOfShape", import_constant_of_shape},
    {"DepthToSpace", import_shuffle_pixels<true>},
    {"Expand", [](const Call& c) -> Results { return expand(c.g, c[0], c.sizes(1)); }},
    {"EyeLike", import_eye_like},
    {"Flatten", [](const Call& c) -> Results { return flatten(c.g, c[0], c.integer("axis", 1)); }},
    {"Gather", [](const Call& c) -> Results { return take(c.g, c[0], c[1], c.integer("axis", 0)); }},
    {"GatherElements", [](const Call& c) -> Results { return gather_elements(c.g, c[0], c[1], c.integer("axis", 0)); }},
    {"GatherND", [](const Call& c) -> Results { return gather_nd(c.g, c[0], c[1], c.integer("batch_dims", 0)); }},
    {"OneHot", import_one_hot},
    {"Pad", import_pad},
    {"Range", import_range},
    {"Reshape", import_reshape},
    {"ReverseSequence",
     [](const Call& c) -> Results {
       return reverse_sequences(c.g, c[0], c[1], c.integer("batch_axis", 1), c.integer("time_axis", 0));
     }},
    {"Shape", import_shape},
    {"Size", [](const Call& c) -> Results { return c.g.from_elements({product(c[0].shape())}, DType::I64, {}); }},
    {"Slice", import_slice},
    {"SpaceToDepth", import_shuffle_pixels<false>},
    {"Split", import_split},
    {"Squeeze", import_squeeze},
    {"TensorScatter", import_tensor_scatter},
    {"Tile", [](const Call& c) -> Results { return tile(c.g, c[0], c.sizes(1)); }},
    {"Transpose", import_transpose},
    {"Trilu",
     [](const Call& c) -> Results {
       return triangle(c.g, c[0], c.optional(1) ? c.size(1) : 0, c.flag("upper", true));
     }},
    {"Unsqueeze",
     [](const Call& c) -> Results { return expand_dims(c.g, c[0], required(c.constants("axes", 1), "axes")); }},
};

}  // namespace

std::span<const Importer> tensor_importers() { return kImporters; }

}  // namespace treadle::onnx
