#include "graph/picture.h"

#include <fmt/core.h>

#include <algorithm>

#include "graph/replay.h"

namespace treadle {

std::string Dataflow::type_of(const Buffer& tensor) {
  return fmt::format("{}[{}]", str(tensor->dtype), printer_.print(tensor->shape));
}

void Dataflow::add_input(const Buffer& tensor) { add({Box::Kind::Port, tensor->name}, {}, {tensor}); }

void Dataflow::add(Box box, const std::vector<Buffer>& reads, const std::vector<Buffer>& results) {
  for (const Buffer& tensor : reads) {
    if (writers_.contains(tensor)) box.inputs.push_back(writers_.at(tensor));
  }
  std::ranges::sort(box.inputs);
  box.inputs.erase(std::unique(box.inputs.begin(), box.inputs.end()), box.inputs.end());
  for (const Buffer& tensor : results) {
    box.lines.push_back(type_of(tensor));
    writers_[tensor] = boxes_.size();
  }
  boxes_.push_back(std::move(box));
}

std::string picture_of(const Graph& graph) {
  Dataflow flow;
  for (const Value& input : graph.inputs) flow.add_input(input.buffer);
  for (const SourceOp& op : source_ops(graph)) {
    const auto nodes = std::span(graph.nodes).subspan(op.first, op.end - op.first);
    if (op.inputs.empty() && op.outputs.empty()) continue;
    const bool is_heavy = std::ranges::any_of(nodes, [](const Node& node) {
      return node.has(Trait::Reduction) || node.as<Loops>() || !node.definition.bodies().empty();
    });
    // Ops from Python have no names, unless the user gave them one.
    const bool is_named = op.origin.name != op.origin.op && !op.origin.name.empty();
    Box box{is_heavy ? Box::Kind::Heavy : Box::Kind::Light, op.origin.op, {}, op.origin.name};
    if (is_named) box.lines.push_back(op.origin.name);
    std::vector<Buffer> reads;
    std::vector<Buffer> results;
    for (const Value& input : op.inputs) {
      reads.push_back(input.buffer);
      if (input.constant && input.rank() > 0) box.lines.push_back("constant " + flow.type_of(input.buffer));
    }
    for (const Value& output : op.outputs) results.push_back(output.buffer);
    flow.add(std::move(box), reads, results);
  }
  for (const Output& output : graph.outputs) flow.add({Box::Kind::Port, output.name}, {output.value.buffer}, {});
  return flow.svg();
}

}  // namespace treadle
