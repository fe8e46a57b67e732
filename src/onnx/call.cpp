#include "onnx/call.h"

#include <algorithm>

#include "graph/tracking.h"
#include "ir/printer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

/// Such a vector has an entry per axis, or per output.
constexpr int64_t kLongestVector = kMaxOperands;

int64_t vector_length(const Call& c, const Value& value) {
  if (!is_signed(value.dtype()))
    fail("{} must hold signed integers, but it is {}", quote(value.name()), str(value.dtype()));
  const auto length = as_int(c.g.facts().simplify(product(value.shape())));
  if (!length) c.shared.undecided.push_back(value);
  if (value.rank() > 1 || !length || *length > kLongestVector) {
    fail(ErrorKind::DynamicRank,
         "{} must be a short vector of fixed length, since ranks are fixed at compile time, but its shape is {}",
         quote(value.name()), str(value.shape()));
  }
  return *length;
}

}  // namespace

const Value& Call::operator[](size_t input) const {
  if (!optional(input)) fail("input {} is missing", input);
  return inputs[input];
}

Value Call::optional(size_t input) const {
  inputs_read = std::max(inputs_read, input + 1);
  return input < inputs.size() ? inputs[input] : Value();
}

const Values& Call::all() const {
  for (size_t input = 0; input < std::max<size_t>(inputs.size(), 1); ++input) (*this)[input];
  return inputs;
}

Expr Call::scalar(size_t input) const {
  const Value& value = (*this)[input];
  g.require(eq(product(value.shape()), 1), "{} must have one element, but its shape is {}",
            {quote(value.name()), value.shape()});
  return g.element(value, 0);
}

Exprs Call::sizes(size_t input) const {
  Exprs sizes(vector_length(*this, (*this)[input]));
  for (int64_t i = 0; i < std::ssize(sizes); ++i) sizes[i] = g.to_index(cast(DType::I64, g.element(inputs[input], i)));
  return sizes;
}

Ints Call::constants(size_t input) const {
  const Value& value = (*this)[input];
  Ints numbers(vector_length(*this, value));
  for (int64_t i = 0; i < std::ssize(numbers); ++i) {
    const Expr element = known_element(value, i);
    const auto known = element ? as_int(g.facts().simplify(element)) : std::nullopt;
    if (!known) shared.undecided.push_back(value);
    if (!known) fail("{} decides ranks or axes, so it must be a constant", quote(value.name()));
    numbers[i] = *known;
  }
  return numbers;
}

std::optional<Ints> Call::constants(const std::string& attribute, size_t input) const {
  if (has(attribute)) return integers(attribute);
  return optional(input) ? std::optional(constants(input)) : std::nullopt;
}

std::optional<Exprs> Call::sizes(const std::string& attribute, size_t input) const {
  if (!has(attribute)) return optional(input) ? std::optional(sizes(input)) : std::nullopt;
  Exprs sizes;
  for (int64_t size : integers(attribute)) sizes.push_back(g.to_index(size));
  return sizes;
}

const AttributeProto& Call::attribute(const std::string& name) const {
  if (!has(name)) fail("the attribute {} is missing", quote(name));
  return node.attributes.at(name);
}

int64_t Call::integer(const std::string& name, std::optional<int64_t> otherwise) const {
  const auto value = has(name) || !otherwise ? attribute(name).integer : otherwise;
  if (!value) fail("the attribute {} must be an integer", quote(name));
  return *value;
}

double Call::real(const std::string& name, double otherwise) const {
  const auto value = has(name) ? attribute(name).real : otherwise;
  if (!value) fail("the attribute {} must be a float", quote(name));
  return *value;
}

Ints Call::integers(const std::string& name) const {
  if (!has(name)) return {};
  const AttributeProto& a = attribute(name);
  if (a.integer || a.real || a.text || a.tensor || a.graph || !a.reals.empty() || !a.texts.empty())
    fail("the attribute {} must be a list of integers", quote(name));
  return a.integers;
}

std::string Call::text(const std::string& name) const {
  if (!attribute(name).text) fail("the attribute {} must be a string", quote(name));
  return *attribute(name).text;
}

const GraphProto& Call::graph(const std::string& name, size_t input_count, size_t output_count) const {
  const auto& graph = attribute(name).graph;
  if (!graph) fail("the attribute {} must be a graph", quote(name));
  if (graph->outputs.size() != output_count)
    fail("the {} has {} outputs, but the node needs {}", name, graph->outputs.size(), output_count);
  if (graph->inputs.size() < input_count)
    fail("the {} has {} inputs, but the node gives {}", name, graph->inputs.size(), input_count);
  return *graph;
}

Values Call::as(const std::string& op, Values operands, std::optional<int64_t> version) const {
  NodeProto other = node;
  other.op = op;
  const Call call{g, shared, other, version.value_or(opset), std::move(operands), import_subgraph};
  Values results = find_importer(op)->run(call).values;
  attributes_read.merge(call.attributes_read);
  return results;
}

void Call::require_default(const std::string& name, int64_t usual) const {
  if (integer(name, usual) != usual) fail("{}={} is not supported", name, integer(name));
}

void Call::require_absent(size_t first, const std::vector<std::string_view>& names) const {
  for (size_t i = 0; i < names.size(); ++i) {
    if (optional(first + i)) fail("input {} ({}) is not supported", first + i, names[i]);
  }
}

Ints distinct_axes(const Ints& axes, int rank) {
  std::set<int64_t> distinct;
  for (int64_t axis : axes) distinct.insert(ops::normalize_axis(axis, rank));
  return {distinct.begin(), distinct.end()};
}

size_t Call::choice(const std::string& name, const std::vector<std::string>& choices) const {
  const std::string text = has(name) ? attribute(name).text.value_or("") : choices[0];
  const auto found = std::ranges::find(choices, text);
  if (found == choices.end())
    fail("the attribute {} is {}, but it must be one of {}", quote(name), quote(text), join(choices));
  return found - choices.begin();
}

}  // namespace treadle::onnx
