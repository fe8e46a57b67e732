// Sequences and optionals.

#include <algorithm>

#include "onnx/call.h"
#include "onnx/pieces.h"
#include "ops/movement.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

/// A sequence of up to this many items, if their number is fixed, is held as a value for each.
constexpr int64_t kMostUnrolled = 256;

bool is_unrolled(const Call& c, const Expr& count) {
  return as_int(c.g.facts().simplify(count)).value_or(kMaxSize) <= kMostUnrolled;
}

const Container& sequence(const Call& c, size_t input) {
  const Container* container = c.shared.containers.find(c[input]);
  if (!container || !container->is_sequence) fail("input {} must be a sequence", input);
  return *container;
}

const Value& tensor(const Call& c, size_t input) {
  if (c.shared.containers.find(c[input])) fail("input {} must be a tensor", input);
  return c[input];
}

Expr position(const Call& c, size_t input, const Expr& otherwise) {
  return c.optional(input) && tensor(c, input) ? c.size(input) : otherwise;
}

Value handle(const Call& c, Container container) { return c.shared.containers.add(std::move(container)); }

/// Sequences of what `make` gives for each of `count` positions.
Values collect(const Call& c, const Expr& count, const std::vector<DType>& dtypes,
               const std::function<Values(GraphBuilder&, const Expr&)>& make) {
  Containers& all = c.shared.containers;
  Values sequences;
  for (DType dtype : dtypes) sequences.push_back(all.add(Container::of({}, dtype)));
  const auto extend = [&](GraphBuilder& g, Values own, const Expr& at) {
    const Values items = make(g, at);
    for (size_t i = 0; i < own.size(); ++i)
      own[i] = all.add(all.find(own[i])->inserted(g, all.find(own[i])->length(), items[i]));
    return own;
  };
  if (is_unrolled(c, count)) {
    for (int64_t i = 0; i < as_int(c.g.facts().simplify(count)); ++i) sequences = extend(c.g, sequences, i);
    return sequences;
  }
  Values last;
  Values parts = c.g.repeat(count, all.flatten(c.g, sequences), [&](GraphBuilder& g, const Expr& at, Values carried) {
    last = extend(g, all.gather(sequences, carried), at);
    return GraphBuilder::Iteration{all.flatten(g, last)};
  });
  return all.gather(last, parts);
}

/// Into parts of the sizes in a vector.
Container split_by_sizes(const Call& c, int axis) {
  const Value& x = c[0];
  require_rank(c[1], 1);
  require_integer(c[1]);
  const Expr& count = c[1].shape()[0];
  if (is_unrolled(c, count)) return Container::of(split(c.g, x, axis, c.sizes(1)), x.dtype());
  const auto fill = c.shared.fills.find(c[1].buffer);
  // This is how TorchScript cuts a tensor into slices. What it does with them needs their size to be known.
  const bool are_ones = fill != c.shared.fills.end() && is_int(fill->second, 1);
  if (!are_ones) return split_by(c.g, x, axis, c[1]);
  c.g.require(eq(count, x.shape()[axis]), "cannot split axis {} of {} into {} slices", {axis, x.shape(), count});
  return split_evenly(c.g, x, axis, 1, x.shape()[axis], false);
}

Results import_split_to_sequence(const Call& c) {
  const Value& x = c[0];
  const int axis = normalize_axis(c.integer("axis", 0), x.rank());
  const bool drops_axis = !c.flag("keepdims", true) && !c.optional(1);
  const Expr& length = x.shape()[axis];
  if (c.optional(1) && c[1].rank() > 0) return handle(c, split_by_sizes(c, axis));
  const Expr size = c.optional(1) ? c.size(1) : 1;
  c.g.require(size > 0, "the size of a part cannot be {}", {size});
  const Expr count = c.g.facts().simplify(ceil_div(length, size));
  if (!is_unrolled(c, count)) return handle(c, split_evenly(c.g, x, axis, size, count, drops_axis));
  return collect(c, count, {x.dtype()}, [&](GraphBuilder& g, const Expr& at) {
    const Value piece =
        g.compute("slice", replaced(x.shape(), axis, is_int(size, 1) ? size : min(size, length - at * size)),
                  [&](Indices i) { return x(replaced(i, axis, i[axis] + at * size)); });
    return Values{drops_axis ? squeeze(g, piece, Ints{axis}) : piece};
  });
}

Results import_concat_from_sequence(const Call& c) {
  const Container& s = sequence(c, 0);
  const int64_t axis = c.integer("axis");
  const bool stacks = c.flag("new_axis");
  if (!s.items) return stacks ? move_axis(c.g, stack_items(c.g, s), 0, axis) : concatenate_items(c.g, s, axis);
  Values parts = *s.items;
  for (Value& part : parts) part = stacks ? expand_dims(c.g, part, {axis}) : part;
  return concatenate(c.g, parts, axis);
}

Results import_sequence_map(const Call& c) {
  const GraphProto& body = c.graph("body", c.all().size(), c.node.outputs.size());
  const Expr count = sequence(c, 0).length();
  std::vector<DType> dtypes;
  for (const ValueProto& output : body.outputs)
    dtypes.push_back(output.type == 0 ? c[0].dtype() : dtype_of(output.type));
  for (const Value& input : c.inputs) {
    if (const Container* s = c.shared.containers.find(input))
      c.g.require(eq(s->length(), count), "the sequences have {} and {} items", {count, s->length()});
  }
  return collect(c, count, dtypes, [&](GraphBuilder& g, const Expr& at) {
    Values items = c.inputs;
    for (size_t i = 0; i < items.size(); ++i) {
      if (!c.shared.containers.find(items[i])) continue;
      Container s = sequence(c, i);
      if (s.rank < 0 && body.inputs[i].shape) s.rank = static_cast<int>(body.inputs[i].shape->size());
      items[i] = s.at(g, at);
    }
    return c.import_subgraph(g, body, items);
  });
}

Results import_optional(const Call& c) {
  const std::optional<ValueProto> type = c.has("type") ? c.attribute("type").type : std::nullopt;
  if (!c.optional(0) && !type) fail("it needs an input or a type");
  const Container* given = c.shared.containers.find(c.optional(0));
  Container result = given           ? *given
                     : c.optional(0) ? Container::of({c[0]}, c[0].dtype())
                                     : Container::of({}, dtype_of(type->type));
  result.is_sequence = c.optional(0) ? given && given->is_sequence : type->is_sequence;
  result.is_optional = true;
  if (!c.optional(0)) result.present = c.g.scalar(DType::Bool, 0);
  return handle(c, result);
}

Results import_has_element(const Call& c) {
  const Container* given = c.shared.containers.find(c.optional(0));
  return given && given->present ? given->present : c.g.scalar(DType::Bool, c.optional(0) ? 1 : 0);
}

Results import_get_element(const Call& c) {
  const Container* given = c.shared.containers.find(c[0]);
  if (!given) return c[0];
  if (given->present) c.g.require(c.g.element(given->present, 0), "the optional is empty");
  if (!given->is_sequence) c.g.require(given->length() > 0, "the optional is empty");
  Container result = *given;
  result.is_optional = false;
  result.present = {};
  return given->is_sequence ? handle(c, result) : given->at(c.g, 0);
}

constexpr Importer kImporters[] = {
    {"ConcatFromSequence", import_concat_from_sequence, true},
    {"Optional", import_optional, true},
    {"OptionalGetElement", import_get_element, true},
    {"OptionalHasElement", import_has_element, true},
    {"SequenceAt", [](const Call& c) -> Results { return sequence(c, 0).at(c.g, position(c, 1, 0)); }, true},
    {"SequenceConstruct", [](const Call& c) -> Results { return handle(c, Container::of(c.all(), c[0].dtype())); }},
    {"SequenceEmpty",
     [](const Call& c) -> Results { return handle(c, Container::of({}, c.dtype("dtype", DType::F32))); }},
    {"SequenceErase",
     [](const Call& c) -> Results { return handle(c, sequence(c, 0).erased(c.g, position(c, 1, -1))); }, true},
    {"SequenceInsert",
     [](const Call& c) -> Results {
       return handle(c, sequence(c, 0).inserted(c.g, position(c, 2, sequence(c, 0).length()), tensor(c, 1)));
     },
     true},
    {"SequenceLength",
     [](const Call& c) -> Results { return c.g.from_elements({sequence(c, 0).length()}, DType::I64, {}); }, true},
    {"SequenceMap", import_sequence_map, true},
    {"SplitToSequence", import_split_to_sequence},
};

}  // namespace

std::span<const Importer> sequence_importers() { return kImporters; }

}  // namespace treadle::onnx
