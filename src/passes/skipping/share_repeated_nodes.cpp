// Each layer of a graph network may add self-loops to the same edges, and normalize them, all over again.

#include <algorithm>

#include "ir/printer.h"
#include "passes/skipping/editor.h"
#include "passes/skipping/skipping.h"

namespace treadle {
namespace {

/// Equal for nodes that do the same with the same inputs and symbols.
std::string identity_of(const Node& node, const Facts& facts) {
  const Loops loops = loops_of(node);
  Stmts stages;
  for (const Buffer& temporary : loops.temporaries) stages.push_back(alloc(temporary));
  for (const Stage& stage : loops.stages) stages.push_back(nest(stage));
  Stmt code = simplify(rewrite_exprs(block(stages), without_message), facts);
  std::vector<Buffer> buffers;
  std::string text;
  for (const Value& output : node.outputs) {
    buffers.push_back(make_buffer("", output.dtype(), facts.simplify(output.shape())));
    code = replace_buffer(code, output.buffer, buffers.back());
  }
  for (const Value& input : node.inputs) {
    buffers.push_back(input.buffer);
    text += std::to_string(input.buffer->serial) + " ";
  }
  const Kernel kernel = make_kernel("", buffers, code);
  for (const Expr& symbol : kernel.scalars) text += std::to_string(symbol->newest) + " ";
  return text + fingerprint(kernel);
}

void redirect_reads(Node& node, const std::unordered_map<Buffer, Value>& originals) {
  const auto is_repeated = [&](const Value& input) { return originals.contains(input.buffer); };
  if (!node.definition.bodies().empty() || std::ranges::none_of(node.inputs, is_repeated)) return;
  const auto redirect = [&](const Expr& e) {
    if (!e->buffer || !originals.contains(e->buffer)) return e;
    const Buffer& original = originals.at(e->buffer).buffer;
    return e->op == Op::Load ? load(original, e->args) : address(original, e->args);
  };
  if (auto* compute = std::get_if<Compute>(&node.definition)) *compute = rewrite_exprs(*compute, redirect);
  if (auto* bind = std::get_if<Bind>(&node.definition)) bind->value = rewrite(bind->value, redirect);
  if (auto* loops = std::get_if<Loops>(&node.definition)) {
    for (Stage& stage : loops->stages) stage = rewrite_exprs(stage, redirect);
  }
  Values inputs;
  for (const Value& old : node.inputs) {
    const Value& input = is_repeated(old) ? originals.at(old.buffer) : old;
    if (std::ranges::count(inputs, input.buffer, &Value::buffer) == 0) inputs.push_back(input);
  }
  node.inputs = std::move(inputs);
}

}  // namespace

Graph share_repeated_nodes(Graph graph) {
  const Editor before(graph);
  std::unordered_map<std::string, Values> results;
  std::unordered_map<Buffer, Value> originals;
  std::vector<Bind> bindings;
  for (Node& node : graph.nodes) {
    if (node.has(Trait::AsWritten) || has_effects(node)) continue;
    redirect_reads(node, originals);
    if (auto* bind = std::get_if<Bind>(&node.definition); bind && bind->symbol->sort == Sort::Size) {
      const Expr value = graph.facts.simplify(bind->value);
      const auto known = std::ranges::find_if(bindings, [&](const Bind& other) { return same(other.value, value); });
      if (known == bindings.end() || value->has_call) {
        bindings.push_back({bind->symbol, value});
      } else {
        graph.facts.assume(eq(bind->symbol, known->symbol));
      }
    }
    if (node.outputs.empty() || !before.is_early(node.outputs[0].buffer) || !node.attributes.empty()) continue;
    const auto [known, is_new] = results.try_emplace(identity_of(node, graph.facts), node.outputs);
    for (size_t i = 0; !is_new && i < node.outputs.size(); ++i) originals[node.outputs[i].buffer] = known->second[i];
  }
  remove_dead_nodes(graph);
  return graph;
}

}  // namespace treadle
