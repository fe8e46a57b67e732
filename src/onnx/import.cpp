#include "onnx/import.h"

#include <algorithm>

#include "onnx/call.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

/// These ops meant something else before opset 7, in ways that no attribute shows.
constexpr std::string_view kChangedInOpset7[] = {"BatchNormalization", "Dropout", "PRelu", "Tile"};

/// These affect only training, unsupported types or outputs, or precision that Treadle exceeds anyway.
constexpr std::string_view kHarmlessAttributes[] = {"broadcast", "consumed_inputs", "momentum",
                                                    "ratio",     "round_mode",      "saturate",
                                                    "seed",      "stash_type",      "storage_order"};

const std::map<std::string_view, const Importer*>& importers() {
  static const auto table = [] {
    std::map<std::string_view, const Importer*> all;
    for (const auto family : {elementwise_importers(), tensor_importers(), nn_importers(), selection_importers(),
                              control_flow_importers(), quantized_importers()}) {
      for (const Importer& importer : family) all[importer.op] = &importer;
    }
    return all;
  }();
  return table;
}

std::string label_of(const NodeProto& node) {
  return node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
}

std::string full_name(const NodeProto& node) { return node.domain.empty() ? node.op : node.domain + "." + node.op; }

void find_unsupported(const GraphProto& graph, std::map<std::string, std::vector<std::string>>& nodes_by_op) {
  for (const NodeProto& node : graph.nodes) {
    const std::string op = full_name(node);
    if (!importers().contains(op)) nodes_by_op[op].push_back(label_of(node));
    for (const auto& [name, attribute] : node.attributes) {
      if (attribute.graph) find_unsupported(*attribute.graph, nodes_by_op);
    }
  }
}

void require_supported(const ModelProto& model) {
  std::map<std::string, std::vector<std::string>> nodes_by_op;
  find_unsupported(model.graph, nodes_by_op);
  if (!nodes_by_op.empty()) {
    fail("the model uses {} unsupported op{}: {}", nodes_by_op.size(), nodes_by_op.size() == 1 ? "" : "s",
         join(nodes_by_op, [](const auto& entry) {
           const auto& [op, nodes] = entry;
           return fmt::format("{} (node {}{})", op, quote(nodes[0]),
                              nodes.size() > 1 ? fmt::format(" and {} more", nodes.size() - 1) : "");
         }));
  }
  if (model.opset == 0 && !model.graph.nodes.empty()) fail("the model names no opset for the default domain");
}

/// What exporters write on nearly every node says where it came from. It must not keep nodes from fusing.
Attributes attributes_of(const NodeProto& node) {
  Attributes attributes = node.metadata;
  std::erase_if(attributes,
                [](const auto& entry) { return entry.first == "namespace" || entry.first.starts_with("pkg."); });
  return attributes;
}

/// The values of one graph by name. A subgraph also sees those around it.
class Scope {
 public:
  Scope(GraphBuilder& builder, int64_t opset, const Scope* outer) : g_(builder), opset_(opset), outer_(outer) {}

  void define(const std::string& name, const Value& value) {
    if (!values_.emplace(name, value).second) fail("the value {} is defined twice", quote(name));
  }

  std::vector<Output> import(const GraphProto& graph) {
    // The kernels find the zeros again, as they do in pruned weights.
    for (const SparseTensorProto& tensor : graph.sparse_initializers) {
      if (!values_.contains(tensor.values.name))
        define(tensor.values.name, g_.constant(to_tensor(tensor), tensor.values.name));
    }
    for (const TensorProto& tensor : graph.initializers) {
      if (!values_.contains(tensor.name)) define(tensor.name, g_.constant(to_tensor(tensor), tensor.name));
    }
    for (const NodeProto& node : graph.nodes) {
      const Origin origin{label_of(node), fmt::format("node {} ({})", quote(label_of(node)), node.op), node.op,
                          variable("")->newest};
      g_.origin = origin;
      g_.attributes = attributes_of(node);
      at_place(origin.place, [&] { import(node); });
    }
    std::vector<Output> outputs;
    for (const ValueProto& output : graph.outputs) outputs.push_back({output.name, find(output.name)});
    return outputs;
  }

 private:
  const Value& find(const std::string& name) const {
    const auto found = values_.find(name);
    if (found == values_.end() && outer_) return outer_->find(name);
    if (found == values_.end())
      fail("{} is not an input, an initializer or the result of an earlier node", quote(name));
    if (!found->second) fail("{} is an optional output that Treadle does not compute", quote(name));
    return found->second;
  }

  void import(const NodeProto& node) {
    Call call{g_, node, opset_, {}, [&](GraphBuilder& inner, const GraphProto& graph, const Values& inputs) {
                Scope scope(inner, opset_, this);
                for (size_t i = 0; i < inputs.size(); ++i) scope.define(graph.inputs[i].name, inputs[i]);
                Values results;
                for (const Output& output : scope.import(graph)) results.push_back(output.value);
                return results;
              }};
    for (const std::string& name : node.inputs) call.inputs.push_back(name.empty() ? Value() : find(name));
    const uint64_t serial_before = variable("")->newest;
    if (opset_ < 7 && std::ranges::count(kChangedInOpset7, node.op) > 0) {
      fail("its form in opset {} is not supported; upgrade the model with onnx.version_converter", opset_);
    }
    Values results = importers().at(full_name(node))->run(call).values;
    // An attribute from an older or a newer opset could change the result.
    for (const auto& [name, attribute] : node.attributes) {
      if (call.attributes_read.contains(name) || name.starts_with('_') ||
          std::ranges::count(kHarmlessAttributes, name) > 0)
        continue;
      fail("the attribute {} is not supported", quote(name));
    }
    results.resize(std::max(results.size(), node.outputs.size()));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      const Value& result = results[i];
      const bool is_new = result && result.buffer->serial > serial_before &&
                          std::ranges::count(results, result.buffer, &Value::buffer) == 1;
      Value value = is_new || result.constant ? g_.named(result, node.outputs[i]) : result;
      // Every name is a value of its own, for hooks and schedules to find. Fusion removes the copy.
      if (value && value.name() != node.outputs[i])
        value = g_.named(g_.compute("identity", value.shape(), value), node.outputs[i]);
      define(node.outputs[i], value);
    }
  }

  GraphBuilder& g_;
  int64_t opset_;
  const Scope* outer_;
  std::map<std::string, Value> values_;
};

/// A dimension with no name is a symbol of its own.
Value describe_input(const ValueProto& input, const ImportOptions& options, std::map<std::string, Expr>& symbols) {
  if (!input.kind.empty()) fail("it is {}, but only tensors are supported", input.kind);
  const auto pinned = options.pins.shapes.find(input.name);
  if (!input.shape && pinned == options.pins.shapes.end()) fail("the model does not give its rank; pin its shape");
  Exprs shape;
  for (const DimensionProto& dimension :
       input.shape ? *input.shape : std::vector<DimensionProto>(pinned->second.size())) {
    const bool is_named = !dimension.name.empty() && dimension.name != "?" && dimension.name != "-1";
    const std::string name = is_named ? dimension.name : fmt::format("{}.{}", input.name, shape.size());
    if (dimension.size < 0 && !symbols.contains(name)) symbols[name] = variable(name, DType::I64, Sort::Size);
    shape.push_back(dimension.size < 0 ? symbols[name] : dimension.size);
  }
  return {make_buffer(input.name, dtype_of(input.type), shape)};
}

}  // namespace

Values Call::as(const std::string& op, Values operands, std::optional<int64_t> version) const {
  NodeProto other = node;
  other.op = op;
  const Call call{g, other, version.value_or(opset), std::move(operands), import_subgraph};
  Values results = importers().at(op)->run(call).values;
  attributes_read.merge(call.attributes_read);
  return results;
}

Graph import_model(const ModelProto& model, const ImportOptions& options) {
  require_supported(model);
  if (model.graph.outputs.empty()) fail("the model has no outputs");

  Values inputs;
  std::vector<std::string> defaulted;
  std::map<std::string, Expr> symbols;
  for (const ValueProto& input : model.graph.inputs) {
    const auto is_this = [&](const SparseTensorProto& tensor) { return tensor.values.name == input.name; };
    const bool has_default = std::ranges::count(model.graph.initializers, input.name, &TensorProto::name) > 0 ||
                             std::ranges::any_of(model.graph.sparse_initializers, is_this);
    if (has_default && std::ranges::count(options.fed_defaults, input.name) == 0) {
      defaulted.push_back(input.name);
    } else {
      inputs.push_back(at_place("input " + quote(input.name), [&] { return describe_input(input, options, symbols); }));
    }
  }

  GraphBuilder g;
  Scope scope(g, model.opset, nullptr);
  const Substitution pinned = resolve(options.pins, inputs);
  for (const Value& input : inputs)
    scope.define(input.name(), g.input(input.name(), input.dtype(), pinned(input.shape())));
  Graph graph = g.finish(scope.import(model.graph));
  graph.metadata = model.metadata;
  graph.defaulted_inputs = std::move(defaulted);
  return graph;
}

std::vector<std::string> supported_ops() {
  std::vector<std::string> names;
  for (const auto& [name, importer] : importers()) names.emplace_back(name);
  return names;
}

}  // namespace treadle::onnx
