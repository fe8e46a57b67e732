#pragma once

#include <unordered_map>

#include "graph/graph.h"

namespace treadle {

/// Who makes and who reads each value of one graph. It points into the graph's nodes.
class Uses {
 public:
  explicit Uses(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      for (const Value& input : node.inputs) entries_[input.buffer].consumers.push_back(&node);
      for (const Value& output : node.outputs) entries_[output.buffer].producer = &node;
    }
    for (const Output& output : graph.outputs) entries_[output.value.buffer].is_output = true;
  }

  /// Null for an input, a constant or a captured value.
  const Node* producer(const Value& value) const { return entries_.at(value.buffer).producer; }
  const std::vector<const Node*>& consumers(const Value& value) const { return entries_.at(value.buffer).consumers; }
  bool is_output(const Value& value) const { return entries_.at(value.buffer).is_output; }

  /// The one node that reads `value`, if nothing else needs it.
  const Node* sole_consumer(const Value& value) const {
    return consumers(value).size() == 1 && !is_output(value) ? consumers(value)[0] : nullptr;
  }

 private:
  struct Entry {
    const Node* producer = nullptr;
    std::vector<const Node*> consumers;
    bool is_output = false;
  };
  std::unordered_map<Buffer, Entry> entries_;
};

}  // namespace treadle
