#include <algorithm>
#include <utility>

#include "graph/graph.h"
#include "ir/interpreter.h"
#include "ir/printer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

class GraphInterpreter {
 public:
  /// Gives `value` these contents, and those of its dimensions that are among `symbols` their sizes.
  void bind(const Value& value, const Tensor& tensor, const Exprs& symbols) {
    for (size_t axis = 0; axis < std::min(tensor.shape.size(), value.shape().size()); ++axis) {
      const Expr& size = value.shape()[axis];
      if (size->op == Op::Var && uses_any(size, symbols)) interpreter_.bind(size, {.i = tensor.shape[axis]});
    }
    if (tensor.dtype != value.dtype() || std::cmp_not_equal(tensor.shape.size(), value.rank()) ||
        interpreter_.evaluate(value.shape()) != tensor.shape) {
      fail("{}: expected {} {}, but got {} {}", quote(value.name()), str(value.dtype()), str(value.shape()),
           str(tensor.dtype), str(tensor.shape));
    }
    interpreter_.bind(value.buffer, tensor.bytes.data());
    tensors_[value.buffer] = tensor;
  }

  std::vector<Tensor> run(const Graph& graph) {
    for (const Node& node : graph.nodes) run(node);
    std::vector<Tensor> results;
    for (const auto& [name, value] : graph.outputs)
      results.push_back(value.constant ? *value.constant : tensors_.at(value.buffer));
    return results;
  }

 private:
  void run(const Node& node) {
    for (const Value& input : node.inputs) {
      if (input.constant) bind(input, *input.constant, {});
    }
    if (const auto* binding = node.as<Bind>()) {
      interpreter_.bind(binding->symbol, interpreter_.evaluate(binding->value));
    } else if (const auto* require = node.as<Require>()) {
      interpreter_.evaluate(require->check);
    } else if (const auto* branch = node.as<Branch>()) {
      const std::vector<Tensor> results = run(*branch->arms[interpreter_.evaluate(branch->condition).i ? 0 : 1]);
      for (size_t i = 0; i < results.size(); ++i) bind(node.outputs[i], results[i], branch->symbols);
    } else {
      const Loops loops = loops_of(node);
      for (const Value& output : node.outputs) tensors_[output.buffer] = interpreter_.allocate(output.buffer);
      for (const Buffer& temporary : loops.temporaries) interpreter_.allocate(temporary);
      for (const Stage& stage : loops.stages) interpreter_.run(nest(stage));
    }
  }

  Interpreter interpreter_;
  std::unordered_map<Buffer, Tensor> tensors_;
};

}  // namespace

std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs) {
  if (inputs.size() != graph.inputs.size())
    fail("the graph takes {} inputs, but got {}", graph.inputs.size(), inputs.size());
  GraphInterpreter interpreter;
  for (size_t i = 0; i < inputs.size(); ++i)
    interpreter.bind(graph.inputs[i], inputs[i], free_variables(graph.inputs[i].shape()));
  return interpreter.run(graph);
}

}  // namespace treadle
