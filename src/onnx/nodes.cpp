#include "onnx/nodes.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

std::vector<NodeProto> with_attributes(std::vector<NodeProto> nodes,
                                       const std::map<std::string, AttributeProto>& given) {
  for (NodeProto& node : nodes) {
    std::erase_if(node.attributes, [&](const auto& entry) {
      return !entry.second.reference.empty() && !given.contains(entry.second.reference);
    });
    for (auto& [key, attribute] : node.attributes) {
      if (!attribute.reference.empty()) {
        attribute = given.at(attribute.reference);
      } else if (attribute.graph) {
        attribute.graph = std::make_shared<GraphProto>(*attribute.graph);
        attribute.graph->nodes = with_attributes(attribute.graph->nodes, given);
      }
    }
  }
  return nodes;
}

struct NodeCounter {
  const ModelProto& model;
  std::map<std::pair<const FunctionProto*, int>, int64_t> known;  ///< By function and depth.

  int64_t count(const std::vector<NodeProto>& nodes, int depth) {
    if (depth > kMaxNesting) fail("functions and subgraphs are nested more than {} deep", kMaxNesting);
    int64_t total = 0;
    for (const NodeProto& node : nodes) {
      ++total;
      if (const FunctionProto* function = find_function(model, node)) {
        const std::pair key(function, depth);
        total += known.contains(key) ? known.at(key) : known[key] = count(function->nodes, depth + 1);
      }
      for (const auto& [name, attribute] : node.attributes)
        total += attribute.graph ? count(attribute.graph->nodes, depth + 1) : 0;
      if (total > kMaxNodes)
        fail("with its functions written out, the model has more than {} nodes, which is the limit", kMaxNodes);
    }
    return total;
  }
};

}  // namespace

std::string label_of(const NodeProto& node) {
  return node.name.empty() && !node.outputs.empty() ? node.outputs[0] : node.name;
}

std::string full_name(const NodeProto& node) { return node.domain.empty() ? node.op : node.domain + "." + node.op; }

std::set<std::string> names_read_by(const NodeProto& node) {
  std::set<std::string> names(node.inputs.begin(), node.inputs.end());
  for (const auto& [key, attribute] : node.attributes) {
    if (!attribute.graph) continue;
    std::set<std::string> inner;
    for (const NodeProto& own : attribute.graph->nodes) inner.merge(names_read_by(own));
    for (const ValueProto& output : attribute.graph->outputs) inner.insert(output.name);
    for (const ValueProto& input : attribute.graph->inputs) inner.erase(input.name);
    for (const TensorProto& tensor : attribute.graph->initializers) inner.erase(tensor.name);
    for (const NodeProto& own : attribute.graph->nodes) {
      for (const std::string& output : own.outputs) inner.erase(output);
    }
    names.merge(inner);
  }
  names.erase("");
  return names;
}

std::optional<Appended> find_appended(const GraphProto& graph, size_t output) {
  Appended found{graph.outputs[output].name};
  const std::vector<const NodeProto*> nodes = in_order(graph.nodes);
  for (const NodeProto* node : nodes | std::views::reverse) {
    if (std::ranges::count(node->outputs, found.sequence) == 0) continue;
    const size_t count = node->inputs.size() - std::ranges::count(node->inputs, "");
    const bool appends = full_name(*node) == "SequenceInsert" && count == 2;
    if (!appends && (full_name(*node) != "Identity" || count != 1)) return std::nullopt;
    if (appends) found.items.push_back(node->inputs[1]);
    found.sequence = node->inputs[0];
  }
  std::ranges::reverse(found.items);
  const bool is_own = std::ranges::count(graph.initializers, found.sequence, &TensorProto::name) > 0 ||
                      std::ranges::any_of(graph.sparse_initializers, [&](const SparseTensorProto& tensor) {
                        return tensor.values.name == found.sequence;
                      });
  return is_own ? std::nullopt : std::optional(found);
}

std::vector<const NodeProto*> in_order(const std::vector<NodeProto>& nodes) {
  std::unordered_map<std::string, size_t> producers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : nodes[i].outputs) producers.emplace(name, i);
  }
  std::vector<int> waits(nodes.size());
  std::vector<std::vector<size_t>> readers(nodes.size());
  std::set<size_t> ready;
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (const std::string& name : names_read_by(nodes[i])) {
      if (!producers.contains(name)) continue;
      readers[producers.at(name)].push_back(i);
      ++waits[i];
    }
    if (waits[i] == 0) ready.insert(i);
  }
  std::vector<const NodeProto*> order;
  while (!ready.empty()) {
    const size_t next = ready.extract(ready.begin()).value();
    order.push_back(&nodes[next]);
    for (size_t reader : readers[next]) {
      if (--waits[reader] == 0) ready.insert(reader);
    }
  }
  if (order.size() == nodes.size()) return order;
  const NodeProto& stuck = nodes[std::ranges::find_if(waits, [](int count) { return count > 0; }) - waits.begin()];
  fail("node {} ({}) waits for a cycle of nodes that read each other's results", quote(label_of(stuck)), stuck.op);
}

const FunctionProto* find_function(const ModelProto& model, const NodeProto& node) {
  if (model.functions.empty()) return nullptr;
  const auto found = model.functions.find(node.callee());
  return found == model.functions.end() ? nullptr : &found->second;
}

int64_t count_nodes(const ModelProto& model) { return NodeCounter{model}.count(model.graph.nodes, 0); }

std::vector<NodeProto> instantiate(const FunctionProto& function, const NodeProto& caller) {
  std::map<std::string, AttributeProto> given = caller.attributes;
  given.insert(function.call.attributes.begin(), function.call.attributes.end());
  return with_attributes(function.nodes, given);
}

}  // namespace treadle::onnx
