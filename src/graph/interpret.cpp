#include <algorithm>
#include <utility>

#include "arith/long_sums.h"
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
    } else if (const auto* repeat = node.as<Repeat>()) {
      run(*repeat, node.outputs);
    } else {
      const Loops loops = loops_of(node);
      for (const Value& output : node.outputs) tensors_[output.buffer] = interpreter_.allocate(output.buffer);
      for (const Buffer& temporary : loops.temporaries) interpreter_.allocate(temporary);
      for (const Stage& stage : loops.stages) interpreter_.run(cut_long_sums(nest(stage)));
    }
  }

  void run(const Repeat& repeat, const Values& outputs) {
    std::vector<Tensor> last;
    for (const Value& value : repeat.initial) last.push_back(tensors_.at(value.buffer));
    std::vector<std::string> stacks(outputs.size());
    int64_t count = 0;
    for (bool proceeds = true; proceeds && count < interpreter_.evaluate(repeat.limit).i; ++count) {
      interpreter_.bind(repeat.iteration, {.i = count});
      for (size_t i = 0; i < repeat.initial.size(); ++i) bind(repeat.body->inputs[i], last[i], repeat.varying);
      const std::vector<Tensor> before = std::exchange(last, run(*repeat.body));
      for (size_t i = repeat.initial.size(); i < outputs.size(); ++i) {
        if (count > 0 && before[i].shape != last[i].shape) fail("a stacked result changes its shape");
        stacks[i] += last[i].bytes.view();
      }
      proceeds = interpreter_.evaluate(repeat.proceeds).i != 0;
    }
    for (size_t i = repeat.initial.size(); i < outputs.size(); ++i) {
      if (count == 0) {
        const Substitution unknown(repeat.symbols, Exprs(repeat.symbols.size(), 0));
        last.push_back(Tensor::allocate(outputs[i].dtype(), interpreter_.evaluate(unknown(outputs[i].shape()))));
      } else {
        last[i].shape.insert(last[i].shape.begin(), count);
        last[i].bytes = Bytes::copy(stacks[i]);
      }
    }
    for (size_t i = 0; i < outputs.size(); ++i) bind(outputs[i], last[i], repeat.symbols);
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
