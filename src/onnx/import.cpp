#include "onnx/import.h"

#include <algorithm>

#include "onnx/call.h"
#include "onnx/nodes.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

/// A model is compiled for the value of an input only if that is as short as a list of axes.
constexpr int64_t kLongestDecidingInput = 64;

/// These ops meant something else before opset 7, in ways that no attribute shows.
constexpr std::string_view kChangedInOpset7[] = {"BatchNormalization", "Dropout", "PRelu", "Tile"};

/// These affect only training, or precision that Treadle exceeds anyway.
constexpr std::string_view kHarmlessAttributes[] = {"broadcast", "consumed_inputs", "momentum", "ratio",
                                                    "seed",      "stash_type"};

void list_ops(const ModelProto& model, const std::vector<NodeProto>& nodes,
              std::map<std::string, std::vector<std::string>>& ops, std::set<const FunctionProto*>& seen) {
  for (const NodeProto& node : nodes) {
    const FunctionProto* function = find_function(model, node);
    if (!function) ops[full_name(node)].push_back(label_of(node));
    if (function && seen.insert(function).second) list_ops(model, function->nodes, ops, seen);
    for (const auto& [name, attribute] : node.attributes) {
      if (attribute.graph) list_ops(model, attribute.graph->nodes, ops, seen);
    }
  }
}

/// Why an op is left out for good; empty if it is not.
std::string_view kind_refused(std::string_view op) {
  if (op.starts_with("ai.onnx.ml.")) return "classical machine learning, ";
  if (op.starts_with("ai.onnx.preview.training.")) return "training, ";
  if (op == "ImageDecoder") return "image decoding, ";
  return op.starts_with("String") || op == "RegexFullMatch" || op == "TfIdfVectorizer" ? "strings, " : "";
}

void require_supported(const ModelProto& model, const ImportOptions& options) {
  auto ops = ops_in(model);
  const bool uses_default_domain =
      std::ranges::any_of(model.graph.nodes, [](const NodeProto& node) { return node.domain.empty(); });
  std::erase_if(ops,
                [&](const auto& entry) { return find_importer(entry.first) || options.custom.contains(entry.first); });
  if (!ops.empty()) {
    fail("the model uses {} unsupported op{}: {}", ops.size(), ops.size() == 1 ? "" : "s",
         join(ops, [](const auto& entry) {
           const auto& [op, nodes] = entry;
           return fmt::format("{} ({}node {}{})", op, kind_refused(op), quote(nodes[0]),
                              nodes.size() > 1 ? fmt::format(" and {} more", nodes.size() - 1) : "");
         }));
  }
  if (model.opset == 0 && uses_default_domain) fail("the model names no opset for the default domain");
}

/// What exporters write on nearly every node says where it came from. It must not keep nodes from fusing.
Attributes attributes_of(const NodeProto& node) {
  Attributes attributes = node.metadata;
  std::erase_if(attributes,
                [](const auto& entry) { return entry.first == "namespace" || entry.first.starts_with("pkg."); });
  return attributes;
}

Values run_importer(const Call& call) {
  const Importer* importer = find_importer(full_name(call.node));
  if (!importer) fail("there is no op {}", quote(full_name(call.node)));
  if (call.opset < 7 && std::ranges::count(kChangedInOpset7, call.node.op) > 0)
    fail("its form in opset {} is not supported; upgrade the model with onnx.version_converter", call.opset);
  for (size_t i = 0; i < call.inputs.size() && !importer->takes_containers; ++i) {
    if (call.shared.containers.find(call.inputs[i]))
      fail("input {} must be a tensor, not a sequence or an optional", i);
  }
  Values results = importer->run(call).values;
  // An attribute from an older or a newer opset could change the result.
  for (const auto& [name, attribute] : call.node.attributes) {
    if (!call.attributes_read.contains(name) && !name.starts_with('_') &&
        std::ranges::count(kHarmlessAttributes, name) == 0)
      fail("the attribute {} is not supported", quote(name));
  }
  for (size_t i = call.inputs_read; i < call.inputs.size(); ++i) {
    if (call.inputs[i]) fail("input {} ({}) is not supported", i, quote(call.inputs[i].name()));
  }
  return results;
}

struct Session {
  const ModelProto& model;
  const ImportOptions& options;
  Shared shared;
  std::unordered_map<Buffer, std::set<std::string>> sources;  ///< The model's inputs that each value depends on.
  int depth = 0;
  /// A loop's body is imported again until its shapes settle, so nested loops multiply the work.
  int64_t imports_left = 10'000 + (32 * count_nodes(model));
};

/// The values of one graph by name. A subgraph also sees those around it.
class Scope {
 public:
  Scope(Session& session, GraphBuilder& builder, int64_t opset, const Scope* outer, std::string prefix = "")
      : session_(session), g_(builder), opset_(opset), outer_(outer), prefix_(std::move(prefix)) {
    // A subgraph that is handed to a function can nest deeper than the file shows.
    if (session.depth > kMaxNesting) fail("functions and subgraphs are nested more than {} deep", kMaxNesting);
    ++session.depth;
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { --session_.depth; }

  void define(const std::string& name, const Value& value) {
    if (!values_.emplace(name, value).second) fail("the value {} is defined twice", quote(name));
  }

  Values import(const GraphProto& graph) {
    // The kernels find the zeros again, as they do in pruned weights.
    for (const SparseTensorProto& tensor : graph.sparse_initializers) initialize(tensor, tensor.values);
    for (const TensorProto& tensor : graph.initializers) initialize(tensor, tensor);
    import(graph.nodes);
    Values outputs;
    for (const ValueProto& output : graph.outputs) outputs.push_back(find(output.name));
    return outputs;
  }

 private:
  /// Defines an initializer, by the caller's value for it if there is one. `header` has its name and its dtype.
  template <class Proto>
  void initialize(const Proto& tensor, const TensorProto& header) {
    const std::string& name = header.name;
    if (values_.contains(name)) return;
    const auto given = session_.options.values.find(name);
    // A subgraph's initializer may have the name of an input that the model is compiled for.
    if (given == session_.options.values.end() ||
        (outer_ && std::ranges::count(session_.model.graph.inputs, name, &ValueProto::name) > 0)) {
      define(name, g_.constant(to_tensor(tensor), name));
      return;
    }
    const Tensor& value = given->second;
    if (value.dtype != dtype_of(header.type) || value.shape != tensor.shape) {
      fail("the initializer {} is {} {}, so it cannot be replaced by {} {}", quote(name), str(dtype_of(header.type)),
           str(tensor.shape), str(value.dtype), str(value.shape));
    }
    define(name, g_.constant(value, name));
  }

  const Value& find(const std::string& name) const {
    const auto found = values_.find(name);
    if (found == values_.end() && outer_) return outer_->find(name);
    if (found == values_.end()) fail("{} is not an input, an initializer or the result of a node", quote(name));
    if (!found->second) fail("{} is an optional output that Treadle does not compute", quote(name));
    return found->second;
  }

  bool is_left_out(const std::string& name) const {
    return name.empty() || left_out_.contains(name) || (outer_ && outer_->is_left_out(name));
  }

  void import(const std::vector<NodeProto>& nodes) {
    const Origin outer_origin = g_.origin;
    const Attributes outer_attributes = g_.attributes;
    for (const NodeProto* node : in_order(nodes)) {
      const std::string label = prefix_ + label_of(*node);
      const Origin origin{label, fmt::format("node {} ({})", quote(label), node->op), node->op, variable("")->newest};
      g_.origin = origin;
      g_.attributes = attributes_of(*node);
      at_place(origin.place, [&] { import(*node); });
    }
    g_.origin = outer_origin;
    g_.attributes = outer_attributes;
  }

  Values call_function(const FunctionProto& function, const NodeProto& node, const Values& inputs) {
    if (inputs.size() > function.call.inputs.size())
      fail("the function takes {} inputs, but gets {}", function.call.inputs.size(), inputs.size());
    Scope scope(session_, g_, function.opset == 0 ? opset_ : function.opset, nullptr, prefix_ + label_of(node) + "/");
    for (size_t i = 0; i < function.call.inputs.size(); ++i) {
      if (i < inputs.size() && inputs[i]) {
        scope.define(function.call.inputs[i], inputs[i]);
      } else {
        scope.left_out_.insert(function.call.inputs[i]);
      }
    }
    scope.import(instantiate(function, node));
    Values results;
    for (size_t i = 0; i < std::min(function.call.outputs.size(), node.outputs.size()); ++i)
      results.push_back(node.outputs[i].empty() ? Value() : scope.find(function.call.outputs[i]));
    return results;
  }

  /// Packs the sequences that a node's subgraphs may read, so that a loop does not in each iteration.
  void pack_sequences_for(const NodeProto& node) {
    if (std::ranges::none_of(node.attributes, [](const auto& entry) { return entry.second.graph != nullptr; })) return;
    for (const std::string& name : names_read_by(node)) {
      for (const Scope* scope = this; scope; scope = scope->outer_) {
        if (scope->values_.contains(name)) session_.shared.containers.pack(g_, scope->values_.at(name));
      }
    }
  }

  void import(const NodeProto& node) {
    if (--session_.imports_left < 0) fail("the model's loops are nested too deeply to work out their shapes");
    Call call{
        g_, session_.shared, node, opset_, {}, [&](GraphBuilder& inner, const GraphProto& graph, const Values& inputs) {
          Scope scope(session_, inner, opset_, this, prefix_);
          for (size_t i = 0; i < inputs.size(); ++i) scope.define(graph.inputs[i].name, inputs[i]);
          return scope.import(graph);
        }};
    std::set<std::string> sources;
    for (const std::string& name : node.inputs) {
      const Value& input = call.inputs.emplace_back(is_left_out(name) ? Value() : find(name));
      sources.insert(session_.sources[input.buffer].begin(), session_.sources[input.buffer].end());
    }
    pack_sequences_for(node);
    const uint64_t serial_before = variable("")->newest;
    const auto custom = session_.options.custom.find(full_name(node));
    const FunctionProto* function = find_function(session_.model, node);
    Values results = custom != session_.options.custom.end() ? custom->second(g_, node, call.inputs)
                     : function                              ? call_function(*function, node, call.inputs)
                                                             : run_importer(call);
    results.resize(std::max(results.size(), node.outputs.size()));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      Value value = results[i];
      if (value && !session_.shared.containers.find(value)) {
        const std::string name = prefix_ + node.outputs[i];
        const bool is_new =
            value.buffer->serial > serial_before && std::ranges::count(results, value.buffer, &Value::buffer) == 1;
        if (value.constant || (is_new && !function)) value = g_.named(value, name);
        // Every name is a value of its own, for hooks and schedules to find. Fusion removes the copy.
        if (value.name() != name) value = g_.named(g_.compute("identity", value.shape(), value), name);
        auto& fills = session_.shared.fills;
        if (fills.contains(results[i].buffer)) fills.emplace(value.buffer, fills.at(results[i].buffer));
      }
      if (value) session_.sources[value.buffer] = sources;
      define(node.outputs[i], value);
    }
  }

  Session& session_;
  GraphBuilder& g_;
  int64_t opset_;
  const Scope* outer_;
  std::string prefix_;  ///< Of the names in a function.
  std::map<std::string, Value> values_;
  std::set<std::string> left_out_;  ///< The inputs of a function that its caller does not give.
};

Container container_of(const ValueProto& input) {
  return {input.is_sequence, input.is_optional, dtype_of(input.type),
          input.shape ? static_cast<int>(input.shape->size()) : -1};
}

/// One tensor, or the parts of a container. A dimension with no name is a symbol of its own.
Values describe_input(const ValueProto& input, const ImportOptions& options, std::map<std::string, Expr>& symbols) {
  if (!input.kind.empty()) fail("it is {}, which is not supported", input.kind);
  const auto symbol = [&](const std::string& name) {
    return symbols.try_emplace(name, variable(name, DType::I64, Sort::Size)).first->second;
  };
  if (input.is_sequence || input.is_optional) {
    const std::vector<std::string> names = container_of(input).part_names(input.name);
    return {{make_buffer(names[0], dtype_of(input.type), {symbol(input.name + ".elements")})},
            {make_buffer(names[1], DType::I64, {symbol(input.name + ".length"), kLayoutWidth})},
            {make_buffer(names[2], DType::Bool, {})}};
  }
  const auto pinned = options.pins.shapes.find(input.name);
  if (!input.shape && pinned == options.pins.shapes.end()) {
    if (options.needs) options.needs->shapes.insert(input.name);
    fail("the model does not give its rank; pin its shape");
  }
  Exprs shape;
  for (const DimensionProto& dimension :
       input.shape ? *input.shape : std::vector<DimensionProto>(pinned->second.size())) {
    const bool is_named = !dimension.name.empty() && dimension.name != "?" && dimension.name != "-1" &&
                          (!options.ignores_names || options.pins.dims.contains(dimension.name));
    shape.push_back(dimension.size >= 0
                        ? dimension.size
                        : symbol(is_named ? dimension.name : fmt::format("{}.{}", input.name, shape.size())));
  }
  return {{make_buffer(input.name, dtype_of(input.type), shape)}};
}

void note_needs(Session& session, const Values& inputs, Needs& needs) {
  for (const Value& value : session.shared.undecided) {
    Needs own;
    for (const Value& input : inputs) {
      if (!session.sources[value.buffer].contains(input.name())) continue;
      const auto count = as_int(product(input.shape()));
      if (!count) own.shapes.insert(input.name());
      if (count && *count <= kLongestDecidingInput && !is_float(input.dtype())) own.values.insert(input.name());
    }
    own.values.empty() ? needs.shapes.merge(own.shapes) : needs.values.merge(own.values);
  }
}

std::set<std::string_view> initializer_names(const GraphProto& graph) {
  std::set<std::string_view> names;
  for (const TensorProto& tensor : graph.initializers) names.insert(tensor.name);
  for (const SparseTensorProto& tensor : graph.sparse_initializers) names.insert(tensor.values.name);
  return names;
}

}  // namespace

std::map<std::string, std::vector<std::string>> ops_in(const ModelProto& model) {
  std::map<std::string, std::vector<std::string>> ops;
  std::set<const FunctionProto*> seen;
  count_nodes(model);  // Bounds the recursion.
  list_ops(model, model.graph.nodes, ops, seen);
  return ops;
}

Graph import_model(const ModelProto& model, const ImportOptions& options) {
  require_supported(model, options);
  if (model.graph.outputs.empty()) fail("the model has no outputs");

  Values inputs;
  std::vector<const ValueProto*> fed;
  std::vector<std::string> defaulted;
  std::map<std::string, Expr> symbols;
  const std::set<std::string_view> initializers = initializer_names(model.graph);
  for (const ValueProto& input : model.graph.inputs) {
    if (initializers.contains(input.name) && std::ranges::count(options.fed_defaults, input.name) == 0) {
      defaulted.push_back(input.name);
      continue;
    }
    fed.push_back(&input);
    std::ranges::copy(at_place("input " + quote(input.name), [&] { return describe_input(input, options, symbols); }),
                      std::back_inserter(inputs));
  }

  GraphBuilder g;
  Session session{model, options, {.allows_degenerate_sizes = options.allows_degenerate_sizes}};
  const Substitution pinned = resolve(options.pins, inputs);
  for (Value& input : inputs) {
    const auto known = options.values.find(input.name());
    input = known != options.values.end() ? g.constant(known->second, input.name())
                                          : g.input(input.name(), input.dtype(), pinned(input.shape()));
    if (!input.constant) session.sources[input.buffer] = {input.name()};
  }
  Scope scope(session, g, model.opset, nullptr);
  Containers& containers = session.shared.containers;
  Values parts = inputs;
  for (const ValueProto* input : fed)
    scope.define(
        input->name,
        containers.gather({input->is_sequence || input->is_optional ? containers.add(container_of(*input)) : Value()},
                          parts)[0]);

  Values results;
  try {
    results = scope.import(model.graph);
  } catch (const Error&) {
    if (options.needs) note_needs(session, inputs, *options.needs);
    throw;
  }
  std::vector<Output> outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const std::string& name = model.graph.outputs[i].name;
    const Container* container = containers.find(results[i]);
    const std::vector<std::string> names = container ? container->part_names(name) : std::vector{name};
    for (size_t part = 0; const Value& value : containers.flatten(g, {results[i]}))
      outputs.push_back({names[part++], value});
  }
  Graph graph = g.finish(std::move(outputs));
  graph.metadata = model.metadata;
  graph.defaulted_inputs = std::move(defaulted);
  return graph;
}

}  // namespace treadle::onnx
